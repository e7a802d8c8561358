# Every target does its own set-up. docs/contributing.md describes them.

PYTHON ?= python3
export TYNX_CACHE ?= $(HOME)/.cache/tynx
export CARGO_TARGET_DIR ?= $(TYNX_CACHE)/target

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# PyTorch gets an environment of its own, so that nothing else can come to depend on it.
PEERS := .venv-peers

PYTHON_PACKAGES := tynx-core tynx-onnx tynx-rl examples/tynx-backend-numpy
EDITABLE := $(addprefix -e ,$(PYTHON_PACKAGES))
MANIFESTS := $(addsuffix /pyproject.toml,$(PYTHON_PACKAGES))
sources = Cargo.toml Cargo.lock $(shell find tynx-burn $(1) -type f -not -name '*.pyc')
wheel = $(VENV)/wheels/tynx_backend_$(1)-*.whl
# These have targets of their own, because they need more than `make test` may.
ELSEWHERE := models wgpu burn install

.PHONY: demo test test-models test-wgpu test-burn test-install test-oldest test-neon lint bench dist clean

demo: $(VENV)/demo.done
	$(BIN)/python examples/finetune_digits.py --output out/digits-tuned.onnx

test: $(VENV)/test.done
	$(BIN)/python -m pytest $(addprefix --ignore=tests/,$(ELSEWHERE)) $(ARGS)

test-models: $(PEERS)/tynx.done
	$(PEERS)/bin/python -m pytest tests/models $(ARGS)

test-wgpu: $(VENV)/test.done $(VENV)/wgpu.done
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

test-neon: $(VENV)/tools.done
	tests/flex/neon.sh

lint: $(VENV)/lint.done
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN))/python cargo clippy --release --locked --workspace --all-targets -- -D warnings

bench: $(PEERS)/tynx.done
	$(PEERS)/bin/python -m benchmarks $(ARGS)

dist: $(VENV)/tools.done
	rm -rf dist
	for package in . tynx-core tynx-onnx tynx-rl; do \
	    TYNX_RELEASE=1 $(BIN)/python -m build --no-isolation --outdir dist $$package || exit; done
	for package in tynx-backend-flex tynx-backend-wgpu; do \
	    $(BIN)/maturin sdist -m $$package/Cargo.toml --out dist && \
	    $(BIN)/maturin build --release --locked -i $(BIN)/python -m $$package/Cargo.toml --out dist \
	    || exit; done

clean:
	rm -rf $(VENV) $(PEERS) dist out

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

# conda-forge's PyTorch is CPU-only and small. PyPI's Linux build is several gigabytes.
$(PEERS)/torch.done:
	rm -rf $(PEERS)
	if command -v micromamba >/dev/null; then \
	    micromamba create --yes --quiet --prefix $(abspath $(PEERS)) --channel conda-forge \
	        python=3.11 pip pytorch-cpu=2.13; \
	else $(PYTHON) -m venv $(PEERS) && $(PEERS)/bin/python -m pip install --quiet torch==2.13.*; fi
	touch $@

$(PEERS)/tynx.done: $(PEERS)/torch.done $(VENV)/flex.done $(MANIFESTS) $(wildcard requirements/*.txt)
	$(PEERS)/bin/python -m pip install --quiet -r requirements/test.txt -r requirements/models.txt $(EDITABLE)
	$(PEERS)/bin/python -m pip install --quiet --no-deps --force-reinstall $(call wheel,flex)
	touch $@
