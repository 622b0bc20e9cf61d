PYTHON ?= python3
VENV ?= .venv
# Installed first, so that the version that the tests run on is the one that stays.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup example test lint reference

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

example: $(READY)
	$(BIN)/runner train examples/g2p.ini --overwrite
	@printf '%s\n' blorping quixotry snorkelesque transformeress > runs/g2p/new-words.txt
	@$(BIN)/runner run runs/g2p < runs/g2p/new-words.txt | paste runs/g2p/new-words.txt -

# Tests start many processes, and each would compile the package where Python writes no bytecode.
test: $(READY)
	$(BIN)/python -m compileall -q runner
	$(BIN)/pytest --quiet --numprocesses=2 --dist=worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(READY)
	$(BIN)/runner describe --markdown > docs/reference.md
