PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue?
# How a rule installs into the environment that it makes.
INSTALL ?= $(@D)/bin/pip install --no-compile

# Installing writes no bytecode, so the first import has to.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := CMakeLists.txt $(wildcard jaxaccel/kernels/cpu/*.cc jaxaccel/kernels/cpu/*.h jaxaccel/formats/fitted/*.py)
NATIVE += jaxaccel/kernels/cpu/format_table.py jaxaccel/formats/spec.py
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
COMPILER_TESTS := -m pytest -q --noconftest -m compilers tests/compilers

.PHONY: demo test test-slow test-notebooks test-installs test-compilers test-gpu-compiler test-tpu-compiler
.PHONY: notebooks docs lint install

demo: install
	$(VENV)/bin/jaxaccel generate "$(PROMPT)"

# The tests' programs are small, so compiling them takes longer than running them. The manual's examples and the
# notebooks keep LLVM's optimizations. The workers take all cores, so NumPy's own threads would only spin.
QUICK := OPENBLAS_NUM_THREADS=1 XLA_FLAGS="$$XLA_FLAGS --xla_backend_optimization_level=0"

test: install
	$(QUICK) $(VENV)/bin/python -m pytest -q $(PARALLEL) $(PYTEST)

test-slow: install
	$(QUICK) $(VENV)/bin/python -m pytest -q -m slow $(PARALLEL) $(PYTEST)

test-notebooks: install
	$(VENV)/bin/python -m pytest -q --noconftest -m notebooks --numprocesses 2 tests/test_notebooks.py $(PYTEST)

test-installs: install
	$(VENV)/bin/python -m pytest -q --noconftest -m installs tests/test_installs.py $(PYTEST)

test-compilers: test-gpu-compiler test-tpu-compiler

test-gpu-compiler: .venv-cuda/.installed
	for chip in sm_80 sm_90 sm_100; do \
		JAX_PLATFORMS=cpu .venv-cuda/bin/python $(COMPILER_TESTS)/test_gpu.py -k $$chip || exit; \
	done

# libtpu asks a cloud metadata address when it loads, so it has an environment of its own, and no network.
test-tpu-compiler: .venv-tpu/.installed
	unshare -n env TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost \
		JAX_PLATFORMS=cpu .venv-tpu/bin/python $(COMPILER_TESTS)/test_tpu.py

# The versions of JAX that pyproject.toml allows.
JAX := $(shell grep -o '"jax>=[^"]*' pyproject.toml | cut -c5-)
.venv-cuda/.installed: COMPILER = 'jax[cuda12-local]$(JAX)' nvidia-cuda-nvcc-cu12
.venv-tpu/.installed: COMPILER = 'jax[tpu]$(JAX)'
.venv-cuda/.installed .venv-tpu/.installed:
	$(PYTHON) -m venv $(@D)
	$(INSTALL) $(COMPILER) chex flax optax safetensors rich pytest
	touch $@

notebooks: install
	$(VENV)/bin/python -m nbconvert --to notebook --execute --inplace --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.coalesce_streams=True notebooks/*.ipynb

# The pages link to each other as they lie in the repository, so the site is built from a copy in that layout.
docs: install
	rm -rf build/pages
	mkdir -p build/pages
	cp -R README.md CHANGELOG.md LICENSE docs notebooks build/pages
	$(VENV)/bin/mkdocs build --strict

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(NATIVE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxaccel needs Python 3.11 or later: set PYTHON=")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]' $(PINS)
	touch $@
