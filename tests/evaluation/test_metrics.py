"""Every metric against scikit-learn's, and what a summary is said to mean."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import headrace
from headrace.backends.device import Outputs
from headrace.backends.distributed.cluster import Cluster
from headrace.config.settings import Config
from headrace.errors import SettingsError
from headrace.evaluation import inference
from headrace.evaluation.trained import Trained
from headrace.tasks.base import same_samples, warnings_about
from headrace.tasks.classification import Classification
from headrace.tasks.metrics import multi_label_metrics
from headrace.tasks.multilabel import Multilabel

sk = pytest.importorskip("sklearn.metrics")
SINGLE, MULTI = Classification(["c0", "c1"]), Multilabel([f"c{i}" for i in range(7)])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Threads(Cluster):
    """Ranks that wait for each other, as processes do. A deadlock breaks the barrier."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.slots, self.barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait(20)
        values = list(self.slots)
        self.barrier.wait(20)
        return values

    def sum(self, values):
        return sum(self.gather(values))


class Given:
    def __init__(self, labels, classes):
        self.labels, self.classes = labels, [f"c{i}" for i in range(classes)]

    def __len__(self):
        return len(self.labels)


@pytest.fixture
def on_ranks(monkeypatch):
    """Evaluate given logits in batches of 7. Returns each rank's future."""

    def run(logits, labels, ranks=1, corrupt=(), should_stop=None):
        logits, valid = torch.as_tensor(logits).float(), torch.ones(len(logits), dtype=torch.bool)
        valid[list(corrupt)] = False

        def shard(device, *_):
            for at in range(7 * device.cluster.rank, len(logits), 7 * ranks):
                yield Outputs(at, None, valid[at : at + 7], logits[at : at + 7])

        monkeypatch.setattr(inference, "outputs_of", shard)
        source, shared = Given(labels, logits.shape[1]), ([None] * ranks, threading.Barrier(ranks))
        kind = Multilabel if labels.ndim == 2 else Classification
        trained = Trained(None, Config(), kind(source.classes))
        with ThreadPoolExecutor(ranks) as pool:
            return [
                pool.submit(
                    inference.evaluate,
                    *(SimpleNamespace(cluster=Threads(rank, *shared)), trained, source),
                    should_stop and should_stop(rank),
                )
                for rank in range(ranks)
            ]

    return run


@pytest.fixture
def summarise(on_ranks):
    return lambda *given, **options: on_ranks(*given, **options)[-1].result().summary()


def assert_per_class(summary, expected):
    for key, values in zip(("precision", "recall", "f1", "samples"), expected):
        assert [row[key] for row in summary["per_class"]] == pytest.approx(values.tolist())


@pytest.mark.parametrize(("seed", "ranks"), [(0, 1), (1, 2), (2, 3)])
def test_single_label_metrics_equal_scikit_learns(summarise, seed, ranks):
    rng = np.random.default_rng(seed)
    labels = rng.choice(9, 60, p=[0.4, 0.2, 0.2, 0.1, 0.05, 0.05, 0, 0, 0])
    logits = rng.normal(size=(60, 9)) + np.eye(9)[labels] + [0, 0, 0, 0, -9, 0, 1, 0, -9]
    found = summarise(logits, labels, ranks, corrupt=[3, 59])
    labels, logits = np.delete(labels, [3, 59]), np.delete(logits, [3, 59], axis=0)
    predictions, all_classes = logits.argmax(1), {"labels": range(9)}
    expected = {
        "samples": 58,
        "skipped": 2,
        "top1": sk.accuracy_score(labels, predictions),
        "top5": sk.top_k_accuracy_score(labels, logits, k=5, **all_classes),
        "loss": sk.log_loss(labels, torch.tensor(logits).softmax(1).numpy(), **all_classes),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predictions),
        "macro_f1": sk.f1_score(labels, predictions, average="macro"),
        "largest_class_top1": max(np.mean(labels == label) for label in range(9)),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert_per_class(found, sk.precision_recall_fscore_support(labels, predictions, **all_classes))
    test = pytest.importorskip("scipy.stats").binomtest(found["top1_correct"], 58)
    assert found["top1_interval"] == pytest.approx(list(test.proportion_ci(method="wilson")))
    assert json.loads(json.dumps(found)) == found


