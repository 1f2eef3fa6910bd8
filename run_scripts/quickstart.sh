#!/usr/bin/env bash
# Sets everything up, and trains the quickstart recipe. Any flags go to `headrace train`.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
set_up
headrace train --config quickstart "$@"
