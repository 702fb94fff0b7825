# Each target sets up .venv by itself, from the pinned versions in requirements.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint install picture

demo: $(READY)
	$(BIN)/torchsysid demo

test: $(READY)
	$(BIN)/pytest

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

$(READY): requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	$(BIN)/pip install --no-deps -e .
	touch $@
