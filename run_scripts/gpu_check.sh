#!/usr/bin/env bash
# Runs every CUDA test and the GPU throughput benchmark, with no network. It uses the current
# Python, which must have the packages that tests.sh installs. The time limits add up to 7.5 minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' ||
    { echo "torch finds no GPU here. Check nvidia-smi, and that torch is a CUDA build." >&2; exit 1; }
timeout 30 python setup.py --quiet build_ext --inplace
python -c 'from headrace.datasets import native; print("Input path:", native.describe())'
timeout 260 python -m pytest -q -m cuda
tests=$?
timeout 160 python benchmarks/training.py --device cuda --model resnet50 --batch 256 \
    --updates 40 --rounds 1 --workers "$(nproc)" && exit "$tests"
