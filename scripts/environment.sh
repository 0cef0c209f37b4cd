# shellcheck shell=bash
# Sourced by `demo` and `test`: makes .venv, and installs the system packages that are missing.
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
venv=$root/.venv
export ORT_DISABLE_TELEMETRY=1 # tests load ONNX Runtime themselves

apt_install() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
    echo "error: $* must be installed, which needs apt-get as root or with sudo. Install it, and run this again." >&2
    exit 1
  fi
  echo "Installing $* with apt-get." >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# prepare EXTRA
prepare() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "error: jetfleet needs Python 3.10 or later as python3. On a Jetson, use systemd/install." >&2
    exit 1
  fi
  PATH=$PATH:/usr/sbin command -v mosquitto >/dev/null || apt_install mosquitto
  if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv --clear "$venv"
  fi
  if ! cmp -s "$root/pyproject.toml" "$venv/installed-$1"; then
    echo "Installing jetfleet and its $1 extra into $venv." >&2
    "$venv/bin/python" -m pip install -q --editable "${root}[$1]"
    cp "$root/pyproject.toml" "$venv/installed-$1"
  fi
}
