# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
# The pinned torch has no build for Python 3.15, which takes the newest that we declare.
TORCH := "torch==2.13.0; python_version < '3.15'"
BIN := $(abspath $(VENV))/bin
SOURCES := setup.py $(shell find treetensor_cy -name '*.pyx' -o -name '*.pxd')
export PATH := $(BIN):$(PATH)
ASV := cd asv_benchmarks && $(BIN)/asv

.PHONY: demo test lint bench gpu sweep corners processes operators kills sanitize stubs asv asv-compare asv-publish

demo: $(VENV)/with-files
	$(BIN)/python examples/quickstart.py

test: lint
	$(BIN)/python -m pytest

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(filter-out setup.py,$(SOURCES)) examples/cython_kernel/*.pyx
	$(BIN)/mypy

bench: $(VENV)/with-bench
	$(BIN)/python -m asv_benchmarks.table $(ARGS)

# Needs a GPU, and a build of torch for it. PYTHON_BIN=python uses your own environment instead.
PYTHON_BIN ?= $(BIN)/python
gpu: $(if $(filter $(BIN)/python,$(PYTHON_BIN)),$(VENV)/with-dev $(VENV)/with-bench)
	$(PYTHON_BIN) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PYTHON_BIN) -m pytest -m cuda; tests=$$?; $(PYTHON_BIN) -m asv_benchmarks.gpu && exit $$tests

sweep corners processes: $(VENV)/with-bench
	$(BIN)/python -m asv_benchmarks.$@ $(ARGS)

operators: $(VENV)/with-dev
	$(BIN)/python -m tests.operator_samples
	$(BIN)/python -m tests.row_samples
	$(BIN)/python -m tests.ragged_samples

kills: $(VENV)/with-dev
	$(BIN)/python -m tests.kill_writers $(ARGS)

stubs: $(VENV)/with-dev
	$(BIN)/python -m treetensor_cy._stubs

# Builds and tests a copy, so that the ordinary build stays as it is.
sanitize: $(VENV)/with-dev
	rm -rf build/sanitize && mkdir -p build/sanitize
	git ls-files -co --exclude-standard | tar -cT - | tar -xC build/sanitize
	cd build/sanitize && TREETENSOR_SANITIZE=1 $(BIN)/python setup.py -q build_ext --inplace
	cd build/sanitize && PYTHONPATH=$$PWD PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --capture=sys $(ARGS)

asv: $(VENV)/with-bench
	$(ASV) machine --yes
	$(ASV) run $(or $(ARGS),HEAD^!)

asv-compare: $(VENV)/with-bench
	$(ASV) machine --yes
	$(ASV) continuous --factor 1.2 $(or $(ARGS),HEAD~1 HEAD)

asv-publish: $(VENV)/with-bench
	$(ASV) publish

# Installs the package with the extra of that name, and builds it in place.
$(VENV)/with-%: $(SOURCES) pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@
