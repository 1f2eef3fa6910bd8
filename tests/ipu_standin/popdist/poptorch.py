import poptorch
from poptorch._options import _Distributed

import popdist


def _refused(name):
    def refuse(self, *arguments):
        raise RuntimeError(f"Cannot call `{name}` with popdist.poptorch.Options")

    return refuse


class _Fixed(_Distributed):
    configureProcessId = _refused("Distributed.configureProcessId")
    disable = _refused("Distributed.disable")


class Options(poptorch.Options):
    joins_instances = True
    replicationFactor = _refused("replicationFactor")
    useIpuId = _refused("useIpuId")

    def __init__(self, ipus_per_replica=1):
        super().__init__()
        assert ipus_per_replica == popdist.getNumIpusPerReplica(), "poprun was told otherwise"
        self.replication_factor = popdist.getNumLocalReplicas()
        self.Distributed = _Fixed(
            processId=popdist.getInstanceIndex(), numProcesses=popdist.getNumInstances()
        )
