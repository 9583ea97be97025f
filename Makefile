PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo

.PHONY: demo test lint bench clean

demo: $(BIN)/snugfit $(DEMO)/clicks.svm $(DEMO)/held-out.svm
	@ls -lh $(DEMO)/clicks.svm
	$(BIN)/snugfit train $(DEMO)/clicks.svm -C 0.1 --memory-limit 512MB --out $(DEMO)/clicks.model
	$(BIN)/snugfit evaluate $(DEMO)/clicks.model $(DEMO)/held-out.svm --memory-limit 512MB

test: .venv/dev
	$(BIN)/pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf build

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/snugfit: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(@F)]'
	touch $@

$(DEMO)/clicks.svm: | $(BIN)/snugfit
	mkdir -p $(@D)
	$(BIN)/python -m benchmarks.clicks 2000000 $@

$(DEMO)/held-out.svm: | $(DEMO)/clicks.svm
	$(BIN)/python -m benchmarks.clicks 200000 $@ 1
