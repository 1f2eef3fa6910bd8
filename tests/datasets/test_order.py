import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from headrace.datasets import order
from headrace.datasets.loading.sampler import BatchSampler, Sampler
from headrace.datasets.order import SampleRng, keys_for, shuffled
from headrace.datasets.transforms import geometry

seeds = st.integers(0, 2**64)


@given(st.integers(1, 3000), seeds, st.integers(0, 1000), st.data())
def test_an_epoch_is_a_permutation_and_any_part_of_it_can_be_asked_for(length, seed, epoch, data):
    whole = shuffled(np.arange(length), length, seed, epoch)
    assert sorted(whole) == list(range(length))
    part = np.array(data.draw(st.lists(st.integers(0, length - 1), max_size=9)), np.int64)
    assert shuffled(part, length, seed, epoch).tolist() == whole[part].tolist()


def test_every_permutation_of_a_small_set_is_equally_likely():
    counts = collections.Counter(tuple(shuffled(np.arange(4), 4, 0, e)) for e in range(1200))
    assert len(counts) == 24 and stats.chisquare(list(counts.values())).pvalue > 0.001


def test_neighbouring_seeds_and_epochs_share_nothing():
    positions = np.arange(20000)
    orders = [shuffled(positions, 20000, seed, epoch) for seed in (0, 1) for epoch in (0, 1)]
    numbers = [SampleRng(keys_for(positions, s, e)).uniform(2).T for s in (0, 1) for e in (0, 1)]
    rows = [positions, np.roll(orders[0], 1), *orders, *np.concatenate(numbers)]
    assert np.abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.03
    assert stats.kstest(np.ravel(numbers), "uniform").pvalue > 0.001


@given(
    st.integers(1, 200),
    st.integers(1, 5),
    st.integers(1, 7),
    st.integers(1, 5),
    st.booleans(),
    st.integers(0, 200),
)
def test_the_ranks_shares_join_into_each_step(length, unit, units, world, drop_last, start):
    start, size = min(start, length), unit * units
    samplers = [BatchSampler(size, unit, rank, world, drop_last) for rank in range(world)]
    shares = [[span for span, _ in sampler.steps(start, length)] for sampler in samplers]
    rest = list(range(start, length))
    steps = [rest[i : i + size] for i in range(0, len(rest), size)]
    steps = [step for step in steps if len(step) == size or not drop_last]
    assert {len(each) for each in shares} == {len(steps)}
    for step, spans in zip(steps, zip(*shares)):
        assert [position for span in spans for position in span] == step
        assert all((span.start - step[0]) % unit == 0 for span in spans if span)
        assert all(spans) or len(step) <= unit * (world - 1)


def epoch_of(sampler, length, epoch=0):
    return sampler.indices(epoch, np.arange(length))


@given(
    st.integers(1, 300),
    st.booleans(),
    st.none() | st.integers(1, 400),
    st.none() | st.lists(st.integers(0, 300)),
    st.integers(1, 3),
    st.data(),
)
def test_any_part_of_any_order_can_be_asked_for(length, balanced, window, starts, repeats, data):
    options = {
        "balanced_by": np.arange(length) ** 2 % 7 if balanced else None,
        "window": window,
        "block_starts": np.sort(starts) if starts else None,
        "repeats": repeats,
    }
    used = Sampler(length, 3, **options)
    epoch_of(used, length, 4)
    whole = epoch_of(used, length, 5)
    part = np.array(data.draw(st.lists(st.integers(0, length - 1), max_size=9)), np.int64)
    assert Sampler(length, 3, **options).indices(5, part).tolist() == whole[part].tolist()
    assert 0 <= whole.min() <= whole.max() < length
    if not balanced:
        assert len(set(whole)) == -(-length // repeats)


def test_balancing_evens_out_the_classes_and_uses_each_evenly():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [900, 90, 9]))
    sampler, seen = Sampler(999, 0, balanced_by=labels), np.zeros(999, int)
    for epoch in range(8):
        indices = epoch_of(sampler, 999, epoch)
        assert np.bincount(labels[indices]).tolist() == [333, 333, 0, 333]
        assert len(set(labels[indices[:30]])) == 3
        counts = np.bincount(indices, minlength=999)
        assert [set(counts[labels == c]) for c in (0, 1, 3)] == [{0, 1}, {3, 4}, {37}]
        seen += counts
    assert set(seen[labels == 0]) <= {2, 3, 4}


def test_balancing_classes_that_are_even_changes_nothing():
    balanced = Sampler(600, 1, balanced_by=np.arange(600) % 6)
    assert epoch_of(balanced, 600, 2).tolist() == shuffled(np.arange(600), 600, 1, 2).tolist()


def test_a_multi_label_sample_takes_a_share_from_each_of_its_classes():
    rows = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 0]], np.uint8)
    kinds = np.repeat(range(4), [790, 10, 10, 190])
    found = np.bincount(kinds[epoch_of(Sampler(1000, 0, balanced_by=rows[kinds]), 1000)])
    shares = np.array([790 / 800, 10 / 800 + 10 / 20, 10 / 20, 190 / 1000])
    assert np.abs(found - 1000 * shares / shares.sum()).max() < 1


def test_repeated_augmentation_is_timms_order():
    from timm.data.distributed_sampler import RepeatAugSampler

    theirs = list(RepeatAugSampler(range(100), 1, 0, False, 3, selected_round=0, selected_ratio=1))
    ours = epoch_of(Sampler(100, 0, repeats=3), 100)
    assert ours.tolist() == shuffled(np.array(theirs), 100, 0, 0).tolist()


def test_a_block_is_needed_during_one_window_and_sorted_classes_are_mixed():
    starts = np.unique(np.random.default_rng(0).integers(0, 20000, 400))
    for block_starts, size in ((None, 2048 // 64), (starts, None)):
        sampler = Sampler(20000, 0, window=2048, block_starts=block_starts)
        first, second = (epoch_of(sampler, 20000, epoch) for epoch in (0, 1))
        blocks = first // size if size else starts.searchsorted(first, "right")
        spread = [np.ptp(np.flatnonzero(blocks == block)) for block in np.unique(blocks)]
        assert max(spread) < 2048 + np.bincount(blocks).max() and np.median(spread) > 1500
        assert min(len(set(batch // 2000)) for batch in first.reshape(-1, 100)) >= 6
        assert len(set(first[:2000]) & set(second[:2000])) < 600
        assert np.mean(np.abs(np.diff(first)) == 1) < 0.01


def test_the_kernel_draws_what_numpy_draws(monkeypatch):
    def draws():
        positions = np.arange(0, 20_000, 2)
        rng = order.SampleRng(order.keys_for(positions, "sample", 3, 1))
        sizes = np.exp(9 * rng.uniform(2)).astype(np.int32)
        crops = geometry.random_crops(sizes, (0.08, 1), (3 / 4, 4 / 3), rng)
        return sizes, crops, rng.fork().uniform(3, 2), order.shuffled(positions, 2**40 + 1, 5, 7)

    found = draws()
    monkeypatch.setenv("HEADRACE_KERNEL", "off")
    for ours, expected in zip(found, draws()):
        np.testing.assert_array_equal(ours, expected)
