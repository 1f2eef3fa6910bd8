"""The stand-in is only evidence if it objects where PopTorch does."""

import pytest
import torch
from ipu_for_tests import standin  # noqa: F401
from torch import nn
from torch.utils.data import TensorDataset


@pytest.fixture
def wrapped(poptorch):
    """A weight whose gradient is 1, so that each update shows the rate in force."""

    class Sum(nn.Linear):
        def forward(self, x):
            return poptorch.identity_loss(super().forward(x), "mean")

    model = Sum(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0)
    options = poptorch.Options().replicationFactor(2)
    return poptorch.trainingModel(model, options, optimizer)


def test_options_freeze_and_clones_do_not(poptorch, wrapped):
    with pytest.raises(AttributeError, match="frozen"):
        wrapped.options.Precision.enableStochasticRounding(True)
    assert wrapped.options.clone().deviceIterations(2).device_iterations == 2
    with pytest.raises(ValueError):
        poptorch.Options().Precision.setPartialsType(torch.bfloat16)


def test_batches_divide_and_keep_their_shape(poptorch, wrapped):
    with pytest.raises(AssertionError, match="batch dimension"):
        wrapped(torch.ones(3, 1))
    wrapped(torch.ones(4, 1))
    with pytest.raises(poptorch.Error, match="mismatch"):
        wrapped(torch.ones(2, 1))


def test_a_rate_must_be_sent_and_attaching_restores_the_old_one(poptorch, wrapped):
    ones, optimizer = torch.ones(2, 1), wrapped.optimizer
    wrapped.compile(ones)
    optimizer.param_groups[0]["lr"] = 10.0
    wrapped(ones)
    wrapped.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        wrapped.detachFromDevice()
    wrapped.setOptimizer(optimizer)
    wrapped(ones)
    wrapped.copyWeightsToHost()
    assert wrapped.model.weight.item() == -2


def test_omitted_arguments_are_constant_and_torchs_state_is_refused(poptorch, wrapped):
    wrapped.compile(torch.ones(2, 1))
    with pytest.raises(RuntimeError, match="Only IPU optimizer states"):
        wrapped.optimizer.load_state_dict({"state": {}, "param_groups": []})
    wrapped.optimizer.loss_scaling = 2.0
    with pytest.raises(poptorch.Error, match="constant"):
        wrapped.setOptimizer(wrapped.optimizer)


def test_two_programs_cannot_hold_the_same_ipus(poptorch, wrapped, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "2")
    wrapped.compile(torch.ones(2, 1))
    with pytest.raises(poptorch.Error, match="acquire"):
        poptorch.inferenceModel(nn.ReLU())(torch.ones(1))


def test_asynchronous_batches_are_overwritten(poptorch):
    dataset, mode = TensorDataset(torch.arange(4)), poptorch.DataLoaderMode.Async
    kept = list(poptorch.DataLoader(poptorch.Options(), dataset, 2, mode=mode))
    assert [batch.tolist() for (batch,) in kept] == [[2, 3], [2, 3]]


def test_without_a_batch_size_one_sample_is_repeated_and_two_are_fatal(poptorch):
    batches = [(torch.arange(3),), (torch.tensor([7]),), (torch.arange(2),)]
    arguments = {"batch_size": None, "drop_last": False, "mode": poptorch.DataLoaderMode.Async}
    loader = iter(poptorch.DataLoader(poptorch.Options(), batches, **arguments))
    assert [next(loader)[0].tolist() for _ in range(2)] == [[0, 1, 2], [7, 7, 7]]
    with pytest.raises(AssertionError, match="data fetcher"):
        next(loader)
    arguments.update(mode=poptorch.DataLoaderMode.AsyncRebatched, rebatched_worker_size=1)
    with pytest.raises(TypeError):
        poptorch.DataLoader(poptorch.Options(), batches, **arguments)
