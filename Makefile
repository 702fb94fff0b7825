# Each target sets up .venv by itself, from the pinned versions in requirements.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
COMPILED := .venv/.compiled

# One process for each core, with one thread each: the tests are too small to share out inside.
# Work stealing keeps neighbouring tests, and so their fitted models, in one process.
WORKERS ?= logical
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
PYTEST := $(ONE_THREAD) $(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist worksteal

.PHONY: demo test quick lint install picture

demo: $(READY)
	$(BIN)/torchsysid demo

test: $(COMPILED)
	$(PYTEST)

# For daily use: all but the tests that tests/conftest.py marks as slow.
quick: $(COMPILED)
	$(PYTEST) -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

# The README's picture.
picture: $(READY)
	$(BIN)/torchsysid demo --out runs/picture --overwrite
	cp runs/picture/rbfn/simulation.png docs/demo.png

# Fill Numba's cache first, or every test process would compile the same loops.
$(COMPILED): $(READY) $(shell grep -rlE 'support\.jit|def logistic_weight' torchsysid --include='*.py')
	$(ONE_THREAD) $(BIN)/python tests/fixtures/compile_loops.py
	touch $@

$(READY): requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps -e .
	touch $@
