import copy
import enum
import os

import torch

DataLoaderMode = enum.IntEnum("DataLoaderMode", "Sync Async AsyncRebatched", start=0)
SharingStrategy = enum.IntEnum(
    "SharingStrategy", "SharedMemory FileSystem Fork ForkServer", start=0
)
OutputMode = enum.IntEnum("OutputMode", "Final EveryN All Sum Default", start=0)
ReductionType = enum.IntEnum("ReductionType", "Sum Mean NoReduction", start=0)
ConnectionType = enum.IntEnum("ConnectionType", "Always OnDemand Never", start=0)

SESSION_OPTIONS = {
    "accumulateOuterFragmentSettings.schedule": int,
    "autoRecomputation": int,
    "cachePath": str,
    "convolutionOptions": dict,
    "disableGradAccumulationTensorStreams": bool,
    "disableOptimizerStateTensorStreams": bool,
    "enableEngineCaching": bool,
    "enableFloatingPointChecks": bool,
    "enableStableNorm": bool,
    "enableStochasticRounding": bool,
    "engineOptions": dict,
    "explicitRecomputation": bool,
    "groupNormStridedChannelGrouping": bool,
    "partialsTypeMatMuls": str,
    "replicatedCollectivesSettings.mergeAllReduceCollectives": bool,
    "replicatedCollectivesSettings.prepareScheduleForMergingCollectives": bool,
    "scheduleNonWeightUpdateGradientConsumersEarly": bool,
}


class _Values:
    """Setters chain, keep each value's type, and fail once the options are in use."""

    _frozen = False

    def __init__(self, **defaults):
        vars(self).update(defaults)

    def _set(self, **values):
        if self._frozen:
            raise AttributeError("Can't modify frozen Options")
        for name, value in values.items():
            expected = type(vars(self).get(name, value))
            assert isinstance(value, expected), f"Unexpected type {type(value)} for option {name}"
        vars(self).update(values)
        return self

    def _freeze(self, frozen=True):
        self._frozen = frozen
        for part in vars(self).values():
            if isinstance(part, _Values):
                part._freeze(frozen)


class _Session(_Values):
    def set(self, key, value):
        return self._set(options={**self.options, key: value})


class _Precision(_Values):
    def enableFloatingPointExceptions(self, enabled):
        self._session.set("enableFloatingPointChecks", enabled)
        return self

    def enableStochasticRounding(self, enabled):
        self._session.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype):
        if dtype not in (torch.float16, torch.float32):
            raise ValueError("The partials' type is torch.float or torch.half")
        name = "half" if dtype == torch.float16 else "float"
        self._session.set("partialsTypeMatMuls", name)
        self._session.set("convolutionOptions", {"partialsType": name})
        return self


class _Training(_Values):
    def gradientAccumulation(self, gradient_accumulation):
        return self._set(gradient_accumulation=gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type):
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError("The reduction is ReductionType.Mean or ReductionType.Sum")
        return self._set(accumulation_and_replication_reduction_type=reduction_type)


class _Distributed(_Values):
    def configureProcessId(self, process_id, num_processes):
        return self._set(processId=process_id, numProcesses=num_processes)

    def disable(self):
        return self.configureProcessId(0, 1)


class TensorLocationSettings(_Values):
    def useOnChipStorage(self, use=True):
        assert isinstance(use, bool)
        return self._set(onChip=int(use))

    def useReplicatedTensorSharding(self, use=True):
        assert isinstance(use, bool)
        return self._set(_sharded=int(use))

    def toDict(self):
        names = {"onChip": "onChip", "_sharded": "useReplicatedTensorSharding"}
        return {names[key]: value for key, value in vars(self).items()}


class _TensorLocations(_Values):
    def setOptimizerLocation(self, location):
        assert isinstance(location, TensorLocationSettings)
        return self._set(location_optimizer=location.toDict())


class Options(_Values):
    joins_instances = False
    """Only PopDist's options exchange gradients between processes."""

    def __init__(self):
        session = _Session(options={})
        super().__init__(
            _Popart=session,
            Precision=_Precision(_session=session),
            Training=_Training(
                gradient_accumulation=1,
                accumulation_and_replication_reduction_type=ReductionType.Mean,
            ),
            Distributed=_Distributed(
                processId=int(os.environ.get("OMPI_COMM_WORLD_RANK", "0")),
                numProcesses=int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")),
            ),
            TensorLocations=_TensorLocations(),
            auto_round_num_ipus=False,
            broadcast_buffers=True,
            connection_type=int(ConnectionType.Always),
            device_iterations=1,
            input_group_size=1,
            output_mode=int(OutputMode.Default),
            replication_factor=1,
        )

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._set(auto_round_num_ipus=auto_round_num_ipus)

    def broadcastBuffers(self, broadcast_buffers=True):
        return self._set(broadcast_buffers=broadcast_buffers)

    def deviceIterations(self, device_iterations):
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor):
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode, output_return_period=None):
        assert isinstance(output_mode, OutputMode)
        return self._set(output_mode=int(output_mode))

    def randomSeed(self, random_seed):
        assert isinstance(random_seed, int)
        torch.manual_seed(random_seed)
        return self._set(random_seed=random_seed)

    def setAvailableMemoryProportion(self, available_memory_proportion):
        assert all(key.startswith("IPU") for key in available_memory_proportion)
        shares = {int(key[3:]): share for key, share in available_memory_proportion.items()}
        return self._set(available_memory_proportion=shares)

    def enableExecutableCaching(self, path):
        self._Popart.set("cachePath", path).set("enableEngineCaching", True)
        return self

    def enableStableNorm(self, enabled):
        self._Popart.set("enableStableNorm", enabled)
        return self

    def useOfflineIpuTarget(self, ipu_version=2):
        return self._set(connection_type=int(ConnectionType.Never), ipu_version=ipu_version)

    def clone(self):
        options = copy.deepcopy(self)
        options._freeze(False)
        return options
