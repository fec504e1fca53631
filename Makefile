PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CORE_SOURCES := $(shell find csrc/hdf5 csrc/io csrc/checkpoint csrc/python csrc/include -type f)

.PHONY: build test demo bench lint

$(VENV)/.dependencies: requirements-dev.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(VENV)/.built: $(VENV)/.dependencies $(CORE_SOURCES) setup.py pyproject.toml
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

build: $(VENV)/.built

test: build
	$(BIN)/pytest -n 2

demo: build
	$(BIN)/python examples/demo.py

lint: build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
