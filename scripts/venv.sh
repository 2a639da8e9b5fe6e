# shellcheck shell=bash
# Sourced by the other scripts. `ensure_venv EXTRAS` makes .venv and keeps it up to date.
# TUNE_VENV names another environment, which is used as it is.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
venv=${TUNE_VENV:-$root/.venv}
constraints=$root/constraints.txt

# From here on, the oldest version of each dependency. That torch is a CUDA build.
use_oldest_versions() {
  venv=$root/.venv-oldest
  constraints=$root/constraints-oldest.txt
}

venv_stamp() {
  echo "$root"
  cat "$root/pyproject.toml" "$constraints"
}

find_python() {
  local python
  for python in python3 python3.13 python3.12 python3.11; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "tune needs Python 3.11 or later, as python3 on the PATH." >&2
  return 2
}

# An install of "train,dev" also serves "train".
is_installed() {
  local stamp
  for stamp in "$venv/.installed-$1"*; do
    venv_stamp | cmp -s - "$stamp" && return
  done
}

ensure_venv() {
  local python
  if [[ $venv == "${TUNE_VENV:-}" ]] || is_installed "$1"; then
    return
  fi
  echo "Installing into $venv. This takes a few minutes, once." >&2
  if [[ ! -x $venv/bin/pip ]]; then
    python=$(find_python)
    "$python" -m venv "$venv" >&2
  fi
  "$venv/bin/python" -P -m pip install --quiet \
    --constraint "$constraints" --editable "${root}[$1]" >&2
  venv_stamp >"$venv/.installed-$1"
}
