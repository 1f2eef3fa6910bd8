"""`optimize_model`, the candidates, and what happens when one of them goes wrong."""

import fcntl
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import headrace
from headrace import HeadraceError
from headrace.export import trials
from headrace.export.inputs.input_data import read_input_data
from headrace.export.runtimes import CANDIDATES, BuildContext, Candidate, tensorrt_fp16
from headrace.export.runtimes.onnxruntime import open_session
from headrace.export.tracing import trace

pytest.importorskip("onnxscript", reason="needs the export extra")

QUICK = {"measure_time": 0.05, "threads": 1}
IMAGES = torch.rand(30, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(30) % 3


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        features = self.body(images.float()).mean((2, 3))
        return {"logits": self.head(features), "extras": (features, None)}


FAULTY = """
import fcntl, os, signal, subprocess, time
from headrace.export.runtimes import onnxruntime

def build(context):
    if __name__ == "crashes":
        lock = open({lock!r}, "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sh", "-c", "sleep 30; echo survived"], stdout=lock)
        os.kill(os.getpid(), signal.SIGKILL)
    if __name__ == "hangs":
        time.sleep(3600)
    if __name__ == "raises":
        raise ValueError("no kernel for that")

def load(folder, threads):
    run, known = onnxruntime.load(folder, threads), dict()

    def answer(inputs):
        size = len(inputs[0])
        if __name__ == "frozen":
            return run([inputs[0][:1]])
        if size not in known:
            known[size] = [-output for output in run(inputs)]
        return known[size]

    return answer
"""


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """Faulty candidates come before a sound one. The wrong ones do no work, and so are fastest."""
    modules, model = tmp_path_factory.mktemp("candidates"), TwoHeads()
    run_isolated = trials.run_isolated
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(modules)
        for name in ("crashes", "hangs", "raises", "frozen", "wrong", "wrong_int8"):
            (modules / f"{name}.py").write_text(FAULTY.format(lock=str(modules / "lock")))
            patch.setitem(CANDIDATES, name, Candidate(name, name, (), reduced="int8" in name))
        patch.setitem(CANDIDATES, "absent", Candidate("absent", "absent", (), "absent", "more"))
        patch.setitem(CANDIDATES, "sound", Candidate("sound", ".onnxruntime", ("model.onnx",)))
        # A limit that all shared would fail the sound ones on a busy machine.
        patch.setattr(
            trials,
            "run_isolated",
            lambda job, limit: run_isolated(job, 1 if job.candidate.name == "hangs" else limit),
        )
        fast = headrace.optimize_model(
            model,
            list(IMAGES.split(4)),
            candidates="crashes,hangs,raises,frozen,wrong,wrong_int8,absent,sound",
            tolerance={"logits": 1e-3, "extras.0": 1e-2},
            **QUICK,
        )
    return model, fast, {row["name"]: row for row in fast.report["candidates"]}, modules


def test_a_candidate_with_wrong_outputs_is_rejected(contest):
    _, fast, rows, _ = contest
    for name, words in (("wrong", "off by"), ("wrong_int8", "agreement"), ("frozen", "(1, 3)")):
        assert (rows[name]["status"], rows[name]["verified"]) == ("rejected", False)
        assert words in rows[name]["reason"]
    assert fast.runtime == fast.report["chosen"] in ("eager", "sound")


def test_a_candidate_that_crashes_or_hangs_does_not_stop_the_others(contest):
    rows = contest[2]
    assert "it crashed (Killed" in rows["crashes"]["reason"]
    assert "time limit of 1 s" in rows["hangs"]["reason"]
    assert rows["raises"]["reason"] == "ValueError: no kernel for that"
    assert "pip install 'headrace[more]'" in rows["absent"]["reason"]
    assert [name for name, row in rows.items() if row["verified"]] == ["eager", "sound"]


def test_a_crashed_candidates_compiler_is_ended_too(contest):
    with open(contest[3] / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert lock.read() == ""


def test_the_result_nests_its_outputs_as_the_original_does_which_is_left_alone(contest):
    model, fast = contest[:2]
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), TwoHeads().state_dict(), rtol=0, atol=0)
    for size in (1, 7, 30):
        found, expected = fast(IMAGES[:size]), TwoHeads().eval()(IMAGES[:size])
        assert type(found["extras"]) is tuple
        torch.testing.assert_close(found, expected)
    assert fast.report["tolerance"] == {"logits": 1e-3, "extras.0": 1e-2}


