PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: install demo test test-slow test-torch lint bench

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[cpu,dev,onnx,executorch,serve,urls]'
	$(PIP) --no-deps torchrec
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true  # pip would use one core
	touch $@

demo: install
	$(BIN)/pmt demo

# The tests start hundreds of processes, each of which would compile all of pmt.
unexport PYTHONDONTWRITEBYTECODE

# Two processes share the cores, so idle threads must not spin. Ordered by their number of tests,
# the longest files would come last.
IN_TWO := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
test test-slow test-torch: export OMP_WAIT_POLICY := passive

test: install
	$(BIN)/python $(IN_TWO) -m 'not alone and not slow'

# Tests with deadlines run alone.
test-slow: install
	$(BIN)/python $(IN_TWO) -m 'slow and not alone'
	env -u OMP_WAIT_POLICY $(BIN)/python -m pytest -m alone

# The quick tests on other versions: make test-torch TORCH=2.11.0 [NUMBA=0.62.1]
TORCH ?= 2.14.1
NUMBA ?= 0.68.1
OTHER ?= $(or $(TMPDIR),/tmp)/pmt-torch-$(TORCH)
FBGEMM = 1.$(shell expr $(word 2,$(subst ., ,$(TORCH))) - 5)

# The stamp names the checkout, since the environment points to the one that installed it.
STAMP = $(OTHER)/numba-$(NUMBA)$(subst /,-,$(CURDIR))

test-torch: $(STAMP)
	$(OTHER)/bin/python $(IN_TWO) -m 'not alone and not slow'

$(STAMP): pyproject.toml
	$(PYTHON) -m venv $(OTHER)
	rm -f $(OTHER)/numba-*
	$(OTHER)/bin/pip install --quiet torch==$(TORCH) numba==$(NUMBA) 'fbgemm-gpu-cpu==$(FBGEMM).*' \
		--editable '.[dev,onnx,serve,urls]'
	$(OTHER)/bin/pip install --quiet --no-deps 'torchrec==$(FBGEMM).*'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m bench.step
