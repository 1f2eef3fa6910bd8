"""A run fits its schedule into a time limit. The clock here is one that only the model advances."""

import time
from pathlib import Path

import pytest
import small_models
import yaml
from runs_for_tests import StopAt, assert_same_run, metrics_of, quick
from torch.nn.modules.module import register_module_forward_hook

import headrace
from headrace.errors import SettingsError

LIMIT = 100


class Clock:
    """An update takes `cost` seconds at 16 pixels, and scoring an image a fortieth of a second."""

    def __init__(self):
        self.now, self.cost = 0.0, 2.0

    def tick(self, module, inputs, outputs):
        if type(module).__name__ == small_models.Net.__name__:
            area = inputs[0].shape[-1] ** 2 / 256
            self.now += self.cost * area if module.training else len(outputs) / 40

    def read(self):
        self.now += 1e-6
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock.read)
    with register_module_forward_hook(clock.tick):
        yield clock


def settings_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.parametrize(
    "recipe",
    [
        {"epochs": 1, "linear_probe": True},
        {"epochs": 100, "warmup_epochs": 20, "fine_tune_epoch": 20, "initial_image_size": 8},
    ],
)
def test_a_short_or_long_schedule_fills_the_time_and_repeats_exactly(photos, clock, recipe):
    headrace.fit(**quick(photos, **recipe, momentum=0.9, log_every=1), time_limit=f"{LIMIT}s")
    assert 0.9 * LIMIT < clock.now < 1.05 * LIMIT
    stored, rates = settings_of("run"), [line["lr"] for line in metrics_of("run")]
    assert not stored["length_changes"] and rates[-1] < 0.05 * max(rates)
    share = stored["warmup_steps"] / stored["training_steps"]
    assert share == pytest.approx(recipe.get("warmup_epochs", 0) / 100, abs=0.03)
    clock.cost *= 10
    headrace.fit("run/config.yaml", run_dir="again")
    assert_same_run("again", "run")


@pytest.mark.parametrize("factor", [0.6, 2])
def test_it_ends_on_time_when_the_machine_changes_speed(photos, clock, factor):
    class Drift(headrace.Callback):
        def on_step(self, state, metrics):
            clock.cost *= factor if state.step == 12 else 1

    headrace.fit(**quick(photos, log_every=1), time_limit=LIMIT, callbacks=Drift())
    assert 0.9 * LIMIT < clock.now < 1.05 * LIMIT
    changes, rates = settings_of("run")["length_changes"], [m["lr"] for m in metrics_of("run")]
    assert changes and len(rates) == changes[-1] and rates[-1] < 0.05 * max(rates)
    headrace.fit("run/config.yaml", run_dir="again", callbacks=StopAt(changes[0] + 1))
    headrace.fit(
        **quick(photos, "again", log_every=1), time_limit="1h", resume=True, callbacks=StopAt(0)
    )
    assert_same_run("again", "run")


def test_a_limit_that_is_too_short_still_gives_a_model(photos, clock, caplog):
    run = headrace.fit(**quick(photos), time_limit="1s")
    assert run.summary["steps"] == 1 and "over time_limit" in caplog.text


def test_a_probe_and_a_resumed_run_say_that_it_has_no_effect(photos, clock, caplog):
    headrace.fit(**quick(photos), time_limit="20s", callbacks=StopAt(2))
    assert "no effect" not in caplog.text
    headrace.fit(run_dir="run", resume=True, time_limit="1s", callbacks=StopAt(0))
    assert "no effect on a resumed run" in caplog.text
    run = headrace.fit(**quick(photos, "probe", linear_probe=True, epochs=0), time_limit="1h")
    assert run.summary["steps"] == 0 and "--config finetune" in caplog.text


def test_a_continued_run_of_so_many_epochs_takes_the_recipes_warm_up(photos, clock):
    headrace.fit(**quick(photos, warmup_epochs=1, lr=0.1, log_every=1), time_limit=LIMIT)
    assert settings_of("run")["warmup_steps"] > 12
    run = headrace.fit(continue_from="run", epochs=2, run_dir="more")
    assert settings_of("more")["warmup_steps"] is None
    assert max(run.metrics, key=lambda line: line["lr"])["step"] <= 6


def test_durations():
    typed = "90s", "20m", "2h", "1h30m", "1.5 hours", "5 Min", 45
    found = [headrace.load_config(time_limit=each).time_limit for each in typed]
    assert found == [90, 1200, 7200, 5400, 5400, 300, 45]
    for wrong in ("soon", "0s", "-5m", "5ms", "1h30", "1:30"):
        with pytest.raises(SettingsError, match="such as 90s"):
            headrace.load_config(time_limit=wrong)
