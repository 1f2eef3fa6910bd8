#!/usr/bin/env bash
# Sets everything up, and runs the tests. Any flags go to pytest: `-m slow` runs the long ones.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
system_packages gcc libjpeg-dev libdeflate-dev libwebp-dev libjpeg-turbo-progs
HEADRACE_REQUIRE_KERNEL=1 set_up test,all
cd "$ROOT"
OMP_NUM_THREADS=1 python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
