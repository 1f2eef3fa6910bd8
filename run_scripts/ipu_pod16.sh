#!/usr/bin/env bash
# Train on an IPU-POD16. Arguments go to `headrace train`, for instance --data-path /data/imagenet.
# For another recipe, set CONFIG, and REPLICAS, IPUS_PER_REPLICA and INSTANCES to suit it.
set -euo pipefail

# This saves IPU memory, which the published batch sizes count on.
engine_options='{"opt.enableMultiAccessCopies": "false"}'
export POPLAR_ENGINE_OPTIONS="${POPLAR_ENGINE_OPTIONS:-$engine_options}"

# A program depends on the number of instances, so even --compile-only goes through poprun.
offline=""
[[ " $* " != *" --compile"[-_]"only "* ]] || offline=1

exec poprun \
    ${offline:+--offline-mode=1} \
    --num-instances="${INSTANCES:-8}" \
    --num-replicas="${REPLICAS:-16}" \
    --ipus-per-replica="${IPUS_PER_REPLICA:-1}" \
    python3 -m headrace train --config "${CONFIG:-resnet50_pod16}" --device ipu \
    --model-cache-path runs/executables "$@"
