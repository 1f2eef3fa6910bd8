"""Flags for runs that take a moment, and readers for what they leave."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import headrace
from headrace.config.sections.preprocessing import PreprocessingSpec
from headrace.models.classifier import Classifier
from headrace.objectives.mixing import Mixing
from headrace.objectives.program import Program
from headrace.objectives.supervised import Supervised
from headrace.tasks.classification import CrossEntropy
from headrace.train.callbacks.progress import Progress

MODELS = Path(__file__).with_name("small_models.py")
HEADRACE = [sys.executable, "-m", "headrace"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def tiny(data, run_dir="run", model="plain"):
    """On the `photos` fixture: two epochs of six updates."""
    flags = ["--data-path", data, "--model", f"{MODELS}:{model}", "--image-size", 16, "--epochs", 2]
    flags += [
        "--micro-batch-size",
        8,
        "--device",
        "cpu",
        *(["--run-dir", run_dir] if run_dir else []),
    ]
    return [str(flag) for flag in flags]


def eventful(data, run_dir="run"):
    """Dropout, mixing, momentum, averaging and two phases: all that a resume must restore."""
    flags = "--micro-batch-size 4 --replicas 3 --mixup-alpha 0.4 --cutmix-lambda-high 1 --epochs 3"
    flags += (
        " --momentum 0.9 --lr 0.05 --weight-avg-strategy mean --fine-tune-epoch 1 --log-every 3"
    )
    return [*tiny(data, run_dir, "with_dropout"), *flags.split(), "--fine-tune-lr", "0.02"]


def read(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.pt"), weights_only=True)


def losses_as_trained(run, probabilities, labels):
    """From calibrated probabilities. A score's loss is of the logits before their temperature."""
    logits = torch.tensor(probabilities).log() * read(run, "best")["calibration"]["temperature"]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none").numpy()


def metrics_of(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def history(run):
    """The metrics without their timings."""
    timings = ("images_per_second", "data_wait")
    return [{k: v for k, v in line.items() if k not in timings} for line in metrics_of(run)]


def untimed(summary):
    return {key: value for key, value in summary.items() if key != "seconds"}


def summary_of(run):
    return untimed(json.loads(Path(run, "summary.json").read_text()))


def assert_same_run(found, expected):
    for name in ("last", "best"):
        torch.testing.assert_close(
            read(found, name)["model"], read(expected, name)["model"], atol=0, rtol=0
        )
    assert history(found) == history(expected)
    assert summary_of(found) == summary_of(expected)


def launch(command, cwd=None, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, text=True, **pipes)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def run_predict_py(folder, *arguments, status=0):
    """The lines that an export's script prints, where it cannot import more than it needs."""
    absent = dict.fromkeys(("headrace", "torch", "torchvision", "onnx", "tifffile", "pillow_heif"))
    script = f"import runpy, sys; sys.modules.update({absent}); del sys.argv[0]"
    script += "; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = sys.executable, "-c", script, Path(folder, "predict.py"), *arguments
    return [json.loads(line) for line in finish(launch(command), status)[0].splitlines()]


def wait_until(condition, process=None):
    deadline = time.monotonic() + 240
    while not condition():
        is_alive = not process or process.poll() is None
        assert is_alive and time.monotonic() < deadline, process and (
            process.kill() or process.communicate()
        )
        time.sleep(0.0005)


def has_reached(run, step):
    file = Path(run, "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return bool(lines) and json.loads(lines[-1])["step"] >= step


def signal_at(patch, step, number=signal.SIGTERM):
    """Have the command receive a signal right after this update."""
    patch.setattr(
        Progress,
        "on_step",
        lambda _, state, metrics: state.step == step and signal.raise_signal(number),
    )


def program_for(model, config, classes):
    classifier = Classifier(model, config.spec(PreprocessingSpec))
    return Program(Supervised(model, classes, CrossEntropy()), classifier, Mixing(), classes)


def flat(value, name=""):
    """Nested scores as one dictionary, which pytest.approx can compare."""
    if not isinstance(value, (dict, list)):
        return {name: value} if isinstance(value, (int, float)) else {f"{name}: {value}": 0}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, inner in items for k, v in flat(inner, f"{name}/{key}").items()}


def quick(data, run_dir="run", **settings):
    """What `tiny` says, as keywords."""
    own = {"model": f"{MODELS}:plain", "image_size": 16, "epochs": 2, "micro_batch_size": 8}
    return {"data_path": data, "run_dir": run_dir, "device": "cpu", **own, **settings}


class StopAt(headrace.Callback):
    def __init__(self, step):
        self.step, self.seen = step, []

    def on_step(self, state, metrics):
        self.seen.append(state.step)
        if state.step == self.step:
            state.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, saved):
        self.seen = saved["seen"]


@contextlib.contextmanager
def watching(training):
    """Each image that reaches a small model, in training or out of it, as its mark and then the
    outputs. The mark is the flat channel and its level, which no crop or flip changes."""
    rows = []

    def record(module, inputs, outputs):
        if type(module).__name__ == "Net" and module.training == training:
            channels = inputs[0].float().flatten(2)
            flat = channels.std(2).argmin(1, keepdim=True)
            marks = 100 * flat + channels.mean(2).gather(1, flat)
            rows.extend(torch.cat([marks, outputs], dim=1).detach())

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield rows


def rows_for(model, images):
    with watching(training=False) as rows:
        model.predict(images)
    return torch.stack(rows[: len(images)])


def identify(rows, known):
    """For each row, which of the `known` rows is of the same `marked` picture."""
    gaps, numbers = (torch.stack(list(rows))[:, :1] - known[:, 0]).abs().min(1)
    assert gaps.max() < 0.02, "the model saw pixels that predict gives for no original file"
    return numbers.tolist()


TRAIN = headrace.get_preprocessing_pipeline(True, 16)


def epoch_of(dataset, pipeline=TRAIN, epoch=0, **options):
    loader = headrace.Loader(dataset, pipeline, 7, **{"shuffle": True, "workers": 0, **options})
    loader.set_epoch(epoch)
    return [torch.cat(part) for part in zip(*loader)]
