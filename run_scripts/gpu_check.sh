#!/usr/bin/env bash
# All that a GPU must show, with no network, ending in one table. It uses the current Python, which
# must have the packages that tests.sh installs. The time limits add up to 9.5 minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    { echo "torch finds no GPU here. Check nvidia-smi, and that torch is a CUDA build." >&2; exit 1; }
timeout 30 python setup.py --quiet build_ext --inplace
python -c 'from headrace.datasets.decode import native; print("Input path:", native.describe())'

log="$(mktemp)" table="| Check | Result |"$'\n'"|---|---|" status=0
trap 'rm -f "$log"' EXIT

# Usage: row TITLE SECONDS PATTERN COMMAND... The result is the command's lines that match PATTERN.
row() {
    timeout "$2" "${@:4}" 2>&1 | tee "$log" || { status=1; table+=$'\n'"| $1 | FAILED |"; }
    table+=$'\n'"$(grep -E "$3" "$log" | tr -d '|' | sed "s#.*#| $1 | & |#")"
}

row "CUDA and TensorRT tests" 240 ' (passed|failed)' python -m pytest -q -m cuda
row "ResNet-50" 160 '\*\*|wait' python benchmarks/training.py --device cuda --model resnet50 \
    --batch 256 --updates 40 --rounds 1 --workers "$(nproc)"
for workers in 1 2 4 8 16; do
    row "Loader" 28 '^Input' python -m headrace bench --config resnet50_gpu --data-only --workers "$workers"
done
echo "$table"
exit "$status"
