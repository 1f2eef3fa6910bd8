#!/usr/bin/env bash
# All that a GPU must show, with no network, ending in one table. The time limits add up to nine
# minutes. It uses the current Python, which needs torch, timm, pytest and hypothesis.
# Usage: gpu_check.sh [--cpu] [WHEELS]. WHEELS is a folder with Headrace's own wheel, built from
# this checkout, and any others that the machine lacks; without it, the kernel is built in place.
# --cpu rehearses each step at a small size, with no GPU.
set -uo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)" work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
export HF_HUB_OFFLINE=1

training=(--device cuda --model resnet50 --batch 256 --updates 40) workers=(1 4 16)
cifar=(--device cuda --updates 75) patience=1
if [ "${1:-}" = --cpu ]; then
    shift
    training=(--device cpu --model test_resnet --batch 4 --updates 4) workers=(1)
    cifar=(--device cpu --updates 1 --flags '--micro-batch-size 4') patience=10
elif ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch finds no GPU here. Check nvidia-smi, and that torch is a CUDA build." >&2
    exit 1
fi

if [ $# -gt 0 ]; then
    python -m pip install --quiet --no-index --no-deps --target "$work/site" "$1"/*.whl || exit
    export PYTHONPATH="$work/site${PYTHONPATH:+:$PYTHONPATH}"
else
    (cd "$root" && timeout 30 python setup.py --quiet build_ext --inplace)
    export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
fi
cd "$work"
table="| Check | Result |"$'\n'"|---|---|" status=0

# Usage: row TITLE SECONDS PATTERN COMMAND... The result is the command's lines that match PATTERN.
row() {
    timeout "$((patience * $2))" "${@:4}" 2>&1 | tee log || { status=1; table+=$'\n'"| $1 | FAILED |"; }
    table+=$'\n'"$(grep -E "$3" log | tr -d '|' | sed "s#.*#| $1 | & |#")"
}

row "Input path" 10 . python -c 'from headrace.datasets.decode import native; print(native.describe())'
mapfile -t marked < <(grep -rlF --include '*.py' mark.cuda "$root/tests") # others need more packages
row "CUDA and TensorRT tests" 230 '[0-9] (passed|failed|skipped)' python -m pytest -q -m cuda "${marked[@]}"
row "Training" 160 '\*\*|wait' python "$root/benchmarks/training.py" "${training[@]}" \
    --rounds 1 --workers "$(nproc)"
row "Record recipe" 55 '^An epoch' python "$root/benchmarks/training_step.py" cifar "${cifar[@]}" --rounds 1
for count in "${workers[@]}"; do
    row "Loader" 28 '^Input' python -m headrace bench --config resnet50_gpu --data-only --workers "$count"
done
echo "$table"
exit "$status"
