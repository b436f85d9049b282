# Every target but test-gpu sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Two workers share the cores, so their threads must sleep rather than spin. Cached bytecode saves
# each of the tests' many processes a second. A folder's modules stay together, to share its fixtures.
PYTEST := OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses 2 --dist loadscope --no-loadscope-reorder
NATIVE := $(shell find csrc tests benchmarks examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: run test pytest test-kernels test-full gpu-bundle test-gpu test-image lint format bench bench-http bench-training soak wheel

run: .venv/.installed
	$(BIN)/sensorserve serve $(ARGS)

test: lint pytest

# On the tests' small tables, Polars's threads cost more than they save. test-full keeps them.
pytest: .venv/.dev test-kernels .venv/kserve/installed
	POLARS_MAX_THREADS=1 $(PYTEST) $(ARGS)

test-full: lint test-kernels .venv/kserve/installed .venv/.ray .venv/.published
	$(PYTEST) --full $(ARGS)

# It runs the tree itself, since another job may be installing the package again.
test-kernels: .venv/.installed
	PYTHONPATH=app $(BIN)/python -m sensorserve build --cache-dir build/test-cache

# Published models, which the tests save as they are. Some pin an old torch that they do not need.
.venv/.published: .venv/.dev
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps \
		pytorch-tabnet rtdl-num-embeddings rtdl-revisiting-models tabm
	touch $@

# KServe needs older versions of our dependencies, so its client has an environment of its own.
.venv/kserve/installed:
	$(PYTHON) -m venv .venv/kserve
	.venv/kserve/bin/pip install --quiet --no-compile kserve==0.21.0
	touch $@

# The wheels that a GPU host needs, for its version of Python. It has torch, NumPy and pytest.
# Our own wheel only lends its entry points: the code that runs is the tree's.
BUNDLE := build/gpu-bundle
GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
gpu-bundle:
	rm -rf $(BUNDLE)
	$(PYTHON) -m pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach libc,2014 _2_17 _2_24 _2_26 _2_27 _2_28,--platform manylinux$(libc)_$(GPU_MACHINE)) \
		--constraint constraints.txt --requirement tests/gpu/requirements.txt --dest $(BUNDLE)
	cd $(BUNDLE) && rm pytest-* pluggy-* iniconfig-* packaging-* pygments-*
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(BUNDLE) .
	du -sh $(BUNDLE)

# Needs no network. It uses .venv if there is one, and else the machine's Python and the bundle.
DEVICE ?= cuda
REPORT ?= build/gpu-report.json
SITE := $(if $(wildcard $(BIN)/python),,$(CURDIR)/build/gpu-site)
test-gpu: $(SITE)
	PYTHONPATH="$(CURDIR)/app$(addprefix :,$(SITE))$${PYTHONPATH:+:$$PYTHONPATH}" OMP_WAIT_POLICY=PASSIVE \
	$(if $(SITE),$(PYTHON),$(BIN)/python) -m tests.gpu --device $(DEVICE) --report $(REPORT) $(PARTS)

$(CURDIR)/build/gpu-site: $(wildcard $(BUNDLE)/*.whl)
	$(if $^,,$(error $(BUNDLE) is empty. Run `make gpu-bundle` where there is a network))
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $(BUNDLE)/*.whl

# With CI set, a missing program is a failure rather than a skip.
test-image: .venv/.dev
	CI=true PATH="$$PATH:$(CURDIR)/.tools/bin" \
	$(BIN)/pytest --verbose --capture=no --durations=6 tests/image/image_checks.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --cache-dir build/import-linter
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/.bench .venv/.openvino
	$(BIN)/python -m benchmarks.model_call --groups sequences mixes
	$(BIN)/python -m benchmarks.series
	$(BIN)/python -m benchmarks.trees
	$(BIN)/python -m benchmarks.imported
	$(BIN)/python -m benchmarks.model_call --groups mlp blocks --threads 1 2
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.machine_code

# Besides NumPy, OpenVINO depends only on its telemetry package, which it runs without.
.venv/.openvino: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps openvino
	touch $@

bench-http: .venv/.bench .venv/bentoml/bin/bentoml
	$(BIN)/python -m benchmarks.serving $(ARGS)
	$(BIN)/python -m benchmarks.offsets
	$(BIN)/python -m benchmarks.workers
	$(BIN)/python -m benchmarks.gpu_host --device cpu
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.releases
	$(BIN)/python -m benchmarks.loads
	$(BIN)/python -m benchmarks.turns
	$(BIN)/python -m benchmarks.client
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.stream

# BentoML needs an older OpenTelemetry than FastAPI's, so it has an environment of its own.
.venv/bentoml/bin/bentoml:
	$(PYTHON) -m venv .venv/bentoml
	.venv/bentoml/bin/pip install --quiet bentoml==1.4.40 onnxruntime==1.32.0 httptools uvloop

soak: .venv/.bench
	$(BIN)/python -m benchmarks.soak

bench-training: .venv/.bench .venv/.dev
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.rolling_origin
	$(BIN)/python -m benchmarks.rolling_origin --part test
	$(BIN)/python -m benchmarks.plant
	$(BIN)/python -m benchmarks.files

# A pure wheel, and a platform wheel with prebuilt libraries. CUDA= leaves the CUDA one out.
CUDA ?= $(shell $(BIN)/python -c 'from sensorserve.extension.builder.toolchain import find_nvcc; find_nvcc()' 2>/dev/null && echo --cuda)
DIST ?= dist
wheel: .venv/.dev
	rm -rf build/prebuilt
	$(BIN)/sensorserve build $(CUDA) --out build/prebuilt
	$(BIN)/python -m build --outdir $(DIST)
	SENSORSERVE_WHEEL_PREBUILT=build/prebuilt $(BIN)/python -m build --wheel --outdir $(DIST)

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed; set PYTHON" if sys.version_info < (3, 11) else 0)'
	@echo "Installing into .venv. The first time, PyTorch takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.dev .venv/.bench .venv/.ray: .venv/.%: .venv/.installed
	$(INSTALL) '.[$*]'
	touch $@
