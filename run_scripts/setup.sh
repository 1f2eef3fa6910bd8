# Sourced by the other scripts. `set_up EXTRAS` installs this checkout into .venv and activates it.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# Installs whichever of these Debian packages are missing, if this is root. Otherwise names them.
system_packages() {
    command -v dpkg-query >/dev/null || return 0
    local package missing=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if [ "$(id -u)" -eq 0 ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}" >/dev/null
    else
        echo "If something below fails, run: sudo apt-get install ${missing[*]}" >&2
    fi
}

set_up() {
    local extras="${1:+[$1]}" state
    [ -x "$ROOT/.venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$ROOT/.venv"
    source "$ROOT/.venv/bin/activate"
    # Install again only when the kernel or the dependencies have changed.
    state="$extras $(cat "$ROOT"/setup.* "$ROOT"/headrace/datasets/decode/kernel/* | cksum)"
    if ! grep -qsxF "$state" "$ROOT/.venv/installed" ||
        ! compgen -G "$ROOT/headrace/datasets/decode/_kernel.*.so" >/dev/null; then
        echo "Installing Headrace into $ROOT/.venv. The first time, torch takes some minutes." >&2
        pip install --quiet --editable "$ROOT$extras"
        echo "$state" >"$ROOT/.venv/installed"
    fi
}
