"""Learning rates, loss scales and mixing."""

import numpy as np
import pytest
import torch

import headrace
from headrace.config.phases import phases_of
from headrace.objectives.mixing import Mixing
from headrace.train.schedule import schedules_of


def rates(**settings):
    config = headrace.load_config(lr=2, epochs=6, micro_batch_size=1, **settings)
    (schedule,) = schedules_of(phases_of(config), 10)
    return [schedule.learning_rate(step) for step in range(schedule.steps)]


def torch_rates(make, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], 2)
    schedule, found = make(optimizer), []
    for _ in range(count):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return np.array(found)


def test_schedules_equal_torchs():
    kinds = torch.optim.lr_scheduler
    cosine = torch_rates(lambda o: kinds.CosineAnnealingLR(o, 60), 60)
    assert rates() == pytest.approx(cosine)
    assert rates(lr_scheduler_freq=2) == pytest.approx(cosine[::5].repeat(5))
    ramp = torch_rates(lambda o: kinds.LinearLR(o, 1 / 20, total_iters=19), 60)
    assert rates(warmup_epochs=2) == pytest.approx(cosine * ramp / 2)
    after = [*ramp[:20], *torch_rates(lambda o: kinds.CosineAnnealingLR(o, 25), 25)]
    assert rates(warmup_steps=20, training_steps=45, decay_after_warmup=True) == pytest.approx(
        after
    )
    falling = torch_rates(lambda o: kinds.LinearLR(o, 1, 0, total_iters=60), 60)
    assert rates(lr_schedule="linear") == pytest.approx(falling)
    steps = torch_rates(lambda o: kinds.MultiStepLR(o, [20, 50], 0.1), 60)
    assert rates(lr_schedule="step", lr_epoch_decay=[2, 5], lr_decay=0.1) == pytest.approx(steps)
    decays = torch_rates(lambda o: kinds.StepLR(o, 25, 0.97), 60)
    assert rates(lr_schedule="exponential", lr_decay=0.97, lr_scheduler_freq=0.4) == pytest.approx(
        decays
    )


def test_resnet50_fast_holds_half_its_size_then_grows_and_ends_at_the_whole():
    (schedule,) = schedules_of(phases_of(headrace.load_config("resnet50_fast")), 1_281_167)
    sides = [schedule.image_size(epoch, 8)[0] for epoch in range(36)]
    published = np.interp((np.arange(36) + 0.5) / 36, [0.4, 0.8], [88, 176])
    assert np.abs(sides - published).max() <= 4 and (sides[0], sides[-1]) == (88, 176)


def test_the_loss_scale_doubles_in_even_stages():
    config = headrace.load_config(
        epochs=3, micro_batch_size=1, loss_scaling=128, initial_loss_scaling=32
    )
    assert [schedules_of(phases_of(config), 2)[0].loss_scale(s) for s in range(6)] == [
        32,
        32,
        64,
        64,
        128,
        128,
    ]


@pytest.mark.parametrize("mixing", [Mixing(0.4), Mixing(0, (0.2, 0.8)), Mixing(0.4, (0.2, 0.8))])
def test_mixed_targets_are_each_images_share_of_the_pixels(mixing):
    targets = torch.eye(5)
    images = targets[:, :, None, None].expand(5, 5, 12, 12)
    for key in range(20):
        mixed, shares = mixing.apply(images, targets, mixing.sample(0, key, 5, images))
        torch.testing.assert_close(shares, mixed.mean((2, 3)))
        torch.testing.assert_close(shares.sum(1), torch.ones(5))
        assert key or shares.diagonal().max() < 1


def test_mixing_draws_from_the_stated_distributions():
    from scipy import stats

    drawn = torch.cat(
        [
            Mixing(0.5, (0.65, 0.9), 0.35).sample(0, key, 1, torch.empty(1000, 1000))
            for key in range(1500)
        ]
    )
    assert stats.kstest(drawn[:, 0], stats.beta(0.5, 0.5).cdf).pvalue > 0.001
    kept = 1 - (drawn[:, 3] - drawn[:, 1]) * (drawn[:, 4] - drawn[:, 2]) / 1e6
    assert (kept == 1).float().mean() == pytest.approx(0.35, abs=0.04)
    assert stats.kstest(kept[kept < 1], stats.uniform(0.65, 0.25).cdf).pvalue > 0.001
