#!/usr/bin/env bash
# One process per GPU of this machine. Launch it again to carry on.
# Usage: [PROCESSES=N] multi_gpu.sh --config resnet50_gpu --data-path PATH --run-dir PATH
set -euo pipefail
exec torchrun --standalone --nproc-per-node "${PROCESSES:-gpu}" --max-restarts 3 \
    -m headrace train --resume "$@"
