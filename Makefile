PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Why is the sky blue?

NATIVE := CMakeLists.txt $(wildcard jaxaccel/kernels/cpu/*.cc jaxaccel/kernels/cpu/*.h)

.PHONY: demo test test-slow lint install

demo: install
	$(VENV)/bin/jaxaccel generate "$(PROMPT)"

test: install
	$(VENV)/bin/python -m pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: install
	$(VENV)/bin/python -m pytest -q -m slow

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(NATIVE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxaccel needs Python 3.11 or later: set PYTHON=")'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --editable '.[dev]' $(PINS)
	touch $@
