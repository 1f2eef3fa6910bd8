"""The judge and the stopwatch, on numbers made for the purpose."""

import itertools

import numpy as np
import pytest
from scipy import stats

from headrace import HeadraceError
from headrace.export import latency
from headrace.export.inputs import samples
from headrace.export.verification.judge import Judge

COUNT = 100
SWEEP, PROBES = samples.sweep(COUNT), samples.probes(COUNT, [1, 8])
LABELS = np.arange(COUNT) % 4
LOGITS = (10 * np.eye(4)[LABELS]).astype(np.float32)
FEATURES = np.random.default_rng(0).normal(size=(COUNT, 6)).astype(np.float32)


def answers(*outputs):
    return [[output[rows] for output in outputs] for rows in SWEEP + PROBES]


def judge(*outputs, labels=LABELS, tolerances=(1e-3, 1e-3), drops=(0.01, 0.01)):
    names = ["first", "second"][: len(outputs)]
    return Judge(answers(*outputs), SWEEP, PROBES, labels, names, tolerances, drops)


def with_mistakes(count):
    logits = LOGITS.copy()
    logits[-count:] = np.roll(logits[-count:], 1, axis=1)
    return logits


@pytest.mark.parametrize(
    ("logits", "passes"),
    [
        (LOGITS + 9e-4, True),
        (LOGITS + 2e-3, False),
        (LOGITS * 1.001, True),
        (LOGITS * 1.002, False),
    ],
)
def test_full_precision_is_held_to_a_relative_and_an_absolute_tolerance(logits, passes):
    assert (judge(LOGITS).verdict(answers(logits), reduced=False).reason is None) == passes


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda logits: logits[:1], "(1, 4), not float32 (5, 4)"),
        (lambda logits: logits.astype(np.float16), "float16"),
        (lambda logits: logits * np.nan, "not finite"),
        (lambda logits: logits[::-1] + 1, "off by"),
    ],
)
def test_a_fault_at_one_batch_size_is_enough(spoil, words, reduced):
    found = [[spoil(each) if len(each) == 5 else each] for (each,) in answers(LOGITS)]
    reason = judge(LOGITS).verdict(found, reduced).reason
    assert "in a batch of 5" in reason and words in reason


@pytest.mark.parametrize(("labels", "measure"), [(LABELS, "accuracy"), (None, "agreement")])
def test_reduced_precision_may_lose_the_metric_drop_and_no_more(labels, measure):
    one, two = (
        judge(LOGITS, labels=labels).verdict(answers(with_mistakes(count)), reduced=True)
        for count in (1, 2)
    )
    assert one.reason is None and one.agreement == 0.99
    assert f"top-1 {measure} falls by 0.02" in two.reason


def test_with_labels_a_changed_answer_that_is_right_costs_nothing():
    verdict = judge(with_mistakes(10)).verdict(answers(LOGITS), reduced=True)
    assert (verdict.reason, verdict.top1, verdict.agreement) == (None, 1.0, 0.9)


def test_each_output_has_its_own_tolerance():
    found = answers(LOGITS, FEATURES + 0.05)
    assert judge(LOGITS, FEATURES, tolerances=(1e-3, 0.1)).verdict(found, False).reason is None
    assert "second" in judge(LOGITS, FEATURES, tolerances=(0.1, 1e-3)).verdict(found, False).reason


def test_labels_find_their_output_and_the_others_are_judged_by_their_error():
    both = judge(FEATURES, LOGITS, drops=(0.05, 0.01))
    assert both.top1 == 1
    assert both.verdict(answers(FEATURES * 1.04, LOGITS * 2), True).reason is None
    assert "first is off" in both.verdict(answers(FEATURES * 1.06, LOGITS), True).reason
    assert "accuracy" in both.verdict(answers(FEATURES, with_mistakes(2)), True).reason


def test_labels_beyond_the_models_classes_are_refused():
    with pytest.raises(HeadraceError, match="labels go up to 4, but the model scores only 4"):
        judge(LOGITS, labels=LABELS + 1)


@pytest.mark.parametrize("count", [1, 2, 3, 50, 5000])
def test_no_sample_both_calibrates_and_verifies(count):
    calibration, verification = samples.divide(count, 1000)
    assert not set(calibration) & set(verification)
    assert len(verification) >= 1 and (len(calibration) >= 1) == (count > 1)
    assert len(calibration) + len(verification) == min(count, 1200)


@pytest.mark.parametrize("count", [11, 12, 20, 57, 300, 5000])
def test_the_interval_holds_the_median_99_times_in_100(count):
    low, high = latency.summarise(range(count, 0, -1)).interval
    below = stats.binom(count, 0.5)
    assert 0.99 <= below.cdf(high - 1) - below.cdf(low - 1) < 0.9999


def measure(durations, seconds):
    now, durations = [0.0], iter(durations)

    def call():
        now[0] += next(durations)

    return latency.measure(call, seconds, clock=lambda: now[0])


def test_steady_calls_stop_early_and_the_warm_up_is_left_out():
    found = measure(itertools.chain([20, 5, 5], itertools.repeat(1)), seconds=100)
    assert found == (1, (1, 1), 15)


def test_noisy_calls_go_on_until_time_is_up():
    found = measure(itertools.cycle([1, 3]), seconds=100)
    assert (found.calls, found.interval, found.is_tight) == (50, (1, 3), False)


def test_a_few_slow_calls_claim_no_interval():
    assert measure(itertools.repeat(60), seconds=100) == (60, None, 2)
