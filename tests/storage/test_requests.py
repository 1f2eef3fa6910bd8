"""How many requests are made, when, to which region and with which credentials."""

import datetime
import hashlib
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
from datasets_for_tests import write
from servers_for_tests import KEYS, Quiet, serving

from headrace import HeadraceError, open_dataset
from headrace.storage import clients
from headrace.storage.mirror import Mirror

pytest.importorskip("obstore")

ANY_DATE = "Thu, 01 Jan 2015 00:00:00 GMT"


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    own = {name: str(tmp_path / name) for name in ("AWS_CONFIG_FILE", "HEADRACE_CACHE", "HOME")}
    for name, value in {**KEYS, **own, "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(clients.RETRIES, "max_retries", 1)


@pytest.fixture
def slept(monkeypatch):
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


class Bucket(Quiet):
    """The current folder as S3, as a web server with ranges, and as the Hub."""

    def refusal(self):
        """A status, headers and a body to send in place of the answer."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, data = self.refusal() or self.content(body)
        self.log_request()
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)
        self.server.sent += len(data) * (self.command != "HEAD")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def content(self, body):
        path, _, query = self.path.replace("%2F", "/").partition("?")
        file = Path(path.replace("/datasets/org/set/resolve/abc", "data").lstrip("/"))
        if path.startswith("/api/"):
            files = [
                {"type": "file", "path": each.name, "size": each.stat().st_size, "oid": "1"}
                for each in Path("data").iterdir()
            ]
            about = files if "/tree/" in path else {"id": "org/set", "sha": "abc"}
            return 200, {}, json.dumps(about).encode()
        if "list-type" in query:
            return 200, {}, self.listing("".join(re.findall("prefix=([^&]*)", query))).encode()
        if self.command not in ("GET", "HEAD"):
            return self.store(file, query, body)
        if not file.is_file():
            return 404, {}, b""
        data = file.read_bytes()
        if "Range" not in self.headers:
            return 200, self.validators(file), data
        first, last = map(int, self.headers["Range"][6:].split("-"))
        span = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return 206, {**self.validators(file), **span}, data[first : last + 1]

    def store(self, file, query, body):
        if part := re.search(r"partNumber=(\d+)", query):
            write(Path("parts", part[1]), body)
        elif self.command == "PUT":
            write(file, body)
        elif self.command == "POST" and "uploadId" in query:
            write(file, b"".join(each.read_bytes() for each in sorted(Path("parts").iterdir())))
        return 200, {"ETag": "1"}, b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>"

    def validators(self, file):
        return {"ETag": hashlib.sha1(file.read_bytes()).hexdigest(), "Last-Modified": ANY_DATE}

    def listing(self, prefix):
        entries = [
            f"<CommonPrefixes><Prefix>{prefix}{each.name}/</Prefix></CommonPrefixes>"
            if each.is_dir()
            else f"<Contents><Key>{prefix}{each.name}</Key><Size>{each.stat().st_size}</Size>"
            f"<ETag>{self.validators(each)['ETag']}</ETag>"
            "<LastModified>2015-01-01T00:00:00Z</LastModified></Contents>"
            for each in Path("data", prefix).glob("*")
        ]
        return f"<ListBucketResult>{''.join(sorted(entries))}</ListBucketResult>"


@pytest.fixture
def server(monkeypatch):
    with serving(Bucket) as found:
        monkeypatch.setenv("AWS_ENDPOINT_URL", found.url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", found.url)
        yield found


def write_row_groups(count=30, size=200_000, shift=0):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    chance = np.random.default_rng(0)
    images = [chance.bytes(size // 2) for _ in range(2 * count)]
    labels = [(row + shift) % 3 for row in range(2 * count)]
    table = arrow.table({"image": images, "label": labels, "other": labels[::-1]})
    options = {"write_statistics": False, "use_dictionary": False, "compression": "none"}
    parquet.write_table(table, write(Path("data/train.parquet"), b""), 2, **options)
    return images, labels


def contents(source):
    return [bytes(each) for each in source.read(np.arange(len(source)))], source.labels.tolist()


def reads(server):
    """Of the file, since the last call."""
    lines = [line for line in server.requests if re.match(r"GET \S+/train.parquet ", line)]
    server.requests.clear()
    return len(lines)


@pytest.mark.parametrize("url", ["s3://data", "hf://datasets/org/set", "{}/data/train.parquet"])
def test_parquet_labels_are_fetched_once_even_with_no_room_for_images(server, url):
    """Opening also looks at the first row group's images, and asks a web server about ranges."""
    expected, url = write_row_groups(), url.format(server.url)
    open_dataset(url, cache_size=1)
    assert reads(server) <= 33 and server.sent < 6_000_000 / 10
    source = open_dataset(url, cache_size=1)
    assert len(server.requests) <= 6 and reads(server) <= 2
    assert contents(source) == expected and reads(server) == 29


def test_small_row_groups_share_their_requests(server):
    write_row_groups(count=500, size=2000)
    open_dataset("s3://data")
    assert reads(server) < 12


@pytest.mark.parametrize("has_validators", [True, False])
def test_remembered_labels_are_never_stale_or_corrupt(server, monkeypatch, has_validators):
    if not has_validators:
        monkeypatch.setattr(Bucket, "validators", lambda *_: {})
    url = f"{server.url}/data/train.parquet"
    for shift in (0, 1):  # the size stays the same
        labels = write_row_groups(count=4, shift=shift)[1]
        assert open_dataset(url).labels.tolist() == labels
    assert open_dataset(url, label_column="other").labels.tolist() == labels[::-1]
    for file in Path("HEADRACE_CACHE").glob("parts/*"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    assert open_dataset(url).labels.tolist() == labels


def throttle(monkeypatch, slept, request, status, headers, seconds=30):
    def refusal(self):
        if re.match(request, self.requestline) and sum(slept) < seconds:
            return status, headers, b""

    monkeypatch.setattr(Bucket, "refusal", refusal)


SECONDS = {"Retry-After": 30}
DATE = {"Date": ANY_DATE, "Retry-After": ANY_DATE.replace(":00 ", ":30 ")}


@pytest.mark.parametrize(
    ("url", "request_line", "status", "headers"),
    [
        ("s3://data", "GET .*list-type", 429, SECONDS),
        ("s3://data", "GET .*parquet ", 503, DATE),
        ("{}/data/train.parquet", "HEAD", 503, SECONDS),
        ("{}/data/train.parquet?signature=hunter2", "GET .*parquet", 429, DATE),
        ("hf://datasets/org/set", "GET /api/datasets/org/set ", 429, SECONDS),
        ("hf://datasets/org/set", "GET .*resolve", 429, {"RateLimit": '"resolvers";r=0;t=30'}),
    ],
)
def test_a_busy_server_is_given_the_time_that_it_asks_for(
    server, monkeypatch, slept, caplog, url, request_line, status, headers
):
    expected = write_row_groups(count=2)
    throttle(monkeypatch, slept, request_line, status, headers)
    assert contents(open_dataset(url.format(server.url))) == expected
    assert sum(slept) == 30 and caplog.text.count("Waiting 30 s") == 1
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("request_line", "size", "waited"),
    [("", 10, 30), ("", 6 << 20, 30), ("PUT", 10, 85), ("PUT", 6 << 20, 85), ("POST", 6 << 20, 85)],
)
def test_an_upload_waits_too(server, monkeypatch, slept, request_line, size, waited):
    """Where only writes are refused, the wait that the server names cannot be read."""
    mirror, data = Mirror("s3://data/run"), np.random.default_rng(0).bytes(size)
    throttle(monkeypatch, slept, request_line, 503, SECONDS)
    mirror.upload(write(mirror.path / "last.pt", data))
    assert sum(slept) == waited and Path("data/run/last.pt").read_bytes() == data


@pytest.mark.parametrize(
    ("headers", "waited", "words"),
    [
        ({"Retry-After": 300}, 300, "wait of 300 s"),
        ({"Retry-After": 3600}, 0, "wait of 3,600 s.*300 s at most"),
        ({"Retry-After": "soon"}, 85, r"busy \(HTTP 429\)"),
    ],
)
def test_waiting_has_an_end(server, monkeypatch, slept, headers, waited, words):
    throttle(monkeypatch, slept, "", 429, headers, seconds=10_000)
    with pytest.raises(HeadraceError, match=words):
        open_dataset("s3://data/set")
    assert sum(slept) == waited


@pytest.mark.parametrize(
    ("status", "headers", "body"),
    [
        (301, {"x-amz-bucket-region": "eu-west-1"}, b""),
        (400, {}, b"<Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region>"),
    ],
)
def test_a_bucket_is_followed_to_its_region_or_that_is_named(
    server, monkeypatch, status, headers, body
):
    def refusal(self, region):
        return None if region in self.headers.get("Authorization", "") else (status, headers, body)

    expected = write_row_groups(count=2)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    monkeypatch.setattr(Bucket, "refusal", lambda self: refusal(self, "/eu-west-1/"))
    assert contents(open_dataset("s3://data")) == expected
    monkeypatch.setattr(Bucket, "refusal", lambda self: refusal(self, "nowhere"))
    with pytest.raises(HeadraceError, match=r"in the region eu-west-1\. Set AWS_REGION"):
        open_dataset("s3://data")


@pytest.fixture
def issue_key(monkeypatch):
    """Sets what the profile's credential_process prints."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    profile = f"credential_process = cat {Path('keys').absolute()}\nregion = eu-north-1"
    write(Path("AWS_CONFIG_FILE"), f"[default]\n{profile}\n")

    def issue(key, seconds=None):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "x", "SessionToken": "y"}
        if seconds:
            now = datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=2)))
            keys["Expiration"] = (now + datetime.timedelta(seconds=seconds)).isoformat()
        write(Path("keys"), json.dumps(keys))

    return issue


def test_credentials_are_renewed_before_their_own_expiry(server, monkeypatch, issue_key):
    expected, signed = write_row_groups(count=2), []
    monkeypatch.setattr(Bucket, "refusal", lambda s: signed.append(s.headers["Authorization"]))
    issue_key("first", seconds=120)
    source = open_dataset("s3://data")
    issue_key("second", seconds=3600)
    time.sleep(0.2)  # obstore asks ten times a second at most
    assert contents(source) == expected
    assert re.search("=first/.*/eu-north-1/", signed[0]) and "=second/" in signed[-1]


def test_credentials_that_expire_unannounced_are_read_again_or_named(
    server, monkeypatch, issue_key
):
    def refusal(self):
        if "=first/" in self.headers.get("Authorization", ""):
            return 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"

    expected = write_row_groups(count=2)
    issue_key("first")
    source = open_dataset("s3://data")
    monkeypatch.setattr(Bucket, "refusal", refusal)
    with pytest.raises(HeadraceError, match=r"credentials.*expired"):
        open_dataset("s3://data")
    issue_key("second")
    assert contents(source) == expected


def test_a_role_that_cannot_be_assumed_is_named(server, issue_key):
    role = "role_arn = arn:aws:iam::123456789012:role/reader\nweb_identity_token_file = absent"
    write(Path("AWS_CONFIG_FILE"), f"[default]\n{role}\n")
    with pytest.raises(HeadraceError, match=r"no usable credentials.*absent.*AWS_PROFILE"):
        open_dataset("s3://data")
