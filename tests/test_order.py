import collections

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from headrace.datasets.order import BatchSampler, SampleRng, keys_for, shuffled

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
