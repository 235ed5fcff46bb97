# Each target makes its own environment under .venvs/, and needs only Python 3.11 or later and a C++ compiler.
PYTHON ?= $(shell sh .ci/python)
TORCH ?= 2.13
NEWEST := 2.16
ARGS ?=

UV := .venvs/uv/bin/uv
DEMO := .venvs/demo-torch$(TORCH)
TEST := .venvs/test-torch$(TORCH)
FRAMEWORKS := .venvs/test-torch$(NEWEST)
BENCH := .venvs/bench-torch$(TORCH)

# Without bytecode, every rank and subprocess would compile PyTorch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-frameworks test-environment lint bench

demo: $(DEMO)/ready
	$(DEMO)/bin/python examples/demo_setup.py $(ARGS)

test: $(TEST)/ready
	$(TEST)/bin/python -m pytest -m "not slow and not frameworks and not exhaustive" $(ARGS)

test-slow: $(TEST)/ready
	$(TEST)/bin/python -m pytest -m "slow and not frameworks and not exhaustive" $(ARGS)

# The frameworks' current releases need the newest torch, whatever TORCH is.
test-frameworks: $(FRAMEWORKS)/frameworks
	$(FRAMEWORKS)/bin/python -m pytest -m "frameworks and not exhaustive" $(ARGS)

test-environment: $(TEST)/ready

lint: $(TEST)/ready
	$(TEST)/bin/ruff check .
	$(TEST)/bin/ruff format --check .
	$(TEST)/bin/mypy -p tpbackend

bench: $(BENCH)/ready
	$(BENCH)/bin/python -m benchmarks $(or $(ARGS),scale)

$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

$(FRAMEWORKS)/frameworks: pyproject.toml
	$(MAKE) test-environment TORCH=$(NEWEST)
	$(UV) pip install --quiet --python $(@D) "torch==$(NEWEST).*" --editable ".[frameworks]"
	touch $@

# The part of the folder's name before the dash is the extra to install.
.venvs/%-torch$(TORCH)/ready: pyproject.toml | $(UV)
	@echo "Installing torch $(TORCH) and tpbackend into $(@D); the first time downloads a few GB."
	$(UV) venv --quiet --allow-existing --python .venvs/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) "torch==$(TORCH).*" --editable ".[$*]"
	touch $@
