#!/usr/bin/env bash
# Builds a Linux wheel with the kernel and libjpeg-turbo inside, for users with no compiler.
# Usage: build_wheel.sh [OUTPUT_FOLDER]. It fits this Python version, and this glibc or newer.
# Away from Debian, set JPEG_LICENSE to libjpeg-turbo's licence file, which must ship with it.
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
HEADRACE_REQUIRE_KERNEL=1 HEADRACE_BUNDLING=1 \
    python -m build --wheel --outdir "$work/plain" "$work"/headrace-*/ >/dev/null
auditwheel repair --wheel-dir "$output" "$work"/plain/*.whl 2>&1 | tail -n 1
