PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
SAME_UPDATE := tests/nn/test_same_update.py tests/nn/test_hostile_models.py tests/nn/test_plan.py \
	tests/nn/test_tiling.py
OLDEST := build/torch-2.6

.PHONY: docs demo test test-slow test-all test-torch-versions lint lint-portable check-wheels bench bench-networks clean

demo: .venv/demo $(DEMO)/clicks.svm $(DEMO)/held-out.svm $(DEMO)/flights.csv
	@ls -lh $(DEMO)/clicks.svm
	$(BIN)/snugfit train $(DEMO)/clicks.svm -C 0.1 --memory-limit 512MB --out $(DEMO)/clicks.model
	$(BIN)/snugfit evaluate $(DEMO)/clicks.model $(DEMO)/held-out.svm --memory-limit 512MB
	$(BIN)/snugfit train $(DEMO)/flights.csv --target late -C 0.1 --validation 0.2 \
		--memory-limit 512MB --out $(DEMO)/flights.model --report $(DEMO)/flights.html
	$(BIN)/snugfit inspect $(DEMO)/flights.model

test: .venv/dev
	$(PYTEST) -m 'not slow and not thorough' $(ARGS)

test-slow: .venv/dev
	$(PYTEST) -m 'slow and not thorough' $(ARGS)

test-all: .venv/dev
	$(PYTEST) $(ARGS)

test-torch-versions: .venv/dev $(OLDEST)/installed
	$(OLDEST)/bin/pytest --numprocesses 2 -m 'not thorough' $(SAME_UPDATE)
	$(PYTEST) -m 'not thorough' $(SAME_UPDATE)

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable '.[torch]' torch==2.6.0 peft pytest pytest-xdist transformers
	touch $@

lint: .venv/dev lint-portable
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

# Only memory/system.py may name these. ruff's banned-api sees neither methods nor strings.
LINUX_ONLY := madvise|MADV_|mallopt|mallinfo|malloc_trim|sched_yield|CDLL\(None|/(proc|sys|dev)\b
lint-portable:
	grep -rnE --include='*.py' --exclude=system.py '$(LINUX_ONLY)' src; test $$? -eq 1

# pip would evaluate markers for this machine, so uv lists what each platform needs. pip then
# looks for a wheel of each. PyTorch is the version that the tests use.
WHEELS := build/wheels
TAGS_aarch64-apple-darwin := macosx_14_0_arm64
TAGS_x86_64-pc-windows-msvc := win_amd64
TAGS_aarch64-manylinux_2_28 := manylinux2014_aarch64 $(foreach n,17 18 24 25 26 27 28,manylinux_2_$(n)_aarch64)
check-wheels: $(addprefix wheels-,aarch64-apple-darwin x86_64-pc-windows-msvc aarch64-manylinux_2_28)

wheels-%: $(WHEELS)/bin/uv
	grep -om1 'torch==[0-9.]*' pyproject.toml | MACOSX_DEPLOYMENT_TARGET=14.0 \
		$(WHEELS)/bin/uv pip compile --quiet pyproject.toml --extra torch --constraints - \
		--python $(WHEELS) --python-platform $* --only-binary :all: --upgrade -o $(WHEELS)/$*.txt
	$(WHEELS)/bin/pip install --quiet --dry-run --no-deps --ignore-installed --only-binary :all: \
		$(addprefix --platform ,$(TAGS_$*)) --target $(WHEELS)/unused -r $(WHEELS)/$*.txt

$(WHEELS)/bin/uv:
	$(PYTHON) -m venv $(WHEELS)
	$(WHEELS)/bin/pip install --quiet --upgrade pip uv

docs: .venv/dev
	rm -rf build/site
	$(BIN)/sphinx-build -W --keep-going -n -E -q -d build/doctrees docs build/site

bench: .venv/bench
	$(BIN)/python -m benchmarks $(ARGS)

# Slow matrix products would hide what a plan costs.
bench-networks: .venv/bench build/fast_mkl.so
	LD_PRELOAD=$(CURDIR)/build/fast_mkl.so $(BIN)/python -m benchmarks $(ARGS)

build/fast_mkl.so: benchmarks/fast_mkl.c
	mkdir -p build
	$(CC) -shared -fPIC -o $@ $<

clean:
	rm -rf build

$(BIN)/python:
	$(PYTHON) -m venv .venv

# compileall uses all cores, unlike pip. It fails on the odd file for another version of Python.
.venv/demo .venv/dev .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[$(@F)]'
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/' .venv/lib
	touch $@

$(DEMO)/clicks.svm: | .venv/demo
	mkdir -p $(@D)
	$(BIN)/python -m benchmarks.clicks 2000000 $@

$(DEMO)/held-out.svm: | $(DEMO)/clicks.svm
	$(BIN)/python -m benchmarks.clicks 200000 $@ 1

$(DEMO)/flights.csv: | $(DEMO)/clicks.svm
	$(BIN)/python -m benchmarks.flights $@