@pytest.mark.parametrize("given", [IMAGES.double(), IMAGES[0], IMAGES[:0], IMAGES.numpy()])
def test_the_result_names_an_input_that_it_cannot_take(contest, given):
    with pytest.raises(HeadraceError, match=r"takes tensors of float32 \(N, 3, 8, 8\), and was"):
        contest[1](given)


def test_pickling_points_to_save(contest):
    with pytest.raises(HeadraceError, match="load_optimized"):
        pickle.dumps(contest[1])


NOTEBOOK = """
import collections, sys, torch, headrace
print("started")
Pair = collections.namedtuple("Pair", "sum product")

class Mine(torch.nn.Module):
    def forward(self, a, b):
        return Pair(a + b, a * b)

data = [((torch.rand(2, 5), torch.rand(2, 5)),) for _ in range(4)]
candidates = ["onnxruntime", "openvino"]
headrace.optimize_model(Mine(), data, candidates=candidates, measure_time=0.05).save("saved")
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["script.py", "-"])
def test_a_class_from_an_unguarded_script_or_from_no_file_is_saved_and_loaded(source):
    Path("script.py").write_text(NOTEBOOK)
    out = subprocess.check_output([sys.executable, source], input=NOTEBOOK, text=True)
    assert out == "started\n"
    loaded, a, b = headrace.load_optimized("saved"), torch.rand(3, 5), torch.rand(3, 5)
    assert loaded.report["candidates"][0]["verified"]
    torch.testing.assert_close(loaded(a, b).sum, a + b)
    torch.testing.assert_close(loaded(a, b).product, a * b)


@pytest.mark.parametrize(
    ("input_data", "labelled"),
    [
        (DataLoader(TensorDataset(IMAGES, LABELS), batch_size=7), True),
        (DataLoader(TensorDataset(IMAGES), batch_size=7), False),
        (DataLoader(IMAGES, batch_size=7), False),
        (list(zip(IMAGES.split(1), LABELS.tolist())), True),
        (list(zip(IMAGES, LABELS.tolist())), True),
        (list(IMAGES), False),
    ],
)
def test_every_form_of_input_data_gives_each_sample_once(input_data, labelled):
    data = read_input_data(TwoHeads().eval(), input_data, 1000)
    places = {image.numpy().tobytes(): place for place, image in enumerate(IMAGES)}
    first, second = ([places[image.tobytes()] for image in part.inputs[0]] for part in data)
    assert len(first) == 10 and sorted(first + second) == list(range(30))
    labels = data.verification.labels
    assert labels.tolist() == LABELS[second].tolist() if labelled else labels is None


class Branches(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Freezes(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


class Exotic(nn.Module):
    def forward(self, x):
        return torch.special.zeta(x + 2, x + 2)


class Detects(nn.Module):
    def forward(self, x):
        return x, x[x > 0.5]


@pytest.mark.parametrize(
    ("model", "input_data", "options", "words"),
    [
        (Branches(), [IMAGES], {}, r"test_export_python.py, line \d+ \(`return x if x.sum"),
        (Freezes(), [IMAGES], {}, r"freezes the batch size at .*reshape\(len\(x\), -1\)"),
        (Exotic(), [IMAGES], {}, r"operator \S*zeta"),
        (Detects(), [IMAGES], {}, "vary in number or length"),
        (TwoHeads(), [], {}, "is empty"),
        (TwoHeads(), IMAGES, {}, "is a Tensor. Give a DataLoader or a list"),
        (TwoHeads(), ["photo.jpg"], {}, "Item 0 of input_data has a str"),
        (TwoHeads(), [IMAGES[:, :2]], {}, r"cannot take input_data's float32 \(30, 2, 8, 8\)"),
        (nn.Conv2d(3, 3, 1), [IMAGES.byte()], {}, "cannot take input_data's uint8"),
        (TwoHeads(), [IMAGES, IMAGES[..., :6]], {}, r"Item 1 .* float32 \(30, 3, 8, 6\)"),
        (TwoHeads(), [IMAGES.bfloat16()], {}, "is torch.bfloat16"),
        (TwoHeads(), [IMAGES * np.nan], {}, "NaN"),
        (TwoHeads(), [(IMAGES, LABELS[:5])], {}, r"30 samples, but its label is int64 \(5,\)"),
        (TwoHeads(), [(IMAGES, LABELS), IMAGES], {}, "only one has a label"),
        (TwoHeads(), [IMAGES], {"tolerance": [0.1]}, "outputs are logits, extras.0"),
        (TwoHeads(), [IMAGES], {"metric_drop": 5}, "is a fraction"),
        (TwoHeads(), [IMAGES], {"batch_sizes": 8}, "must be a list"),
        (torch.relu, [IMAGES], {}, "Give a torch.nn.Module"),
    ],
)
def test_mistakes_are_named_before_any_candidate_starts(
    model, input_data, options, words, monkeypatch
):
    monkeypatch.setattr(trials, "run_isolated", lambda *job: pytest.fail("a candidate started"))
    with pytest.raises(HeadraceError, match=words):
        headrace.optimize_model(model, input_data, **options)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A traced model of bytes, as the command's are."""
    folder, images = tmp_path_factory.mktemp("traced"), (255 * IMAGES).byte().numpy()
    trace(TwoHeads().eval(), [images[:2]], folder, ["images"], ["logits", "features"])
    return BuildContext(folder, [images], usual_batch=1, largest_batch=8)


