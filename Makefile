# Each target does its own set-up in a virtual environment. docs/platforms.md describes the checks.

PYTHON ?= python3
VENV ?= .venv
# Passed on to pytest, or to the benchmarks: make test ARGS="-k rolling"
ARGS ?=

BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet
RUN := PYTHONPATH="$(CURDIR)" $(BIN)/python

.PHONY: demo test bench lint build wheel wheel-abi3 check-install clean

demo: build $(VENV)/has-demo
	$(RUN) examples/demo.py

test: build $(VENV)/has-test $(VENV)/has-extras
	$(RUN) -m pytest --numprocesses auto --dist worksteal $(ARGS)

bench: build $(VENV)/has-bench $(VENV)/has-extras
	$(RUN) -m benchmarks $(ARGS)

# Optional peers for `make bench`, in the directories where benchmarks/external looks for them.
PEER_PYTHON ?= python3.14

.PHONY: bench-peers bench-peers-python bench-peers-r
bench-peers: bench-peers-python bench-peers-r
bench-peers-python: .venv-peers/ready
bench-peers-r: .venv-r/ready

.venv-peers/ready: pyproject.toml
	$(PEER_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade 'pip>=26.3'
	$(@D)/bin/python -m pip install --quiet --group bench-peers
	touch $@

.venv-r/ready:
	micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$(abspath $(@D))" \
		'r-fixest>=0.14.2' 'r-glmnet>=5.0' 'r-jsonlite>=2.0' 'r-mass>=7.3'
	touch $@

lint: $(VENV)/has-lint $(VENV)/has-dependencies
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" $(BIN)/cython-lint fastreg
	$(BIN)/mypy

# setuptools compiles only what has changed.
build: $(VENV)/has-build $(VENV)/has-dependencies
	$(BIN)/python setup.py --quiet build_ext --inplace

# One wheel for Python 3.15 and later, at a cost to the smallest fits.
wheel-abi3: export FASTREG_ABI3 = 1

wheel wheel-abi3: $(VENV)/has-wheel
	PATH="$(BIN):$$PATH" scripts/build_wheel.sh

# The wheel reuses the objects of `build`, so this is quick, but it does not show that the sdist is complete.
check-install: build $(VENV)/has-wheel
	rm -rf build/wheel
	$(BIN)/python -m build --quiet --wheel --no-isolation --outdir build/wheel
	PATH="$(BIN):$$PATH" scripts/check_wheel.sh build/wheel/*.whl

clean:
	rm -rf build dist fastreg.egg-info
	find fastreg -name '*.so' -delete

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade 'pip>=26.3'
	touch $@

$(VENV)/has-dependencies: pyproject.toml $(VENV)/ready $(VENV)/has-build
	$(INSTALL) --no-build-isolation --only-deps .
	touch $@

$(VENV)/has-extras: pyproject.toml $(VENV)/ready $(VENV)/has-build
	$(INSTALL) --no-build-isolation --only-deps '.[all]'
	touch $@

$(VENV)/has-%: pyproject.toml $(VENV)/ready
	$(INSTALL) --group $*
	touch $@

include scripts/checks.mk
