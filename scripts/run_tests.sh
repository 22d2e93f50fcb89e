#!/usr/bin/env bash
# Run a command in a temporary copy of the tests, where the checkout's fastreg cannot be imported by accident.
set -euo pipefail

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cp -R benchmarks docs examples tests README.md pyproject.toml "$temporary_directory"
cd "$temporary_directory"
"$@"