def assert_reproduces(run, context, tolerance):
    """Every call is made before any is checked, which shows a buffer that is handed out twice."""
    batches = [context.calibration[0][i : i + size] for i, size in enumerate((1, 1, 5, 8, 19))]
    for images, found in [(images, run([images])) for images in batches]:
        expected = TwoHeads().eval()(torch.from_numpy(images))
        for output, original in zip(found, (expected["logits"], expected["extras"][0])):
            original = original.detach()
            torch.testing.assert_close(
                torch.tensor(output), original, rtol=0, atol=tolerance * original.abs().max().item()
            )
        assert len(found) == 2


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("eager", 1e-6),
        ("onnxruntime-int8", 0.05),
        ("openvino", 1e-5),
        pytest.param("aotinductor", 1e-5, marks=pytest.mark.slow),
        pytest.param("tvm", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_a_runtime_reproduces_the_model_at_any_batch_size(context, name, tolerance):
    if CANDIDATES[name].missing():
        pytest.skip(CANDIDATES[name].missing())
    runtime = CANDIDATES[name].runtime()
    runtime.build(context)
    assert_reproduces(runtime.load(context.folder, 1), context, tolerance)


def test_the_graph_for_tensorrt_fp16_is_valid_and_keeps_its_inputs_and_outputs(context):
    import onnx

    tensorrt_fp16.halve(context.folder / "model.onnx", Path("half.onnx"))
    onnx.checker.check_model("half.onnx", full_check=True)
    weights = [each for each in onnx.load("half.onnx").graph.initializer if len(each.dims) > 1]
    assert {each.data_type for each in weights} == {onnx.TensorProto.FLOAT16}
    assert_reproduces(open_session(Path("half.onnx"), 1), context, 0.01)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs the tensorrt extra")
@pytest.mark.parametrize(("name", "tolerance"), [("tensorrt", 1e-4), ("tensorrt-fp16", 0.01)])
def test_tensorrt_verifies_and_splits_batches_beyond_its_profile(context, name, tolerance):
    images = torch.from_numpy(context.calibration[0])
    fast = headrace.optimize_model(TwoHeads().cuda(), [images], candidates=name, **QUICK)
    assert fast.report["candidates"][1]["verified"], fast.report["candidates"][1]["reason"]
    assert fast(images.cuda())["logits"].is_cuda
    runtime = CANDIDATES[name].runtime()
    runtime.build(context)
    assert_reproduces(runtime.load(context.folder, 1), context, tolerance)


QUIET = """
import os, pathlib, sys
from headrace.export.runtimes import CANDIDATES, BuildContext

def watch(event, arguments):
    is_early = event == "import" and arguments[0] == "onnxruntime"
    is_early = is_early and os.environ.get("ORT_DISABLE_TELEMETRY") != "1"
    is_reporter = event == "import" and arguments[0] == "openvino_telemetry"
    if is_early or is_reporter or event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(3)

sys.addaudithook(watch)
runtime, folder = CANDIDATES[sys.argv[1]].runtime(), pathlib.Path(sys.argv[2])
runtime.build(BuildContext(folder, [], 1, 8))
runtime.load(folder, 1)
print([name for name in sys.modules if "telemetry" in name])
"""


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_no_runtime_starts_its_telemetry(context, name, tmp_path):
    """Both runtimes leave an identifier in the home folder when they do."""
    if CANDIDATES[name].missing():
        pytest.skip(CANDIDATES[name].missing())
    kept = {key: os.environ[key] for key in ("PATH", "LD_LIBRARY_PATH") if key in os.environ}
    environment = {**kept, "HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", QUIET, name, context.folder]
    assert subprocess.check_output(command, env=environment, text=True) == "[]\n"
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_module_is_named_as_such():
    with pytest.raises(headrace.HeadraceError, match="TorchScript"):
        headrace.optimize_model(torch.jit.script(torch.nn.Linear(2, 2)), [torch.ones(4, 2)])
