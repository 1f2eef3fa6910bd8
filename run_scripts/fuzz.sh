#!/usr/bin/env bash
# Fuzzes the kernel under AddressSanitizer and UBSan, and then the Python parsers, each for SECONDS.
# Usage, in the environment that tests.sh makes: fuzz.sh [SECONDS [SEED]]. Needs clang's libFuzzer.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds="${1:-300}" seed="${2:-1}" kernel=headrace/datasets/decode/kernel work=build/fuzz
python tests/fuzz_parsers.py --image-corpus "$work/corpus"
clang -g -O1 -ffp-contract=off -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    -I"$kernel" tests/native/fuzz_kernel.c $(grep -LF '"module.h"' "$kernel"/*.c) \
    -DHAVE_LIBDEFLATE -DHAVE_LIBWEBP -ljpeg -ldeflate -lwebp -lm -o "$work/kernel"
"$work/kernel" "$work/corpus" -seed="$seed" -max_total_time="$seconds" -timeout=20 \
    -artifact_prefix="$work/" 2>"$work/log" || { tail -n 60 "$work/log"; exit 1; }
echo "Kernel: $(tail -n 1 "$work/log"), no faults."
python tests/fuzz_parsers.py "$seconds" "$seed"
