#!/usr/bin/env bash
# Run this on each machine, with a --run-dir on storage that they share.
# Usage: NODES=2 HEAD=first-host[:port] multi_node.sh --config NAME --data-path PATH --run-dir PATH
set -euo pipefail
exec torchrun --nnodes "${NODES:?Set NODES to the number of machines}" \
    --rdzv-backend c10d --rdzv-endpoint "${HEAD:?Set HEAD to the first machine}" \
    --nproc-per-node "${PROCESSES:-gpu}" --max-restarts 3 -m headrace train --resume "$@"
