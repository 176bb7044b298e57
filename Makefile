PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# One thread a worker: the emulator's matrices are tiny, and pytest already fills the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The release of torch whose CUDA build `test-cuda` uses, and the offline machine that the pack is tried on.
TORCH ?= 2.13.0
BARE_TORCH ?= 2.11.0
BARE_PYTHON ?= python3.12
CUDA := .venv-cuda-$(TORCH)
BARE := .venv-bare-$(BARE_TORCH)

.PHONY: demo test test-all test-cuda check-install lint

demo: .venv/.runtime
	$(BIN)/warploom demo

test: .venv/.dev
	$(PYTEST)

test-all: .venv/.dev
	$(PYTEST) -m ""

# It needs no GPU, but installs two CUDA builds of torch, of about 5 GB each.
test-cuda: $(CUDA)/.ready $(BARE)/.ready
	MOCK_GPUS=90,90,100,100,80 BARE_PYTHON=$(abspath $(BARE))/bin/python $(CUDA)/bin/python -m tests.mock_cuda \
		$(CUDA)/bin/pytest -m "" tests/cuda_torch tests/dropin/test_devices.py \
		tests/launch/test_real_path.py::test_smollm2_trains_and_generates

# It resolves beside the CUDA build of torch, and works beside the pins of vLLM and SGLang.
check-install: $(BIN)/pip
	$(BIN)/pip install --quiet --dry-run --ignore-installed --constraint constraints.txt ".[dev]" "torch===2.13.0"
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet . torch==2.13.0 nvidia-cutlass-dsl==4.8.0 apache-tvm-ffi==0.1.11
	.venv-oldest/bin/warploom demo

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable ".[dev]"
	touch $@

$(CUDA)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA)
	grep -v '^torch==' constraints.txt > $(CUDA)/constraints.txt
	$(CUDA)/bin/pip install --quiet --constraint $(CUDA)/constraints.txt --editable ".[test]" "torch===$(TORCH)"
	touch $@

$(BARE)/.ready:
	$(BARE_PYTHON) -m venv $(BARE)
	$(BARE)/bin/pip install --quiet numpy "torch===$(BARE_TORCH)"
	touch $@
