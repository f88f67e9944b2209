# Needs only make and Python 3.11 or newer. Every target creates .venv first if it has to.

IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p $(IS_NEW_ENOUGH) 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
# Named after the [project] tables, so that pip runs again when a dependency changes and not otherwise.
INSTALLED := .venv/installed-$(firstword $(shell sed -n '/^\[project\]/,/^\[tool/p' pyproject.toml | cksum))

export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: help install run test test-slow test-gpu lint protos docs benchmarks

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1 /p' Makefile | while read -r name text; do printf '%-10s %s\n' $$name "$$text"; done

install: $(INSTALLED) ## Create .venv, with unskew and the development tools in it

$(INSTALLED):
	@test -n "$(PYTHON)" || { echo "unskew needs Python 3.11 or newer: make PYTHON=/path/to/python" >&2; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	@rm -f .venv/installed-* && touch $@

run: install ## Train FedAvg and Stratify on digits, one class per site
	$(BIN)/unskew simulate examples/digits.toml --set method.name=fedavg --out runs/digits-fedavg
	$(BIN)/unskew simulate examples/digits.toml --set method.name=stratify --out runs/digits-stratify
	@echo; for method in fedavg stratify; do $(BIN)/python -c 'import json, sys; \
		print("{method:<9} accuracy {accuracy:.1%}".format(**json.load(sys.stdin)))' \
		< runs/digits-$$method/result.json; done

test: install ## Run the tests
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: install ## Run the tests that are too long for CI, the fuzzers among them
	$(BIN)/python -m pip install --quiet --editable ".[dev,fuzz]"
	$(BIN)/python -m pytest -m slow

test-gpu: install ## On a CUDA GPU: its tests, and CIFAR-10 beside a bare loop
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no CUDA GPU.")'
	$(BIN)/python -m pytest tests/simulation/test_cuda.py
	$(BIN)/python benchmarks/gpu.py

lint: install ## Check style, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: install ## Regenerate the code in protos/ from the .proto files
	$(BIN)/python -m grpc_tools.protoc -Isrc --plugin=$(BIN)/protoc-gen-mypy --python_out=src --mypy_out=src \
		src/unskew/protos/*.proto

docs: install ## Regenerate the pages of docs/reference that follow from the code
	$(BIN)/python scripts/manual.py

benchmarks: install ## Measure speed beside Flower, pfl and ByzFL; ONLY="rules grpc" picks some rows
	$(BIN)/python benchmarks $(ONLY)
