# Every target does its own set-up. docs/contributing.md describes them.

ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
PYTHON ?= python3
SCRIPTS := bin
# For environments that need another Python, or conda-forge's PyTorch.
MICROMAMBA := $(shell command -v micromamba)
endif
export TYNX_CACHE ?= $(HOME)/.cache/tynx
export CARGO_TARGET_DIR ?= $(TYNX_CACHE)/target

VENV := .venv
BIN := $(VENV)/$(SCRIPTS)
PIP := $(BIN)/python -m pip install --quiet
# PyTorch gets an environment of its own, so that nothing else can come to depend on it.
PEERS := .venv-peers
# Libraries that use ONNX Runtime, whose requirements would clash with the others'.
LIBRARIES := .venv-libraries
LIBRARIES_WITH_TORCH := PYTHONPATH=$(abspath $(LIBRARIES))/over-torch $(PEERS)/$(SCRIPTS)/python
NEWEST := .venv-newest
# The newest Python that ONNX Runtime, which the tests compare with, has wheels for.
NEWEST_PYTHON ?= 3.14
IN_VENV := PATH="$(abspath $(BIN)):$$PATH"

PYTHON_PACKAGES := tynx-core tynx-onnx tynx-rl examples/tynx-backend-numpy
EDITABLE := $(addprefix -e ,$(PYTHON_PACKAGES))
MANIFESTS := $(addsuffix /pyproject.toml,$(PYTHON_PACKAGES))
sources = Cargo.toml Cargo.lock $(shell find tynx-burn $(1) -type f -not -name '*.pyc')
wheel = $(VENV)/wheels/tynx_backend_$(1)-*.whl
# For the environment that holds a rule's target.
CONDA = micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge pip
ITS_PIP = $(@D)/$(SCRIPTS)/python -m pip install --quiet
# These have targets of their own, because they need more than `make test` may.
ELSEWHERE := models wgpu burn install libraries
# A file's tests share its fixtures, so each file stays with one worker.
WORKERS ?= 2
PYTEST := -m pytest -n $(WORKERS) --dist loadfile
CARGO_TEST := PYO3_PYTHON=$(abspath $(BIN))/python PYO3_BUILD_EXTENSION_MODULE=1 cargo test --release --locked
QUICK_BUILD := opt-level=0 codegen-units=64 overflow-checks=true
BACKENDS ?= flex wgpu
ARCHES ?= x86_64 aarch64
TARGETS ?= aarch64-unknown-linux-gnu aarch64-apple-darwin x86_64-apple-darwin x86_64-pc-windows-msvc

.PHONY: demo test test-rust test-models test-libraries test-libraries-light test-wgpu test-burn \
    test-install test-oldest test-newest test-neon test-windows check-targets lint docs bench \
    bench-libraries dist clean

demo: $(VENV)/demo.done
	$(BIN)/python examples/finetune_digits.py --output out/digits-tuned.onnx

test: $(VENV)/test.done $(if $(ARGS),,test-rust)
	$(BIN)/python $(PYTEST) $(addprefix --ignore=tests/,$(ELSEWHERE)) $(ARGS)

# The wheel's dependencies are reused, and flex itself builds quickly and checks for overflow.
test-rust: $(VENV)/flex.done
	$(CARGO_TEST) --package tynx-backend-flex \
	    $(addprefix --config=profile.release.package.tynx-backend-flex.,$(QUICK_BUILD)) $(ARGS)

test-models: $(PEERS)/tynx.done
	$(PEERS)/$(SCRIPTS)/python -m pytest tests/models $(ARGS)

test-libraries-light: $(LIBRARIES)/tynx.done
	$(LIBRARIES)/$(SCRIPTS)/python -m pytest tests/libraries -k "not heavy and not torch" $(ARGS)

# The older packages that lie over the peers' lack the pytest plugins that those declare.
test-libraries: $(LIBRARIES)/torch.done
	$(LIBRARIES)/$(SCRIPTS)/python -m pytest tests/libraries -k "not torch" $(ARGS)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LIBRARIES_WITH_TORCH) -m pytest \
	    tests/libraries/test_programs.py -k torch $(ARGS)

test-wgpu: $(VENV)/test.done $(VENV)/wgpu.done
	$(CARGO_TEST) --package tynx-backend-wgpu
	$(BIN)/python -m pytest tests/wgpu $(ARGS)

test-burn test-install: test-%: $(VENV)/test.done
	$(BIN)/python -m pytest tests/$* $(ARGS)

# The lowest versions that tynx-core declares, put ahead of the environment's own.
test-oldest: $(VENV)/test.done
	$(PIP) --upgrade --no-deps --target $(VENV)/oldest numpy==1.26.0 pluggy==1.5.0 safetensors==0.4.0 \
	    ml_dtypes==0.5.4
	PYTHONPATH=$(VENV)/oldest $(BIN)/python -m pytest tests/tensor/test_tensor_behaviour.py \
	    tests/tensor/test_against_numpy.py tests/core/test_autograd.py \
	    tests/tensor/test_script_idioms.py tests/training/test_pytorch_files.py \
	    tests/training/test_saving.py tests/training/test_data_loading.py $(ARGS)

test-newest: $(NEWEST)/tynx.done
	$(NEWEST)/$(SCRIPTS)/python $(PYTEST) $(addprefix --ignore=tests/,$(ELSEWHERE)) $(ARGS)

