PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CORE := packages/tensorplay-core
PURE := $(filter-out $(CORE),$(wildcard packages/*))
SOURCES := $(shell find packages -type f -not -name '*.pyc' -not -name '*.so')
# Warnings are errors in our own builds. A plain `pip install` lets them pass.
WERROR ?= ON
PEERS := torch==2.13.0 huggingface_hub tokenizers

.PHONY: demo install test test-all docs bench bench-report gpu-check wheels develop stubs clean

# A user's compiler may know warnings that ours do not.
demo install: WERROR = OFF

demo: install
	$(BIN)/python examples/train_gpt.py

# NVIDIA's wheels take over a gigabyte, so they come only with `make install CUDA=1`.
WANTED = $(if $(CUDA),dist/wheels/*.whl,$$(ls dist/wheels/*.whl | grep -v tensorplay_cuda))
install: wheels
	$(BIN)/pip install --quiet --force-reinstall --no-deps $(WANTED)
	$(BIN)/pip install --quiet $(WANTED)

test: wheels $(BIN)/tox
	$(BIN)/tox run-parallel --parallel 2 --parallel-no-spinner

test-all: test
	$(BIN)/tox run -e slow,sanitize,source,py312,py313,clang,aarch64
	$(BIN)/tox run -e cuda,wheels -- -m slow

docs: wheels $(BIN)/tox
	$(BIN)/tox run -e api

bench: install
	$(BIN)/pip install --quiet $(PEERS)
	$(BIN)/python benchmarks/race.py $(ARGS)
	for script in limits startup sharing decoding; do $(BIN)/python benchmarks/$$script.py || exit; done

# Measures again, and rewrites the figures of docs/performance.md.
bench-report: install
	$(BIN)/pip install --quiet $(PEERS)
	$(BIN)/python benchmarks/report.py $(ARGS)

# Needs an NVIDIA GPU, and no network. docs/cuda.md lists what $(PYTHON) must have.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

wheels: dist/wheels/.built

dist/wheels/.built: $(SOURCES) pyproject.toml | $(BIN)/pip
	rm -rf dist/wheels
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist/wheels ./$(CORE) \
		--config-settings cmake.define.TENSORPLAY_WERROR=$(WERROR)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist/wheels . $(PURE:%=./%)
	rm -rf packages/*/build packages/*/src/*.egg-info
	touch $@

# An editable install, which rebuilds the extension on import when its source has changed.
develop: $(BIN)/pip
	$(BIN)/pip install --quiet scikit-build-core cmake ninja
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/pip install --quiet --no-build-isolation --editable ./$(CORE) \
		--config-settings editable.rebuild=true --config-settings editable.verbose=false \
		--config-settings build-dir=$(CURDIR)/build/editable

stubs: develop
	PATH=$(CURDIR)/$(BIN):$$PATH $(BIN)/python tools/write_stubs.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(BIN)/tox: | $(BIN)/pip
	$(BIN)/pip install --quiet tox

clean:
	rm -rf $(VENV) .tox build dist
