"""`headrace serve`, as a process of its own on loopback."""

import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from browser_for_tests import ARGUMENTS
from datasets_for_tests import TESTS, dicom, encode, picture
from PIL import Image
from runs_for_tests import HEADRACE, launch, read, wait_until

import headrace

pytest.importorskip("fastapi", reason="needs the serve extra")
httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.slow

CLASSES = ["<img src=x onerror=alert(1)>", "bee", "cat"]


@contextlib.contextmanager
def serving(checkpoint, *flags):
    with launch([*HEADRACE, "serve", "--checkpoint", checkpoint, "--port", 0, *flags]) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
            address = next(filter(None, found))[0]
            with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
                yield client, process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def checkpoint(calibrated, tmp_path_factory):
    file = tmp_path_factory.mktemp("served") / "best.pt"
    torch.save({**read(calibrated.path, "best"), "classes": CLASSES}, file)
    return file


@pytest.fixture(scope="module")
def client(checkpoint):
    with serving(checkpoint, "--min-precision", 0.95, "--max-upload", 1) as (client, _):
        yield client


@pytest.fixture(scope="module")
def images(blurred, foreign):
    return [file.read_bytes() for file in (*sorted(blurred.glob("validation/*/*"))[::2], foreign)]


def test_dicom_is_served_as_it_is_classified(client, checkpoint):
    grey = picture(0).convert("L")
    scan = dicom(255 - np.asarray(grey), "MONOCHROME1", 8)
    replies = [client.post("/predict", content=each).json() for each in (scan, encode(grey, "PNG"))]
    assert replies[0] == replies[1]
    (answer,) = headrace.load_model(checkpoint).classify([scan])
    assert replies[0]["predictions"][0]["confidence"] == pytest.approx(answer.confidence, abs=1e-4)


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(client, checkpoint, images):
    bodies = [body for image in images for body in (image, image[:60])]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda body: client.post("/predict", content=body), bodies))
    assert {reply.status_code for reply in replies[1::2]} == {400}
    found = [reply.json()["predictions"][0] for reply in replies[::2]]
    model = headrace.load_model(checkpoint)
    answers = model.classify(images, 0.95)
    assert [(each["label"], each["status"]) for each in found] == [each[::2] for each in answers]
    assert {each.status for each in answers} == {"ok", "uncertain", "unknown"}
    probabilities = [[each["probabilities"][name] for name in CLASSES] for each in found]
    np.testing.assert_allclose(probabilities, model.predict(images), atol=1e-5)
    health = client.get("/health").json()
    assert health["batches"] < health["images"] and health["requests"] == 0


def test_a_form_keeps_its_order_and_a_bad_file_fails_alone(client, checkpoint, images):
    sent = [images[-1], b"", encode(picture(1, (2000, 1500)), quality=30), images[15]]
    reply = client.post("/predict", files=[("any", (f"{n}.png", d)) for n, d in enumerate(sent)])
    found, answers = (
        reply.json()["predictions"],
        headrace.load_model(checkpoint).classify(sent, 0.95),
    )
    assert [(each["label"], each["status"]) for each in found] == [each[::2] for each in answers]
    assert found[2]["confidence"] == pytest.approx(answers[2].confidence, abs=1e-5)
    assert (found[1]["file"], found[1]["error"]) == ("1.png", "the file is empty")


def test_each_bad_request_gets_its_cause(client, images, foreign):
    broken = {"content-type": "multipart/form-data; boundary=b"}
    for request, status, cause in (
        ({"content": b""}, 400, "empty"),
        ({"content": encode(picture(0))[:900]}, 400, "cannot be decoded"),
        ({"content": str(foreign)}, 400, "not an image"),
        ({"json": {"url": f"{client.base_url}/health"}}, 400, "not an image"),
        ({"files": {"file": (None, str(foreign))}}, 400, "no file"),
        ({"files": {"file": ("a.png", b"text")}}, 400, "'a.png': it is not an image"),
        ({"files": [("file", images[0][:9])] * 65}, 400, "Too many files"),
        ({"content": b"no form at all", "headers": broken}, 400, "multipart"),
        ({"content": bytes(1_000_001)}, 413, "limit of 1 MB"),
        ({"content": iter([bytes(300_000)] * 9)}, 413, "limit of 1 MB"),
        ({"content": encode(Image.new("1", (12000, 12000)), "PNG")}, 413, "12000 × 12000"),
        ({"content": images[0], "params": {"min_precision": 0.995}}, 422, "too few"),
        ({"content": images[0], "params": {"min_precision": 95}}, 422, "fraction"),
    ):
        reply = client.post("/predict", **request)
        assert reply.status_code == status and cause in reply.json()["detail"], reply.text
    with pytest.raises(urllib.error.HTTPError, match="413"):  # it sends all before it listens
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{client.base_url}/predict", bytes(30_000_000))
    assert client.post("/predict", content=images[0]).status_code == 200
    assert "multipart/form-data" in client.get("/openapi.json").text


def test_a_full_queue_gets_503_and_sigterm_finishes_what_was_accepted(images):
    pytest.importorskip("onnxruntime", reason="needs the export extra")

    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(address) != 0

    export = TESTS / "saved/export_v1"
    with serving(export, "--max-queue", 2) as (client, process):
        address = client.base_url.host, client.base_url.port
        waiting = [http.client.HTTPConnection(*address, timeout=60) for _ in range(2)]
        for each in waiting:
            each.request("POST", "/predict", images[0][:9], {"Content-Length": len(images[0])})
        wait_until(lambda: client.get("/health").json()["requests"] == 2, process)
        refused = client.post("/predict", content=images[0])
        assert refused.status_code == 503 and refused.headers["Retry-After"]
        process.send_signal(signal.SIGTERM)
        wait_until(is_closed)
        expected = headrace.load_model(export).classify(images[0])[0]
        for each in waiting:
            each.send(images[0][9:])
            (found,) = json.load(each.getresponse())["predictions"]
            assert found["confidence"] == pytest.approx(expected.confidence, abs=1e-5)
        assert process.wait(60) == 0


def test_a_port_that_is_taken_is_named(client, cli, checkpoint):
    error = cli("serve", "--checkpoint", checkpoint, "--port", client.base_url.port, status=1).err
    assert f"port {client.base_url.port}" in error and "another --port" in error


def test_the_page_answers_a_dropped_photo_and_shows_names_as_text(client, checkpoint, images):
    api = pytest.importorskip("playwright.sync_api", reason="needs `pip install playwright`")
    chromium = shutil.which("chromium") or pytest.skip("needs `apt-get install chromium`")
    answers = headrace.load_model(checkpoint).classify(images, 0.95)
    said = {each[::2]: image for each, image in zip(answers, images)}
    drop = """([bytes, name]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
      document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=ARGUMENTS)
        page, faults = browser.new_page(viewport={"width": 360, "height": 800}), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(str(client.base_url))
        page.evaluate(drop, [list(said[CLASSES[0], "ok"]), "<b>one</b>.png"])
        assert page.inner_text("article.ok h2") == CLASSES[0]
        assert page.inner_text("article.ok small") == "<b>one</b>.png"
        unsure = next(image for (_, status), image in said.items() if status == "uncertain")
        sent = [{"name": "a", "mimeType": "", "buffer": b} for b in (unsure, images[-1], b"text")]
        page.set_input_files("input", sent)
        assert "not an image" in page.inner_text("article.failed")
        assert page.inner_text("article.unknown h2") == "None of these"
        assert page.inner_text("article.uncertain h2") == "Not sure"
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not faults
        page.screenshot(path="page.png", full_page=True)
        browser.close()
