"""URLs give the batches of the same files on disk."""

import contextlib
import functools
import io
import json
import os
import pickle
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets_for_tests import CLASSES, samples, write, write_folder, write_parquet, write_shards
from runs_for_tests import (
    HEADRACE,
    assert_same_run,
    epoch_of,
    finish,
    has_reached,
    launch,
    read,
    signal_at,
    tiny,
    wait_until,
)
from servers_for_tests import KEYS, Proxy, Quiet, free_port, minio, proxy, serving, upload

import headrace
from headrace import HeadraceError, open_dataset
from headrace.storage import (
    Prefetch,
    Span,
    cached_spans,
    clients,
    downloading,
    prefetching,
    remote,
    stores,
)
from headrace.storage.disk_cache import DiskCache
from headrace.storage.prefetching import Backlog, Prefetcher, StorageCalls

pytest.importorskip("obstore")


@pytest.fixture(scope="module")
def formats(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    shutil.copytree(photos, root / "folder")
    for format in ("webdataset", "tfrecord"):
        headrace.pack(photos, root / f"packed-{format}", format=format, shard_size=20)
        write_shards(root / format, format, (24, 24))
    Path(shutil.make_archive(root / "photos", "zip", photos)).rename(
        write(root / "zip/photos.zip", b"")
    )
    rows = [
        (write(root / f"table/{key}.jpg", jpeg).name, CLASSES[label])
        for key, label, jpeg in samples("train", 48)
    ]
    write(root / "table/labels.csv", "".join(f"{name},{label}\n" for name, label in rows))
    write_parquet(root / "parquet", train=48, validation=21, test=5)
    return root


FORMATS = [
    "folder",
    "packed-webdataset",
    "packed-tfrecord",
    "webdataset",
    "tfrecord",
    "zip",
    "table",
    "parquet",
]


@pytest.fixture(scope="module")
def endpoint(formats, tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs MinIO, which .ci/run installs")
    with minio(tmp_path_factory.mktemp("minio")) as address:
        upload(address, formats, "sets")
        yield address


@pytest.fixture(autouse=True)
def own_cache_and_keys(monkeypatch, tmp_path):
    for name, value in {
        **KEYS,
        "HEADRACE_CACHE": str(tmp_path / "cache"),
        "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3(endpoint, monkeypatch):
    with proxy(endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def assert_same_batches(found, expected, **options):
    torch.testing.assert_close(
        epoch_of(found, workers=2, **options), epoch_of(expected, **options), atol=0, rtol=0
    )


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_bits_from_s3_with_requests_failing(
    formats, endpoint, format, monkeypatch
):
    with proxy(endpoint, failing=0.1) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert_same_batches(
            open_dataset(f"s3://data/sets/{format}"), open_dataset(formats / format)
        )


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_bits_from_a_plain_web_server(formats, format):
    with serving(functools.partial(Quiet, directory=formats)) as server:
        assert_same_batches(open_dataset(f"{server.url}/{format}"), open_dataset(formats / format))


def test_a_pack_opens_with_no_listing_and_a_second_epoch_asks_for_nothing(s3, monkeypatch):
    source = open_dataset("s3://data/sets/packed-webdataset")
    assert [line for line in s3.requests if "list-type" in line] == [] and s3.sent < 60_000
    epoch_of(source, workers=2)
    monkeypatch.setattr(stores.Store, "get", None)
    assert len(epoch_of(source, workers=2, epoch=1)[1]) == 48


def test_a_shuffle_window_is_fetched_in_runs_and_each_sample_once(s3, formats):
    settings = {"shuffle_window": 24, "cache_size": 1}
    source = open_dataset("s3://data/sets/packed-webdataset", **settings)
    local, before = open_dataset(formats / "packed-webdataset", **settings), len(s3.requests)
    assert_same_batches(source, local)
    assert 0 < len(s3.requests) - before <= 6


@contextlib.contextmanager
def fetching(spans, backlog):
    """The runs that a prefetcher asks for, of a storage that has nothing cached."""
    runs = []

    def fetch(run):
        runs.append(run)
        return {span: span.offset for span in run}

    with contextlib.closing(Prefetcher([spans], StorageCalls(list, list, fetch), backlog)):
        yield runs


def windows_of_runs():
    """Ten runs of four samples in each window of forty, visited in turn."""
    places = [(w * 10 + run) * 100 + i for w in range(5) for i in range(4) for run in range(10)]
    return [Span("shard", 1000 * at, 1000) for at in places]


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_prefetching_joins_later_neighbours_and_holds_a_bounded_number_of_bytes(monkeypatch, chunk):
    monkeypatch.setattr(prefetching, "MIN_LOOKAHEAD", 4)
    monkeypatch.setattr(prefetching, "AHEAD_BYTES", 2 * 40 * 1000)
    spans, backlog = windows_of_runs(), Backlog()
    with fetching(spans, backlog) as runs:
        for first in range(0, len(spans), chunk):
            own = spans[first : first + chunk]
            assert backlog.collect(own) == {span: span.offset for span in own}
            assert len(backlog.prefetchers[0]._requests) <= 80
        assert not backlog.prefetchers[0]._requests
    assert sorted(span for run in runs for span in run) == sorted(spans) and len(runs) == 50


def test_a_repeated_sample_is_fetched_once_and_one_read_early_is_not_fetched(monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_LOOKAHEAD", 8)
    *spans, last = (Span("shard", 10**6 * n, 1000) for n in range(100))
    order, backlog = [span for span in spans for _ in range(2)], Backlog()
    with fetching([*order, last, last], backlog) as runs:
        assert backlog.collect([last, last, Span("other", 0, 1)]) == {}
        assert all(backlog.collect([span]) == {span: span.offset} for span in order)
    assert sorted(runs) == [[span] for span in spans]


def test_a_paused_loader_keeps_its_requests_while_another_reads_the_same_samples(monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_LOOKAHEAD", 16)
    spans, backlog = [Span("shard", 10**6 * n, 1000) for n in range(200)], Backlog()
    shuffled = [spans[n * 37 % 200] for n in range(200)]

    def is_all_prefetched(order):
        chunks = [order[first : first + 10] for first in range(0, 200, 10)]
        return all(backlog.collect(own) == {s: s.offset for s in own} for own in chunks)

    with fetching(shuffled, backlog):
        with fetching(spans, backlog):
            assert is_all_prefetched(spans)
        assert is_all_prefetched(shuffled)


def test_two_loaders_may_plan_at_once_though_planning_reads_as_a_zips_does(monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_LOOKAHEAD", 1)
    monkeypatch.setattr(prefetching, "CONNECTIONS", 1)
    backlog, storage = Backlog(), StorageCalls(list, list, dict.fromkeys)

    def upcoming(spans):
        for span in spans:
            time.sleep(0.001)
            backlog.collect([Span("header", 0, 1)])
            yield [span]

    def read(spans):
        for span in spans:
            backlog.collect([span])

    threads = []
    for name in "ab":
        spans = [Span(f"{name}{n}") for n in range(200)]
        Prefetcher(upcoming(spans), storage, backlog)
        threads += [threading.Thread(None, read, args=[spans[n::3]], daemon=True) for n in range(3)]
    for thread in threads:
        thread.start()
    wait_until(lambda: not any(thread.is_alive() for thread in threads))
    assert [prefetcher._due_count for prefetcher in backlog.prefetchers] == [0, 0]


def test_an_outage_is_reported_after_one_round_of_retries(endpoint, s3, monkeypatch):
    monkeypatch.setitem(clients.RETRIES, "max_retries", 1)
    monkeypatch.setattr(prefetching, "CONNECTIONS", 2)
    source = open_dataset(
        upload(endpoint, write_folder(Path("set"), train=60), "outage"), cache_size=1
    )
    s3.requests.clear()
    monkeypatch.setattr(Proxy, "do_GET", lambda self: self.send_error(503))
    with pytest.raises(HeadraceError, match="keeps failing"):
        epoch_of(source, workers=2, on_damage="skip")
    assert {line.split()[0] for line in s3.requests} == {"GET"} and len(set(s3.requests)) <= 2


def test_many_workers_need_no_more_requests_than_one(endpoint, s3, tmp_path, monkeypatch):
    """Together they read further ahead of the consumer than the prefetching may."""
    write_shards(tmp_path / "many", "webdataset", (400, 400))
    source = open_dataset(upload(endpoint, "many", "many"), shuffle_window=64, cache_size=1)
    monkeypatch.setattr(prefetching, "AHEAD_BYTES", 2 * 100 * int(source._index.sizes.max()))
    pipeline, counts = headrace.get_preprocessing_pipeline(True, 16), []
    for workers in (1, 12):
        s3.requests.clear()
        for _ in headrace.Loader(source, pipeline, 16, shuffle=True, workers=workers):
            time.sleep(0.005)
        counts.append(len(s3.requests))
    assert counts[0] <= 800 / 16 + 2 and counts[1] <= 2 * counts[0]


def test_a_web_folders_files_are_asked_about_together(formats):
    together, turns = threading.Barrier(4), []

    class Server(Quiet):
        def do_HEAD(self):
            with contextlib.suppress(IndexError):
                turns.pop().wait(20)
            super().do_HEAD()

    with serving(functools.partial(Server, directory=formats)) as server:
        source, indices = open_dataset(f"{server.url}/folder"), np.arange(48)
        turns += [together] * 4
        assert source.read(indices) == open_dataset(formats / "folder").read(indices)
    assert not turns and not together.broken


def wait_for_downloads():
    wait_until(lambda: "headrace-download" not in {thread.name for thread in threading.enumerate()})


@pytest.mark.parametrize("ending", ["closed", "cache full", "server down"])
def test_a_download_keeps_to_its_connections_and_starts_no_block_after_it_ends(ending):
    started, gate = [], threading.Event()

    def store(block):
        started.append(block)
        gate.wait(20)
        if ending == "server down":
            raise stores.ServerDown
        return ending == "closed"

    blocks = [Span("shard", n, 1) for n in range(200)]
    download = downloading.Download(blocks, store, threading.Semaphore())
    wait_until(lambda: len(started) >= downloading.CONNECTIONS)
    if ending == "closed":
        download.close()
    gate.set()
    wait_for_downloads()
    assert sorted(started) == blocks[: downloading.CONNECTIONS]


@pytest.mark.parametrize("kernel", ["on", "off"])
def test_cache_entries_are_written_together_and_a_fault_leaves_no_part(monkeypatch, kernel):
    monkeypatch.setenv("HEADRACE_KERNEL", kernel)
    cache = DiskCache("set", 1 << 20)
    assert cache.write_each({"a": b"first", "b": memoryview(b"--second")[2:]})
    assert cache.read([("a", 0, 5), ("b", 1, 5), ("b", 1, 6)]) == [b"first", b"econd", None]
    assert not cache.write_each({"no/folder": b"x", "c": b"x"})
    assert cache.has_each(["a", "c"]) == [True, False] and not [*Path("cache").glob("*/*/.*")]


def test_readers_that_outrun_the_prefetching_fetch_nothing_twice(s3, formats, monkeypatch):
    monkeypatch.setattr(prefetching, "MIN_LOOKAHEAD", 2)
    monkeypatch.setattr(prefetching, "AHEAD_BYTES", 8000)
    source, before = open_dataset("s3://data/sets/webdataset", cache_size=1), s3.sent
    stored = sum(map(len, open_dataset(formats / "webdataset").read(np.arange(48))))
    pipeline = headrace.get_preprocessing_pipeline(True, 16)
    for _ in headrace.Loader(source, pipeline, 4, shuffle=True, workers=6):
        time.sleep(0.02)
    assert stored <= s3.sent - before < 1.5 * stored


def blocks_in_cache(size):
    return sum(file.stat().st_size == size for file in Path("cache/remote").glob(f"*/[!.]*-{size}"))


@pytest.mark.parametrize("block", [1000, 16384])
def test_downloaded_shards_serve_every_sample_and_may_be_evicted(s3, formats, monkeypatch, block):
    """A sample lies across several of the small blocks, and mostly within one of the large."""
    monkeypatch.setattr(cached_spans, "BLOCK_BYTES", block)
    source, local = open_dataset("s3://data/sets/webdataset"), open_dataset(formats / "webdataset")
    with contextlib.closing(source.download()):
        assert (
            type(open_dataset("s3://data/sets/webdataset").download()) is Prefetch
        )  # one at a time
        wait_for_downloads()
    assert blocks_in_cache(block) > 2
    with monkeypatch.context() as patch:
        patch.setattr(stores.Store, "get", None)
        assert_same_batches(pickle.loads(pickle.dumps(source)), local)
        assert_same_batches(source, local)
    shutil.rmtree("cache/remote")
    assert_same_batches(source, local, epoch=1)


def test_shards_are_not_downloaded_for_a_small_cache_or_a_small_part_of_them(s3):
    small, whole = (open_dataset("s3://data/sets/webdataset", cache_size=n) for n in (90_000, None))
    assert type(small.download()) is type(whole.subset(range(9)).download()) is Prefetch
    with contextlib.closing(whole.subset(range(40)).download()) as download:
        assert type(download) is downloading.Download


def test_shards_whose_samples_are_all_cached_are_not_downloaded(s3):
    source = open_dataset("s3://data/sets/webdataset")
    source.read(np.arange(len(source)))
    assert type(source.download()) is Prefetch


def test_the_cache_is_bounded_and_worker_processes_can_read(s3, formats):
    source = open_dataset("s3://data/sets/folder", cache_size="40kB")
    plain = headrace.get_preprocessing_pipeline(True, 16)
    assert_same_batches(
        source, open_dataset(formats / "folder"), pipeline=lambda image: plain(image)
    )
    assert 0 < sum(file.stat().st_size for file in Path("cache/remote").rglob("*-*")) <= 40_000


def test_worker_processes_are_handed_what_was_fetched_ahead(s3):
    source = open_dataset("s3://data/sets/webdataset", cache_size=1, shuffle_window=1000)
    s3.requests.clear()
    epoch_of(source, workers=2, pipeline=lambda image: image.resize((8, 8)))
    assert len(s3.requests) < len(source) / 4


def test_unspent_reservations_are_freed_but_not_while_their_owner_lives():
    for number in range(40):  # each reserves a 32nd
        assert DiskCache("set", 1 << 22).write(f"small{number}", b"x")
    writers = [DiskCache("other", 1 << 22) for _ in range(40)]
    assert sum(each.write(f"{n}", b"x") for n, each in enumerate(writers)) == 32


def test_a_server_is_not_taken_to_lack_ranges_while_it_is_being_asked(monkeypatch):
    server, meanwhile = stores.WebServer("http://127.0.0.1:1"), []

    def answer(path, span):
        if path == "first":
            meanwhile.append(server.has_ranges("second"))
        return b"x", None

    monkeypatch.setattr(server, "get", answer)
    assert server.has_ranges("first") and meanwhile == [True]


def test_parquet_on_a_server_without_ranges_is_not_downloaded_for_each_row_group(
    formats, monkeypatch
):
    monkeypatch.setattr(remote, "STREAM_BUFFER", 1000)
    with serving(functools.partial(Quiet, directory=formats)) as server:
        source = open_dataset(f"{server.url}/parquet")
        server.requests.clear()
        assert_same_batches(source, open_dataset(formats / "parquet"))
    assert not server.requests


def test_an_image_that_leaves_a_web_folder_is_an_error(tmp_path):
    folder = write_folder(tmp_path / "set", train=9)
    with serving(functools.partial(Quiet, directory=tmp_path)) as server:
        source = open_dataset(f"{server.url}/set")
        Path(folder, "train", source.key(4)).unlink()
        with pytest.raises(HeadraceError, match=r"no longer there|has changed"):
            epoch_of(source, on_damage="skip")


def test_an_object_that_changes_is_an_error_and_never_a_corrupt_image(s3, endpoint, tmp_path):
    url = upload(endpoint, write_folder(tmp_path / "set", train=40), "changing")
    source = open_dataset(url, cache_size=1)
    next(Path("set").rglob("*.jpg")).write_bytes(b"other")
    upload(endpoint, "set", "changing")
    with pytest.raises(HeadraceError, match="has changed"):
        epoch_of(source, on_damage="skip")


def test_each_fault_has_its_own_message(s3, monkeypatch):
    monkeypatch.setitem(clients.RETRIES, "max_retries", 1)
    for url, cause in (
        ("s3://absent/x", "no bucket"),
        ("s3://data/x", "does not exist"),
        ("ftp://host/x", "cannot open"),
        ("s3://data/x?X-Amz-Signature=secret", "^Keep keys out of the URL, and"),
    ):
        with pytest.raises(HeadraceError, match=cause):
            open_dataset(url)
    for name, value, cause in (
        ("AWS_SECRET_ACCESS_KEY", "wrong", "credentials"),
        ("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}", "Cannot reach"),
    ):
        monkeypatch.setenv(name, value)
        with pytest.raises(HeadraceError, match=cause):
            open_dataset("s3://data/sets/folder")


class Container(Quiet):
    """Ranges of files, and no listing."""

    def send_head(self):
        file = Path(self.translate_path(self.path))
        if not file.is_file():
            return self.send_error(404)
        data = file.read_bytes()
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data) - 1}")[6:].split("-"))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", last + 1 - first)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        return io.BytesIO(data[first : last + 1])


@pytest.fixture
def other_clouds(formats, monkeypatch):
    """One server on loopback is their endpoint, and the metadata service that has no token."""
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    with serving(functools.partial(Container, directory=formats)) as server:
        for name in ("GOOGLE_BASE_URL", "AZURE_STORAGE_ENDPOINT", "IDENTITY_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HOME", os.getcwd())
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "testing")
        yield


@pytest.mark.parametrize(("scheme", "cloud"), [("gs", "GOOGLE"), ("az", "AZURE")])
def test_other_clouds_ask_for_credentials_and_take_an_http_endpoint(
    other_clouds, formats, monkeypatch, scheme, cloud
):
    url = f"{scheme}://packed-webdataset"
    with pytest.raises(HeadraceError, match=f"no usable credentials.*{cloud}_SKIP_SIGNATURE=true"):
        open_dataset(url)
    monkeypatch.setenv(f"{cloud}_SKIP_SIGNATURE", "true")
    assert_same_batches(open_dataset(url), open_dataset(formats / "packed-webdataset"))


def test_a_key_that_is_given_in_place_of_its_file_is_not_shown(other_clouds, monkeypatch):
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", '{"private_key": "hunter2",\n"type": "x"}')
    with pytest.raises(HeadraceError, match=r"no usable.*\$GOOGLE_SERVICE_ACCOUNT") as raised:
        open_dataset("gs://packed-webdataset")
    assert "hunter2" not in str(raised.value)


def test_a_signed_urls_query_is_sent_and_never_kept(cli, formats):
    with serving(functools.partial(Quiet, directory=formats)) as server:
        outcome = cli("train", *tiny(f"{server.url}/packed-webdataset?signature=hunter2"))
        again = ["--data-path", f"{server.url}/webdataset?signature=hunter2"]
        others = [
            cli("validate", "--checkpoint", "run", *again, "--report"),
            cli("train", *again, "--dry-run"),
        ]
        missing = cli("check", f"{server.url}/absent?signature=hunter2", status=1)
    assert all("signature=hunter2" in line for line in server.requests)
    assert not any("hunter2" in each.err + each.out for each in (outcome, missing, *others))
    assert not [
        file for file in Path().rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]


def test_a_hub_dataset_is_listed_by_its_api_and_held_to_one_commit(formats, monkeypatch):
    class Hub(Quiet):
        def do_GET(self):
            path = self.path.partition("?")[0].replace("%2F", "/")
            if not path.startswith("/api/"):
                self.path = path.replace("/datasets/org/set/resolve/abc", "")
                return super().do_GET()
            folder = formats / "parquet" / path.partition("/tree/abc")[2].strip("/")
            entries = [
                {
                    "type": "directory" if e.is_dir() else "file",
                    "path": str(e.relative_to(formats / "parquet")),
                    "size": e.stat().st_size,
                    "oid": "1",
                }
                for e in (folder.iterdir() if folder.is_dir() else ())
            ]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(
                    entries if "/tree/" in path else {"id": "org/set", "sha": "abc"}
                ).encode()
            )

    with serving(functools.partial(Hub, directory=formats / "parquet")) as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        assert_same_batches(
            open_dataset("hf://datasets/org/set"), open_dataset(formats / "parquet")
        )


def test_a_remote_run_dir_resumes_on_a_machine_that_has_nothing(cli, s3, photos, monkeypatch):
    cli("train", *tiny(photos, "whole"))
    with monkeypatch.context() as patch:
        signal_at(patch, 8)
        assert (
            "--run-dir s3://data/runs/a --resume"
            in cli("train", *tiny(photos, "s3://data/runs/a"), status=143).err
        )
    shutil.rmtree("cache")
    assert "already holds a run" in cli("train", *tiny(photos, "s3://data/runs/a"), status=1).err
    assert_same_run(headrace.fit(run_dir="s3://data/runs/a", resume=True).path, "whole")
    shutil.rmtree("cache")
    assert (
        headrace.load_model("s3://data/runs/a").evaluate()
        == headrace.load_model("whole").evaluate()
    )
    assert (
        len(
            cli(
                "predict", "--checkpoint", "whole", "s3://data/sets/folder/validation", "--json"
            ).json["predictions"]
        )
        == 21
    )


@pytest.mark.slow
def test_two_processes_from_a_failing_store_killed_and_resumed_end_as_the_local_run(
    formats, endpoint
):
    def ranks(data, run_dir, **variables):
        place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [
            *HEADRACE,
            "train",
            *tiny(data, run_dir),
            "--epochs",
            12,
            "--cache-size",
            "20kB",
            "--resume",
        ]
        return [launch(command, RANK=str(rank), **place, **variables) for rank in range(2)]

    for process in ranks(formats / "packed-webdataset", "whole"):
        finish(process)
    with proxy(endpoint, failing=0.05) as server:
        processes = ranks("s3://data/sets/packed-webdataset", "run", AWS_ENDPOINT_URL=server.url)
        wait_until(lambda: has_reached("run", 9), processes[0])
        for process in processes:
            process.kill()
            process.communicate()
        assert read("run")["step"] < 36
        for process in ranks(
            "s3://data/sets/packed-webdataset", "run", AWS_ENDPOINT_URL=server.url
        ):
            finish(process)
    assert_same_run("run", "whole")
