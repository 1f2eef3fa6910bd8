#!/usr/bin/env bash
# Train on an IPU-POD64. Arguments go to `headrace train`, for instance --data-path /data/imagenet.
# For another recipe, set CONFIG, and REPLICAS, IPUS_PER_REPLICA and INSTANCES to suit it.
# Every host needs this folder, the environment and the dataset at the same paths.
set -euo pipefail

: "${HOSTS:?set it to the hosts of the POD, with commas between them and this one first}"
: "${VIPU_SERVER:?set it to the host of the V-IPU server}"
: "${PARTITION:?set it to a partition of 64 IPUs, from vipu list partitions}"

# The first saves IPU memory. The second lets the IPUs wait for a host that is writing a checkpoint.
engine_options='{"opt.enableMultiAccessCopies": "false", "target.hostSyncTimeout": 900}'
export POPLAR_ENGINE_OPTIONS="${POPLAR_ENGINE_OPTIONS:-$engine_options}"
# Without Horovod, the instances meet here.
export MASTER_ADDR="${MASTER_ADDR:-${HOSTS%%,*}}"

forwarded=""
for name in PATH LD_LIBRARY_PATH PYTHONPATH CPATH OPAL_PREFIX POPLAR_ENGINE_OPTIONS MASTER_ADDR; do
    forwarded+="${!name:+ -x $name}"
done

# A program depends on the number of instances, so even --compile-only goes through poprun.
offline=""
[[ " $* " != *" --compile"[-_]"only "* ]] || offline=1

exec poprun \
    ${offline:+--offline-mode=1} \
    --num-instances="${INSTANCES:-16}" \
    --num-replicas="${REPLICAS:-64}" \
    --ipus-per-replica="${IPUS_PER_REPLICA:-1}" \
    --host="$HOSTS" \
    --vipu-server-host="$VIPU_SERVER" \
    --vipu-partition="$PARTITION" \
    ${INTERFACE:+--mpi-global-args="--mca btl_tcp_if_include $INTERFACE"} \
    --mpi-local-args="${forwarded# }" \
    python3 -m headrace train --config "${CONFIG:-resnet50_pod64}" --device ipu \
    --model-cache-path runs/executables "$@"
