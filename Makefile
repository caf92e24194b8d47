# Needs Python 3 with pip and venv. uv finds Python 3.12, or fetches it.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
comma := ,
# fla's kernels only run on a GPU.
GPU := $(if $(shell command -v nvidia-smi),gpu)
INSTALL = $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable
# Transformer Engine's Python without its compiled parts, in a folder that only tests/support/te reads.
TE_VERSION := 2.18.0
TE := .venv/transformer-engine/transformer_engine-$(TE_VERSION).dist-info

# uv does not read pip's settings; carry its index over.
PIP_INDEX_URL ?= $(shell $(PYTHON) -m pip config get global.index-url 2>/dev/null)
ifneq ($(PIP_INDEX_URL),)
export UV_DEFAULT_INDEX ?= $(PIP_INDEX_URL)
endif

.PHONY: demo test test-te test-newest test-versions test-megatron test-trl test-matrix test-slurm soak lint install dev constraints

demo: install
	@$(BIN)/idbal demo

test: dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not (matrix or slurm or newest or versions or megatron or trl or te)"

test-te: dev $(TE)
	$(BIN)/pytest -n 2 --dist worksteal -m "te and not matrix"

test-newest: dev
	$(BIN)/pytest -m newest

test-versions: dev
	$(BIN)/pytest -m versions

test-megatron: dev
	$(BIN)/pytest -m megatron

test-trl: dev
	$(BIN)/pytest -m trl

test-matrix: dev $(TE)
	$(BIN)/pytest -m matrix

test-slurm: dev
	$(BIN)/pytest -m slurm

soak: dev
	$(BIN)/python -m tests.soak

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed
dev: .venv/installed-dev

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet --constraint constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(UV)
	@echo "Installing into .venv; the first time, this downloads about 3 GB."
	$(UV) venv --quiet --allow-existing .venv
	$(INSTALL) ".$(if $(GPU),[gpu])"
	@# Compiles the modules that training imports: a third of the time that compiling them all takes.
	@PYTHONDONTWRITEBYTECODE= $(BIN)/python -c "import megatron_patches.train.session" >.venv/first-import.log 2>&1 \
		|| { cat .venv/first-import.log; exit 1; }
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev$(if $(GPU),$(comma)gpu)]"
	@touch $@

$(TE): | .venv/installed
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode --target $(@D) \
		transformer-engine==$(TE_VERSION)

# After changing pyproject.toml. Keeps the existing pins where it can.
constraints: | $(UV)
	echo uv | $(UV) pip compile --quiet pyproject.toml - --all-extras --python-version 3.12 \
		--no-header --no-annotate --output-file constraints.txt
