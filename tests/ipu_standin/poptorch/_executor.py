"""A compiled model. The device has weights and optimizer settings of its own, so that whatever
the host forgets to send or to fetch stays stale."""

import contextlib
import copy
from pathlib import Path

import torch

from . import _machine, _ops
from ._machine import Error
from ._options import SESSION_OPTIONS, ConnectionType, Options, OutputMode, ReductionType

compiled = []
"""Every executor that has been compiled, for tests to look at."""


class _Buffer(torch.Tensor):
    """PopTorch gives a training model's buffers a class of its own, which spreads to copies."""


def trainingModel(model, options=None, optimizer=None):
    if getattr(model, "wrapped_for_training", False):
        raise RuntimeError("Model has already been wrapped in 'poptorch.trainingModel'.")
    return PoplarExecutor(model, options or Options(), optimizer)


def inferenceModel(model, options=None):
    if options and options.Training.gradient_accumulation != 1:
        raise Error("gradientAccumulation must be 1 for an inferenceModel")
    return PoplarExecutor(model, options or Options(), None)


def _tensors(model):
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        options._freeze()
        self.model, self.options, self.optimizer = model, options, optimizer
        self.calls = self.attachments = 0
        self._device_model = copy.deepcopy(model)  # train() or eval() comes before wrapping
        self._forms = self._random = None
        self._weights_moved = self._state_moved = False
        self._session = options._Popart.options
        if optimizer:
            names = {id(parameter): name for name, parameter in model.named_parameters()}
            self._groups = [[names[id(p)] for p in g["params"]] for g in optimizer.param_groups]
            self._sent = self._settings()
            optimizer.read_device = self._read_state
            model.__class__ = type("Poptorch", (type(model),), {"wrapped_for_training": True})
            for buffer in model.buffers():
                buffer.__class__ = _Buffer

    def isCompiled(self):
        return self._forms is not None

    def isAttachedToDevice(self):
        return self in _machine.attached

    def compile(self, *args):
        options, accumulation = self.options, self.options.Training.gradient_accumulation
        for name, value in self._session.items():
            if not isinstance(value, SESSION_OPTIONS.get(name, ())):
                raise Error(f"Unknown {type(value).__name__} option {name}")
        count = options.device_iterations * options.replication_factor * accumulation
        assert all(len(arg) % count == 0 for arg in args), "Invalid batch dimension"
        before = {name: buffer.clone() for name, buffer in self._device_model.named_buffers()}
        with torch.random.fork_rng(devices=[]):
            _, self.trace = self._pass([arg[: len(arg) // count] for arg in args], 1.0)
        self._device_model.zero_grad()
        after = dict(self._device_model.named_buffers())
        changed = not all(torch.equal(after[name], before[name]) for name in before)
        if changed and options.replication_factor > 1 and options.broadcast_buffers:
            raise Error("PopTorch does not support broadcasting buffers")

        ipus = [ipu for _, ipu in self.trace.stages]
        if ipus != list(range(1, len(ipus) + 1)):
            raise Error(f"The stages run on IPUs {ipus}, which is not in order")
        stages = len(ipus) + 1
        depth, least = (
            (accumulation, 2 * stages - 1)
            if self.optimizer
            else (options.device_iterations, stages)
        )
        if depth < least:
            raise Error(f"A pipeline of {stages} stages needs a depth of {least}, not {depth}")
        needed = stages * options.replication_factor
        self._ipus = 1 << (needed - 1).bit_length()
        if self._ipus != needed and not options.auto_round_num_ipus:
            raise Error("PopTorch must reserve a power of 2 IPUs")

        if "cachePath" in self._session:
            Path(self._session["cachePath"]).mkdir(parents=True, exist_ok=True)
            Path(self._session["cachePath"], f"{len(compiled)}.popef").touch()
        self._forms = [(arg.shape, arg.dtype) for arg in args]
        self._compiled_settings = self.optimizer and self._sent
        compiled.append(self)
        if options.connection_type != ConnectionType.Never:
            self.attachToDevice()

    def attachToDevice(self):
        self._require_compiled()
        assert self.options.connection_type != ConnectionType.Never, "the device is offline"
        if self.isAttachedToDevice():
            raise Error("Device is already attached")
        _machine.attach(self, self._ipus)
        self.attachments += 1
        self.copyWeightsToDevice()
        if self.optimizer:
            weights, optimizer = _tensors(self._device_model), self.optimizer
            self._state = {
                f"{moment}___{name}": optimizer.fresh(moment, weights[name], group)
                for names, group in zip(self._groups, optimizer.param_groups)
                for name in names
                for moment in optimizer.moments
            }
            self._send_settings()
            optimizer.must_be_written = optimizer.saved["ipu_state"] is not None
            self._state_moved = not optimizer.must_be_written
            self._write_state()

    def detachFromDevice(self):
        self._require_attached("detach")
        self._fetch_all()
        del _machine.attached[self]

    def destroy(self):
        if self.isCompiled():
            self._fetch_all()
            _machine.attached.pop(self, None)
            self._forms = None
            if self.optimizer:
                self.model.__class__ = type(self.model).__bases__[0]

    def copyWeightsToHost(self):
        self._require_attached("weights to host")
        self._copy(self._device_model, self.model)

    def copyWeightsToDevice(self):
        self._require_attached("weights to device")
        self._copy(self.model, self._device_model)

    def load_state_dict(self, state_dict, strict=True):
        self.model.load_state_dict(state_dict, strict)
        if self.isAttachedToDevice():
            self.copyWeightsToDevice()

    def setOptimizer(self, optimizer):
        assert optimizer is self.optimizer, "another optimizer would lose the state"
        settings = self._settings()
        changed, self._sent = settings != self._sent, settings
        if self.isAttachedToDevice():
            if changed:
                self._send_settings()
            self._write_state()

    def _set_random_state(self, state):
        self._require_compiled()
        assert 0 <= state[0] < 2**64
        self._random = torch.Generator().manual_seed(state[0]).get_state()

    rng_state = property(fset=_set_random_state)

    def __call__(self, *args):
        options = self.options
        assert options.connection_type != ConnectionType.Never, "the device is offline"
        if not self.isCompiled():
            self.compile(*args)
        if not self.isAttachedToDevice():
            self.attachToDevice()
        if [(arg.shape, arg.dtype) for arg in args] != self._forms:
            raise Error(f"Shape or type mismatch: compiled for {self._forms}")
        assert all(arg.is_contiguous() for arg in args), "PopTorch would copy this input"
        _machine.meet(options, "run")
        self.calls += 1
        each = options.replication_factor * options.Training.gradient_accumulation
        batches = list(zip(*(arg.chunk(options.device_iterations * each) for arg in args)))
        with torch.random.fork_rng(devices=[]):
            if self._random is not None:
                torch.set_rng_state(self._random)
            outputs = [
                output
                for first in range(0, len(batches), each)
                for output in self._iterate(batches[first : first + each])
            ]
            self._random = torch.get_rng_state()
        usual = OutputMode.Final if self.optimizer else OutputMode.All
        mode = usual if options.output_mode == OutputMode.Default else options.output_mode
        if mode == OutputMode.Sum:
            outputs = [
                sum(outputs[r :: options.replication_factor])
                for r in range(options.replication_factor)
            ]
        return torch.cat(
            outputs if mode == OutputMode.All else outputs[-options.replication_factor :]
        )

    def _iterate(self, batches):
        if not self.optimizer:
            return [self._pass(batch, None)[0] for batch in batches]
        self._write_state()
        scale, outputs, buffers = (
            self._active["loss_scaling"],
            [],
            list(self._device_model.buffers()),
        )
        weights = dict(self._device_model.named_parameters())
        sums = {name: torch.zeros(weights[name].shape) for names in self._groups for name in names}
        for index, batch in enumerate(batches):
            before = [buffer.clone() for buffer in buffers]
            outputs.append(self._pass(batch, scale)[0])
            for name, total in sums.items():
                total += 0 if weights[name].grad is None else weights[name].grad
            self._device_model.zero_grad()
            if index % self.options.replication_factor:  # the host sees only replica 0's buffers
                for buffer, value in zip(buffers, before):
                    buffer.copy_(value)
        shares = _machine.meet(self.options, "gradients", sums)
        reduction = self.options.Training.accumulation_and_replication_reduction_type
        divisor = scale * (len(batches) * len(shares) if reduction == ReductionType.Mean else 1)
        for index, (names, group) in enumerate(zip(self._groups, self.optimizer.param_groups)):
            group = {key: self._active.get(f"{index}.{key}", group[key]) for key in group}
            for name in names:
                weight, gradient = weights[name].data, sum(s[name] for s in shares) / divisor
                state = [self._state[f"{moment}___{name}"] for moment in self.optimizer.moments]
                change = self.optimizer.direction(weight.float(), gradient, group, *state)
                weight.copy_(weight.float() - group["lr"] * change)
        self._weights_moved = self._state_moved = True
        return outputs

    def _pass(self, inputs, scale):
        trace = _ops.traces[-1] = _ops.Trace()
        strided = self._session.get("groupNormStridedChannelGrouping", False)
        values = [*inputs, *self._device_model.buffers(), *self._device_model.parameters()]
        has_halves = any(value.dtype == torch.float16 for value in values)
        with _ops.Halves() if has_halves else contextlib.nullcontext():
            with torch.set_grad_enabled(bool(self.optimizer)), _ops.Semantics(strided):
                output = self._device_model(*inputs)
            if self.optimizer:
                if len(trace.losses) != 1:
                    raise Error("Couldn't find exactly one loss in the graph")
                (trace.losses.pop().sum() * scale).backward()
        narrow = {torch.int64: torch.int32, torch.float64: torch.float32}
        return torch.atleast_1d(output.detach()).to(narrow.get(output.dtype, output.dtype)), trace

    def _settings(self):
        settings = {
            f"{index}.{key}": value
            for index, group in enumerate(self.optimizer.param_groups)
            for key, value in group.items()
            if key in self.optimizer.defaults and key != "betas"
        }
        return {**settings, "loss_scaling": self.optimizer.loss_scaling}

    def _send_settings(self):
        for key, value in self._sent.items():
            constant = key.rpartition(".")[2] not in self.optimizer.variable
            if constant and value != self._compiled_settings[key]:
                raise Error(f"{key} was compiled as a constant")
        self._active = dict(self._sent)

    def _write_state(self):
        """The saved half named ipu_param replaces the rate and scale that were last sent."""
        saved = self.optimizer.saved
        if self.optimizer.must_be_written:
            _machine.meet(self.options, "state to device")
            for name in set(self._state) & set(saved["ipu_state"]):
                self._state[name].copy_(saved["ipu_state"][name])
            self._active.update({name: value.item() for name, value in saved["ipu_param"].items()})
            self.optimizer.must_be_written = self._state_moved = False

    def _read_state(self):
        if self._state_moved and not self.optimizer.must_be_written:
            self._require_attached("state to host")
            hidden = self._session.get("disableOptimizerStateTensorStreams")
            self.optimizer.saved = {
                "ipu_state": {} if hidden else copy.deepcopy(self._state),
                "ipu_param": {k: torch.tensor(float(v)).double() for k, v in self._active.items()},
            }
            self._state_moved = False

    def _fetch_all(self):
        if self._weights_moved:
            self.copyWeightsToHost()
        if self.optimizer:
            self._read_state()

    def _copy(self, source, target):
        for old, new in zip(_tensors(target).values(), _tensors(source).values()):
            old.data.copy_(new.data)
        self._weights_moved = False

    def _require_compiled(self):
        if not self.isCompiled():
            raise Error("Model has not been compiled or has been destroyed.")

    def _require_attached(self, program):
        self._require_compiled()
        if not self.isAttachedToDevice():
            raise Error("Device is not attached")
        _machine.meet(self.options, program)