@pytest.mark.parametrize(("seed", "ranks"), [(0, 1), (1, 2)])
def test_multi_label_metrics_equal_scikit_learns(summarise, seed, ranks):
    rng = np.random.default_rng(seed)
    targets = (rng.random((60, 7)) < [0, 0.05, 0.2, 0.3, 0.5, 0.9, 1]).astype(np.uint8)
    logits = np.round(rng.normal(size=(60, 7)) + 2 * targets - 1, 1)  # rounded, to make ties
    found = summarise(logits, targets, ranks, corrupt=[0])
    targets, probabilities = targets[1:], 1 / (1 + np.exp(-logits[1:]))
    said = probabilities >= 0.5
    expected = {
        "mean_average_precision": sk.average_precision_score(targets, probabilities),
        "macro_f1": sk.f1_score(targets, said, average="macro"),
        "micro_f1": sk.f1_score(targets, said, average="micro"),
        "exact_match": sk.accuracy_score(targets, said),
        "balanced_accuracy": np.mean(list(map(sk.balanced_accuracy_score, targets.T, said.T))),
        "loss": sk.log_loss(targets.ravel(), probabilities.ravel()),
        "top1": targets[np.arange(59), probabilities.argmax(1)].mean(),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert_per_class(found, sk.precision_recall_fscore_support(targets, said))
    assert json.loads(json.dumps(found)) == found
    assert MULTI.describe(found).startswith("mAP") and MULTI.merit(found, "top1")[
        0
    ] == pytest.approx(expected["mean_average_precision"])
    assert "No image here is labelled c0" in warnings_about(MULTI, found)[-1]


def test_a_perfect_ranking_of_few_images_is_still_uncertain():
    targets = np.array([[1, 0]] * 4 + [[0, 1]] * 4)
    found = multi_label_metrics("ab", targets, targets * 0.9, 0.5)
    reach = (
        1 - pytest.importorskip("scipy.stats").binomtest(4, 4).proportion_ci(method="wilson").low
    )
    assert found["mean_average_precision_interval"] == pytest.approx([1 - reach / 2**0.5, 1])


def test_chance_is_the_mean_over_every_ranking(summarise):
    targets = np.array([[1], [1], [0], [0], [0]], np.uint8)
    rankings = map(list, itertools.combinations(range(5), 2))
    expected = [sk.average_precision_score(np.eye(5)[own].sum(0), range(5)) for own in rankings]
    found = summarise(np.zeros((5, 1)), targets)
    assert found["chance_average_precision"] == pytest.approx(np.mean(expected))
    assert "no better than chance" in warnings_about(MULTI, found)[0]


@pytest.mark.parametrize(
    ("rare_found", "words"),
    [
        (0, ["is no better than always answering the largest class, 'c0'", "never predicted: c1"]),
        (3, ["may be no better"]),
        (25, []),
    ],
)
def test_a_model_that_has_learnt_nothing_is_called_that(summarise, rare_found, words):
    labels = np.repeat([0, 1], [70, 30])
    predictions = np.repeat([0, 1], [100 - rare_found, rare_found])
    found = warnings_about(SINGLE, summarise(np.eye(2)[predictions], labels))
    assert len(found) == len(words) and all(map(str.__contains__, found, words))


def test_scores_that_skipped_other_images_are_told_apart(summarise):
    first, again, other = (
        summarise(np.eye(9), np.arange(9), corrupt=[index]) for index in (1, 1, 2)
    )
    released = {key: first[key] for key in ("samples", "skipped", "top1", "loss")}
    assert same_samples(first, again) and same_samples(first, released)
    assert not same_samples(first, other)


def test_merit_follows_the_chosen_metric_and_then_the_loss():
    first = {"top1": 0.9, "balanced_accuracy": 0.5, "loss": 0.4}
    second = {"top1": 0.8, "balanced_accuracy": 0.7, "loss": 0.3}

    def merit(summary, metric="top1"):
        return SINGLE.merit(summary, metric)

    assert merit(first) > merit(second) > merit({**second, "loss": None})
    assert all(merit(second, name) > merit(first, name) for name in ("balanced_accuracy", "loss"))
    with pytest.raises(SettingsError, match="is for multilabel"):
        headrace.load_config(best_metric="mean_average_precision", task="classification")


@pytest.mark.parametrize(("asker", "poll"), list(itertools.product(range(3), range(2))))
def test_all_ranks_stop_together_though_their_shares_differ(on_ranks, asker, poll):
    def should_stop(rank):
        polls = itertools.count()
        return lambda: rank == asker and next(polls) >= poll

    for future in on_ranks(np.eye(22), np.arange(22), 3, should_stop=should_stop):
        assert isinstance(future.exception(), inference.EvaluationStopped)


def test_polling_changes_nothing_when_a_rank_has_no_batch(summarise):
    given = np.eye(9), np.arange(9)
    assert summarise(*given, 3, should_stop=lambda _: lambda: False) == summarise(*given)
