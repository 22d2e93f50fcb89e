#!/usr/bin/env bash
# Install the wheel $1 in a clean environment, and use it from Python, Cython and Numba outside the checkout.
set -euo pipefail

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
installed_python=$temporary_directory/venv/bin/python
python -m venv --without-pip "$temporary_directory/venv"
python -m pip --python "$installed_python" install --quiet --no-compile --group compiled-examples "$1"
"$installed_python" -I scripts/check_installed.py
cp -R examples/compiled "$temporary_directory"
cd "$temporary_directory/compiled"
unset PYTHONPATH
"$installed_python" cython_jackknife.py
"$installed_python" numba_bootstrap.py
