# The tests on other builds and CPUs. Each keeps what it makes in a subdirectory of build/.

CLANG ?= clang
AARCH64_CC ?= aarch64-linux-gnu-gcc
AARCH64_LIBRARIES ?= /usr/aarch64-linux-gnu

OUT := $(CURDIR)/build
OUTSIDE := scripts/run_tests.sh
KERNEL_TESTS := -m pytest $(or $(ARGS),tests/simd)
ALL_TESTS := -m pytest $(or $(ARGS),tests)
# These two serve the target that uses them, so that builds with different flags never mix.
COMPILE = $(BIN)/python setup.py --quiet build --build-base $(OUT)/$@ --build-lib $(OUT)/$@/lib
ON_BUILD = $(OUTSIDE) env PYTHONPATH=$(OUT)/$@/lib
TOOLS := $(VENV)/has-dependencies $(VENV)/has-test
SANITIZERS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

.PHONY: sanitize test-lanes test-clang test-old-cpu test-aarch64 test-wheel test-free-threaded lint-workflow

# Python itself is not instrumented, so the runtime is preloaded, and Python's own leaks are not reported.
sanitize: $(TOOLS) $(VENV)/has-extras
	FASTREG_BOUNDS_CHECKS=1 CFLAGS="$(SANITIZERS) -fno-omit-frame-pointer" $(COMPILE)
	$(ON_BUILD) LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		UBSAN_OPTIONS=print_stacktrace=1 $(BIN)/python $(ALL_TESTS) --capture=sys -m "not whole_process"

# One build holds 1 lane (as baseline), 4 lanes, and 8 lanes made of AVX2 instructions (as avx512).
test-lanes: $(TOOLS)
	FASTREG_SPLIT_VECTORS=1 CPPFLAGS=-DLANES=1 $(COMPILE)
	$(ON_BUILD) $(BIN)/python $(KERNEL_TESTS)

test-clang: $(TOOLS)
	CC="$(CLANG)" $(COMPILE)
	$(ON_BUILD) $(BIN)/python $(KERNEL_TESTS)

test-old-cpu: build $(TOOLS)
	PYTHONPATH="$(CURDIR)" qemu-x86_64 -cpu Nehalem $(BIN)/python $(KERNEL_TESTS)

# Under emulation, Arm's own Python runs the build, and so names the modules and finds its headers.
ARM_PYTHON := qemu-aarch64 -L $(AARCH64_LIBRARIES) $(OUT)/aarch64-python/bin/python

test-aarch64: $(OUT)/aarch64-python build
	CC="$(AARCH64_CC)" LDSHARED="$(AARCH64_CC) -shared" CFLAGS=-DNDEBUG \
		$(ARM_PYTHON) setup.py --quiet build --build-base $(OUT)/$@ --build-lib $(OUT)/$@/lib
	$(ON_BUILD) $(ARM_PYTHON) $(KERNEL_TESTS)

$(OUT)/aarch64-python: | $(VENV)/has-build
	micromamba create --yes --quiet --channel conda-forge --platform linux-aarch64 --prefix $@ python=3.15
	$(INSTALL) --target $@/lib/python3.15/site-packages --python-version 3.15 --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--group build --group test-core numpy scipy narwhals

# $(1) is a Python, $(2) a directory for a clean environment, and $(3) what else to install with the wheel.
define test_wheel
	$(1) -m venv --clear --without-pip $(2)
	$(BIN)/python -m pip --python $(2) install --quiet --group test-core $(3)
	$(OUTSIDE) $(2)/bin/python $(ALL_TESTS)

endef

test-wheel: wheel-abi3
	$(call test_wheel,$(PYTHON),$(OUT)/clean,dist/*.whl)

# The stable ABI does not cover free-threaded Python, so this builds from the source.
test-free-threaded: $(OUT)/free-threaded-python $(VENV)/ready
	$(call test_wheel,$</bin/python,$(OUT)/clean-free-threaded,.)

$(OUT)/free-threaded-python:
	micromamba create --yes --quiet --channel conda-forge --prefix $@ python-freethreading=3.15

lint-workflow: $(OUT)/actionlint
	PATH="$</bin:$$PATH" actionlint
	$</bin/shellcheck .ci/run scripts/*.sh

$(OUT)/actionlint:
	micromamba create --yes --quiet --channel conda-forge --prefix $@ actionlint shellcheck
