#!/bin/sh
# The GPU's tests and its benchmark, from a checkout that need not be installed.
set -eu
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}"

status=0
"${PYTHON:-python3}" -m pytest -q -m gpu tests/gpu tests/store/test_contract.py || status=$?
"${PYTHON:-python3}" -m bench.gpu "$@"
exit $status
