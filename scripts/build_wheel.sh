#!/usr/bin/env bash
# Build the sdist, build the wheel from it, audit the wheel, and check it outside the checkout.
set -euo pipefail

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
rm -rf dist
python -m build --outdir dist
if [[ $OSTYPE == linux* ]]; then
    # Without a patcher, this fails if the wheel needs any library to be vendored.
    mv dist/*.whl "$temporary_directory"
    auditwheel repair --patcher none --wheel-dir dist "$temporary_directory"/*.whl
fi
if [[ ${FASTREG_ABI3-} == 1 ]]; then
    abi3audit --strict --summary dist/*.whl
fi

scripts/check_wheel.sh dist/*.whl
ls dist
