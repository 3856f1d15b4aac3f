PYTHON ?= python3
VENV ?= .venv
TORCH = 2.13.0
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip --disable-pip-version-check install --quiet
PYTEST = $(BIN)/python -m pytest -q
export PATH := $(abspath $(BIN)):$(PATH)
QUICK = -m "not slow and not matrix and not huge and not gpu"
SIDE_BY_SIDE = --dist=loadfile --numprocesses=$(WORKERS)

.PHONY: train test test-torch test-slow test-huge lint docs matrix families bench bundle gpu-check

train: $(VENV)/.trainyard
	$(BIN)/trainyard train $(ARGS)

test: WORKERS ?= 2
test: $(VENV)/.dev
	$(PYTEST) $(SIDE_BY_SIDE) $(QUICK) $(ARGS)

# pip runs every time, as the same environment may be asked for another transformers.
TORCH_VENV = .venv-torch-$(TORCH)
test-torch:
	test -d $(TORCH_VENV) || $(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip --disable-pip-version-check install --quiet --editable ".[dev]" \
		torch==$(TORCH) $(if $(TRANSFORMERS),transformers==$(TRANSFORMERS))
	$(TORCH_VENV)/bin/python -c "from trainyard.versions import recorded_versions; print(recorded_versions())"
	PATH="$(abspath $(TORCH_VENV))/bin:$$PATH" $(TORCH_VENV)/bin/python -m pytest -q $(QUICK) $(ARGS)

# Needs more: see docs/contributing.md. With a third worker, tests that wait run beside those that compute.
test-slow: WORKERS ?= 3
test-slow: $(VENV)/.cuda-check
	$(PYTEST) $(SIDE_BY_SIDE) --no-loadscope-reorder -m "slow and not matrix and not huge and not gpu" $(ARGS)

test-huge: $(VENV)/.dev
	$(PYTEST) -m huge $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m tools.seams

docs: $(VENV)/.dev
	$(BIN)/python -m tools.reference

matrix: $(VENV)/.dev
	$(BIN)/python -m tools.support_table
	$(PYTEST) -m matrix

families: $(VENV)/.dev
	$(BIN)/python -m tools.families $(ARGS)

BENCHMARKS ?= against_fsdp packing whole_step bare_update small_moments muon_step learning widths shards history training dry_run measured_plan sweep_dry_run fine_tuning adapters uploads preference rollouts images data_preparation chat_preparation
bench: $(VENV)/.dev
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

# For hosts with no network: see docs/gpu-hosts.md.
BUNDLE_PYTHON ?= 3.12
BUNDLE_MACHINE ?= x86_64
BUNDLE_CUDA ?= 13
bundle:
	$(PYTHON) -m tools.bundle --python $(BUNDLE_PYTHON) --machine $(BUNDLE_MACHINE) --cuda $(BUNDLE_CUDA)

DEVICE ?= cuda
GPU_CHECK = -m tools.gpu_check --device $(DEVICE) $(ARGS)
ifneq ($(wildcard $(VENV)/.dev),)
gpu-check:
	$(BIN)/python $(GPU_CHECK)
else
gpu-check:
	$(PYTHON) $(GPU_CHECK) --from-bundle
endif

# On Linux, torch's default build brings gigabytes of CUDA libraries. Without a GPU, take the CPU build:
# from the indexes that pip knows if they have it, and otherwise from PyTorch's own.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) torch==$(TORCH); \
	else \
		$(PIP) torch==$(TORCH)+cpu 2>/dev/null || \
		$(PIP) torch==$(TORCH)+cpu --index-url https://download.pytorch.org/whl/cpu; \
	fi
	touch $@

$(VENV)/.trainyard: $(VENV)/.torch pyproject.toml
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(PIP) --editable ".[dev]"
	touch $@ $(VENV)/.trainyard

$(VENV)/.cuda-check: $(VENV)/.dev
	$(PIP) --editable ".[cuda-check]"
	touch $@
