PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= dev
# Left empty, the tests' programs are optimised as users' are.
OPTIMISE ?= 0
# cuda12 for an older card or driver.
CUDA ?= cuda

.PHONY: demo test test-slow test-rest test-manual test-floors lint docs outputs bench gpu roofline modelled measured

$(VENV)/installed-$(EXTRAS): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade --editable ".[$(EXTRAS)]"
	touch $@

demo test test-slow test-rest test-manual lint docs outputs bench: $(VENV)/installed-$(EXTRAS)

demo:
	$(BIN)/python docs/demo.py

# There is a worker on every core, so idle BLAS threads would spin in their way.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal $(if $(CASES),--cases $(CASES))

test:
	$(PYTEST) -m "not slow$(if $(THOROUGH),, and not thorough)" $(if $(OPTIMISE),--optimise $(OPTIMISE)) $(TESTS)

test-slow: test-manual
	$(PYTEST) --optimise 0 -m slow --ignore tests/test_manual.py

# With `test THOROUGH=1` and `test-manual`, this runs every test function.
test-rest:
	$(PYTEST) --optimise 0 --without-quick --cases 1 -m slow --ignore tests/test_manual.py

test-manual:
	$(PYTEST) --optimise 1 tests/test_manual.py

# The oldest versions that pyproject.toml admits, beside the newest libraries of frames that they allow.
# Old packages use what their own dependencies have since deprecated.
test-floors: .venv-floors/installed
	.venv-floors/bin/pytest --optimise 0 -W ignore::DeprecationWarning tests/test_dependencies.py

.venv-floors/installed: pyproject.toml .ci/floors.py
	$(PYTHON) -m venv --clear .venv-floors
	$(PYTHON) .ci/floors.py > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --constraint .venv-floors/floors.txt --editable ".[plot,sklearn]" \
		hypothesis pandas polars pyarrow pytest
	touch $@

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs:
	$(BIN)/mkdocs build --strict

outputs:
	$(BIN)/python docs/tools/examples.py
	$(BIN)/python docs/tools/notebooks.py

bench:
	$(BIN)/python -m benchmarks.iteration
	$(BIN)/python -m benchmarks.clustering
	$(BIN)/python -m benchmarks.whole_fits
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.wide
	$(BIN)/python -m benchmarks.groups
	$(BIN)/python -m benchmarks.real
	$(BIN)/python -m benchmarks.guard
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.compilation
	$(BIN)/python -m benchmarks.families
	$(BIN)/python -m benchmarks.covariates
	$(BIN)/python -m benchmarks.variational
	$(BIN)/python -m benchmarks.sequences
	$(BIN)/python -m benchmarks.state_space
	$(BIN)/python -m benchmarks.latents
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.search
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.many_fits
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.large

# Test workers share the card, so none may reserve it.
gpu:
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(MAKE) roofline measured test test-slow bench EXTRAS=dev,$(CUDA) THOROUGH=1 OPTIMISE=

roofline: $(VENV)/installed-$(EXTRAS)
	$(BIN)/python -m benchmarks.roofline $(if $(SMALL),--small)

measured: $(VENV)/installed-$(EXTRAS)
	$(BIN)/python -m benchmarks.modelled.measure

# In an environment of its own, as the CUDA plugin complains wherever it finds no card.
modelled:
	$(MAKE) .venv-modelled/installed-modelled VENV=.venv-modelled EXTRAS=modelled
	.venv-modelled/bin/python -m benchmarks.modelled $(if $(SMALL),--small) $(if $(RECORD),--record)
