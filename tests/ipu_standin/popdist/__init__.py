"""A stand-in for PopDist, which reads what the stand-in poprun has set."""

import os

initialised = False


def isPopdistEnvSet():
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def init():
    global initialised
    initialised = True


def _number(*names):
    assert initialised, "popdist.init() comes first"
    return int(next(os.environ[name] for name in names if name in os.environ))


def getInstanceIndex():
    return _number("OMPI_COMM_WORLD_RANK", "PMI_RANK")


def getNumInstances():
    return _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def getNumTotalReplicas():
    return _number("POPDIST_NUM_TOTAL_REPLICAS")


def getNumLocalReplicas():
    return getNumTotalReplicas() // getNumInstances()


def getNumIpusPerReplica():
    return _number("POPDIST_NUM_IPUS_PER_REPLICA")
