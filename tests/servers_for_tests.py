"""Servers on loopback: MinIO, a web server, and a proxy that makes either slow or unreliable."""

import contextlib
import http.client
import http.server
import os
import random
import socket
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

KEYS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def minio(folder):
    """Its address. It has one bucket, `data`."""
    port = free_port()
    Path(folder, "data").mkdir(parents=True, exist_ok=True)
    users = {
        "MINIO_ROOT_USER": "testing",
        "MINIO_ROOT_PASSWORD": "testing-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    process = subprocess.Popen(
        command, env={**os.environ, **users}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while process.poll() is None and not _is_ready(port):
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port)
    ) as link:
        link.request("GET", "/minio/health/cluster")
        return link.getresponse().status == 200


def upload(endpoint, folder, prefix):
    import obstore

    keys = {"access_key_id": "testing", "secret_access_key": "testing-secret"}
    store = obstore.store.S3Store(
        "data", endpoint=endpoint, client_options={"allow_http": True}, **keys
    )
    for file in Path(folder).rglob("*"):
        if file.is_file():
            obstore.put(store, f"{prefix}/{file.relative_to(folder)}", file)
    return f"s3://data/{prefix}"


class Quiet(http.server.SimpleHTTPRequestHandler):
    """Python's own, which lists folders and ignores ranges."""

    def log_message(self, *arguments):
        self.server.requests.append(self.requestline)


class Proxy(Quiet):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, port, failing, *arguments):
        self.port, self.failing = port, failing
        super().__init__(*arguments)

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        luck = self.server.chance.random()
        if luck < self.failing / 2:
            return self.send_error(503)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request(self.command, self.path, body, dict(self.headers))
            answer = link.getresponse()
            data = answer.read()
        self.send_response(answer.status)
        own = {} if self.command == "HEAD" else {"content-length": len(data)}
        for name, value in {**{k.lower(): v for k, v in answer.getheaders()}, **own}.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = luck < self.failing
        self.wfile.write(data[: len(data) // 2] if self.close_connection else data)
        self.server.sent += len(data)

    do_GET = do_HEAD = do_PUT = do_POST = forward


@contextlib.contextmanager
def serving(handler):
    kind = type(
        "Server",
        (http.server.ThreadingHTTPServer,),
        {"request_queue_size": 256, "handle_error": lambda *a: None},
    )
    with kind(("127.0.0.1", 0), handler) as server:
        server.requests, server.sent, server.chance = [], 0, random.Random(0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def proxy(endpoint, failing=0.0):
    return serving(partial(Proxy, int(endpoint.rpartition(":")[2]), failing))
