#!/usr/bin/env bash
# Horovod under mpirun, which suits conda-forge's build. MPI_FLAGS names hosts and interfaces.
# Usage: PROCESSES=8 [MPI_FLAGS='-hosts a,b'] horovod.sh --config NAME --data-path PATH --run-dir PATH
set -euo pipefail
# shellcheck disable=SC2086
exec mpirun -np "${PROCESSES:?Set PROCESSES to the number of GPUs in all}" ${MPI_FLAGS:-} \
    python -m headrace train --engine horovod --resume "$@"