test-neon: $(VENV)/dist.done
	$(IN_VENV) tests/flex/neon.sh

test-windows: $(VENV)/tools.done
	$(IN_VENV) tests/install/windows.sh

check-targets:
	rustup target add $(TARGETS)
	PYO3_NO_PYTHON=1 cargo clippy --release --locked $(addprefix --target=,$(TARGETS)) \
	    $(addprefix --package=tynx-backend-,$(BACKENDS)) -- -D warnings

lint: $(VENV)/lint.done
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN))/python cargo clippy --release --locked --workspace --all-targets -- -D warnings

docs: $(VENV)/docs.done
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

bench: $(PEERS)/tynx.done
	$(PEERS)/$(SCRIPTS)/python -m benchmarks $(ARGS)

bench-libraries: $(LIBRARIES)/torch.done
	$(LIBRARIES)/$(SCRIPTS)/python -m benchmarks.libraries faster-whisper-vad piper fastembed 'kokoro*' $(ARGS)
	$(LIBRARIES_WITH_TORCH) -m benchmarks.libraries silero-vad 'optimum-*' sentence-transformers $(ARGS)

dist: $(VENV)/dist.done
	rm -rf dist
	for package in . tynx-core tynx-onnx tynx-rl; do \
	    TYNX_RELEASE=1 $(BIN)/python -m build --no-isolation --outdir dist $$package || exit; done
	for backend in $(BACKENDS); do \
	    $(BIN)/maturin sdist -m tynx-backend-$$backend/Cargo.toml --out dist || exit; done
ifeq ($(shell uname),Linux)
	for backend in $(BACKENDS); do for arch in $(ARCHES); do \
	    $(IN_VENV) tools/manylinux-wheel tynx-backend-$$backend $$arch dist || exit; done; done
else
	for backend in $(BACKENDS); do $(BIN)/maturin build --release --locked -i $(BIN)/python \
	    -m tynx-backend-$$backend/Cargo.toml --out dist || exit; done
endif

clean:
	rm -rf $(VENV) $(PEERS) $(LIBRARIES) $(NEWEST) dist out

$(VENV)/tools.done: requirements/build.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements/build.txt
	touch $@

$(VENV)/python.done: $(VENV)/tools.done $(MANIFESTS)
	$(PIP) --no-build-isolation $(EDITABLE)
	touch $@

$(VENV)/flex.done: $(call sources,tynx-backend-flex)
$(VENV)/wgpu.done: $(call sources,tynx-backend-wgpu)
$(VENV)/flex.done $(VENV)/wgpu.done: $(VENV)/%.done: | $(VENV)/python.done
	rm -f $(call wheel,$*)
	$(BIN)/maturin build --release --locked -i $(BIN)/python -m tynx-backend-$*/Cargo.toml \
	    --out $(VENV)/wheels
	$(PIP) --no-deps --force-reinstall $(call wheel,$*)
	touch $@

$(VENV)/demo.done: $(VENV)/python.done $(VENV)/flex.done
	$(PIP) scikit-learn
	touch $@

$(VENV)/test.done: $(VENV)/python.done $(VENV)/flex.done requirements/test.txt
	$(PIP) -r requirements/test.txt
	touch $@

$(VENV)/lint.done: $(VENV)/test.done requirements/lint.txt
	$(PIP) -r requirements/lint.txt
	touch $@

$(VENV)/dist.done: $(VENV)/tools.done
$(VENV)/docs.done: $(VENV)/python.done
$(VENV)/dist.done $(VENV)/docs.done: $(VENV)/%.done: requirements/%.txt
	$(PIP) -r $<
	touch $@

# The environments beside $(VENV). Each gets a Python, then its requirements and tynx.

$(LIBRARIES)/python.done:
	$(PYTHON) -m venv $(@D)
	touch $@

$(NEWEST)/python.done:
	rm -rf $(@D)
ifdef MICROMAMBA
	$(CONDA) python=$(NEWEST_PYTHON)
else
	python$(NEWEST_PYTHON) -m venv $(@D)
endif
	touch $@

# conda-forge's PyTorch is CPU-only and small. PyPI's Linux build is several gigabytes.
$(PEERS)/torch.done:
	rm -rf $(@D)
ifdef MICROMAMBA
	$(CONDA) python=3.11 pytorch-cpu=2.13
else
	$(PYTHON) -m venv $(@D)
	$(ITS_PIP) "torch==2.13.*"
endif
	touch $@

$(LIBRARIES)/tynx.done: $(LIBRARIES)/python.done requirements/libraries.txt
$(NEWEST)/tynx.done: $(NEWEST)/python.done requirements/test.txt
$(PEERS)/tynx.done: $(PEERS)/torch.done requirements/test.txt requirements/models.txt
$(LIBRARIES)/tynx.done $(NEWEST)/tynx.done $(PEERS)/tynx.done: $(VENV)/flex.done $(MANIFESTS)
	$(ITS_PIP) $(addprefix -r ,$(filter %.txt,$^)) $(EDITABLE)
	$(ITS_PIP) --no-deps --force-reinstall $(call wheel,flex)
	touch $@

$(LIBRARIES)/torch.done: requirements/libraries-torch.txt $(LIBRARIES)/tynx.done $(PEERS)/tynx.done
	$(PEERS)/$(SCRIPTS)/python -m pip install --quiet --no-deps --upgrade --target $(@D)/over-torch -r $<
	touch $@
