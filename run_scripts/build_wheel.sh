#!/usr/bin/env bash
# Builds a Linux wheel with the kernel and its libraries inside, for users with no compiler.
# Usage: build_wheel.sh [OUTPUT_FOLDER]. It fits this Python version, and this glibc or newer.
# Their licences must ship with it. Away from Debian, set JPEG_LICENSE to libjpeg-turbo's licence
# file, and DEFLATE_LICENSE and WEBP_LICENSE to those of libdeflate and libwebp, if they are there.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)" output="${1:-dist}" work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
licences=(/usr/share/doc/libjpeg*turbo*/copyright)

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH="$work/tools/bin:$PATH"
pip install --quiet auditwheel build patchelf
python -m build --sdist --outdir "$work" "$root" >/dev/null
tar -xzf "$work"/headrace-*.tar.gz -C "$work"
cp "${JPEG_LICENSE:-${licences[0]}}" "$(echo "$work"/headrace-*/)LICENSE.libjpeg-turbo"
for pair in "libdeflate:${DEFLATE_LICENSE:-}" "libwebp:${WEBP_LICENSE:-}"; do
    library="${pair%%:*}" stated="${pair#*:}"
    licence="${stated:-/usr/share/doc/$library-dev/copyright}"
    [ -z "$stated" ] && [ ! -f "$licence" ] || cp "$licence" "$(echo "$work"/headrace-*/)LICENSE.$library"
done
HEADRACE_REQUIRE_KERNEL=1 HEADRACE_BUNDLING=1 \
    python -m build --wheel --outdir "$work/plain" "$work"/headrace-*/ >/dev/null
auditwheel repair --wheel-dir "$output" "$work"/plain/*.whl 2>&1 | tail -n 1
