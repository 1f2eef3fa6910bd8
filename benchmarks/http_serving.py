"""`headrace serve` beside a plain script, under 16 clients, and its memory over many requests.

python benchmarks/http_serving.py EXPORT PHOTOS

Export with `--candidates onnxruntime`, so that both servers run model.onnx.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import http.client
import io
import itertools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from comparison import Row, find_photos, in_turn
from PIL import Image, ImageOps

CLIENTS = 16
SERIAL = itertools.count()


@contextlib.contextmanager
def started(*command: object) -> Iterator[tuple[int, psutil.Process]]:
    """A server on a free port, which goes in place of PORT."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    words = [str(port if word == "PORT" else word) for word in command]
    with subprocess.Popen([sys.executable, *words]) as child:
        try:
            process = psutil.Process(child.pid)
            while not any(each.status == "LISTEN" for each in process.net_connections()):
                if child.poll() is not None:
                    raise SystemExit("A server did not start.")
                time.sleep(0.2)
            yield port, process
        finally:
            child.terminate()


def mosaic(photos: Sequence[Path]) -> bytes:
    """12 megapixels with a photo's detail in each part, which an enlargement would lack."""
    whole, file = Image.new("RGB", (4000, 3000)), io.BytesIO()
    corners = itertools.product(range(0, 4000, 500), range(0, 3000, 375))
    for corner, photo in zip(corners, itertools.cycle(photos)):
        whole.paste(ImageOps.fit(Image.open(photo).convert("RGB"), (500, 375)), corner)
    whole.save(file, "JPEG", quality=90)
    return file.getvalue()


def rate(port: int, jpegs: Sequence[bytes], count: int) -> float:
    """Each request's file has a comment of its own, so that no cache takes two for one."""
    numbers = iter(range(count))

    def client(_: int) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for number in numbers:
                jpeg, comment = jpegs[number % len(jpegs)], b"\xff\xfe\x00\x0a%08d" % next(SERIAL)
                connection.request("POST", "/predict", jpeg[:2] + comment + jpeg[2:])
                json.load(connection.getresponse())["predictions"]

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=64, help="of large photos, in a round")
    parser.add_argument("--soak", type=int, default=10_000, help="requests over which to watch")
    arguments = parser.parse_args()
    if json.loads((arguments.export / "export.json").read_text())["chosen"] != "onnxruntime":
        raise SystemExit("This export did not choose onnxruntime, so the models would differ.")
    photos = find_photos(arguments.photos)[:192]
    small = [data for data in map(Path.read_bytes, photos) if data[:2] == b"\xff\xd8"]
    large = [mosaic(photos[start::4]) for start in range(4)]
    plain = Path(__file__).with_name("plain_server.py"), arguments.export, "PORT"
    commands = {
        "ours": ("-m", "headrace", "serve", "--checkpoint", arguments.export, "--port", "PORT"),
        "the plain script": plain,
        "it with Pillow's `draft`": (*plain, "--draft"),
    }
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(started(*each)) for name, each in commands.items()}
        print(Row.HEADING)
        costs = []
        for job, jpegs, count, target, names in (
            ("12-megapixel photos", large, arguments.requests, 1.5, [*servers]),
            ("Small photos", small, 4 * arguments.requests, 1, [*servers][:2]),
        ):
            for name in names:
                rate(servers[name][0], jpegs, CLIENTS)
            before = {name: sum(servers[name][1].cpu_times()[:2]) for name in names}
            rates = {n: functools.partial(rate, servers[n][0], jpegs, count) for n in names}
            found = in_turn(rates, arguments.rounds)
            for name, goal in zip(names[1:], (target, None)):
                print(Row(job, name, found["ours"], found[name], goal), flush=True)
            for name in names:
                spent = (sum(servers[name][1].cpu_times()[:2]) - before[name]) / arguments.rounds
                size = f"{sum(map(len, jpegs)) / len(jpegs) / 1e6:.2f} MB"
                costs.append(f"{job} of {size}, {name}: {1000 * spent / count:.1f} ms of CPU each")
        print("", *costs, sep="\n")
        port, process = servers["ours"]
        for tenth in range(1, 11) if arguments.soak else ():
            rate(port, small, arguments.soak // 10)
            megabytes = process.memory_info().rss / 1e6
            print(
                f"After {tenth * arguments.soak // 10:,} requests: {megabytes:.0f} MB", flush=True
            )


if __name__ == "__main__":
    main()
