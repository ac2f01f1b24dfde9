# Every target but gpu-check works in .venv, which it sets up when it must.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
IN_VENV := PATH="$(VENV)/bin:$$PATH"
NATIVE_SOURCES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')
MEASURE := $(IN_VENV) python -m benchmarks --device cpu --out benchmarks/results/cpu.json
AVX2 := ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
OPERATORS := deform_conv2d ms_deform_attn dual_axial_attention channel_attention

.PHONY: run test test-readme test-installs test-platforms test-versions lint typecheck format
.PHONY: build wheel benchmark host-cost gpu-check gpu-rehearsal

run: build
	$(IN_VENV) python -m unihead_ops
	$(IN_VENV) python -m benchmarks.demo

test: build
	$(IN_VENV) pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

# The README's commands and example, in a fresh clone and environment.
test-readme: .venv/installed
	$(IN_VENV) pytest -m slow tests/installs/test_readme.py

# The wheel, the sdist, and a git URL with no compiler, each in a fresh environment.
test-installs: .venv/installed
	$(IN_VENV) pytest -m slow tests/installs/test_packages.py $(PYTEST_FLAGS)

# aarch64 under QEMU, Windows under Wine, and a build for Apple silicon.
test-platforms: .venv/installed
	$(IN_VENV) pip install --quiet uv "$$($(IN_VENV) python -c 'import build_backend as b; print(b.ZIG_WHEEL)')"
	$(IN_VENV) pytest -m slow tests/installs/test_platforms.py $(PYTEST_FLAGS)

# The oldest and newest Python and torch, and every dependency at its lower bound.
test-versions: .venv/installed
	$(IN_VENV) pip install --quiet uv
	$(IN_VENV) .ci/versions -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

lint: typecheck
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(IN_VENV) PYTHONPATH=build/packages lint-imports

typecheck: .venv/installed build/packages/unihead_models
	$(IN_VENV) mypy

format: .venv/installed
	$(IN_VENV) ruff check --fix-only .
	$(IN_VENV) ruff format .
	$(IN_VENV) clang-format -i $(NATIVE_SOURCES)

# Compiles what has changed, in place.
build: .venv/installed
	$(IN_VENV) python setup.py --quiet build_ext --inplace

# A manylinux wheel in dist/, with every kernel. It is built from the sdist, which checks that too.
wheel: .venv/installed
	rm -rf build/unrepaired
	$(IN_VENV) UNIHEAD_CUDA=$${UNIHEAD_CUDA:-1} python -m build --outdir build/unrepaired
	$(IN_VENV) auditwheel repair --wheel-dir dist build/unrepaired/*.whl

benchmark: build
	$(MEASURE) $(OPERATORS) tower modules parts pipeline
	$(MEASURE) detectors drop_in --match '^(?!.*deployed)'
	$(MEASURE) detectors --match deployed --random 0 --compiled
	$(MEASURE) deform_conv2d --match pyramid --random 0 --dtype bfloat16
	$(AVX2) $(MEASURE) $(OPERATORS) tower
	$(AVX2) $(MEASURE) detectors --match 'GFL|deployed' --random 0
	$(IN_VENV) python -m benchmarks.document

# Needs a CUDA toolkit and no card. ARGS can name workloads, --out and --budget.
host-cost: build
	$(IN_VENV) python -m tests.null_gpu -m benchmarks.host_cost $(ARGS)

# Offline, with the machine's own Python and torch. ARGS can name runs or stages, and --out.
gpu-check: build/packages/unihead_models
	PYTHONPATH="$(CURDIR)/build/packages:$$PYTHONPATH" \
	  $(PYTHON) -m benchmarks.gpu_check $(ARGS)

# The same stages on the null GPU. It has longer, since it may have few cores to compile on.
gpu-rehearsal: build
	$(IN_VENV) python -m tests.null_gpu -m benchmarks.gpu_check --seconds 7200 $(ARGS)

# Without build isolation, `make build` goes on from this build and does not repeat it.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(IN_VENV) pip install --quiet --upgrade pip 'setuptools>=77' cmake ninja pybind11
	$(IN_VENV) python build_backend.py | $(IN_VENV) xargs -r pip install --quiet
	$(IN_VENV) pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

# models/ under its import name, for tools that read the source without installing it.
build/packages/unihead_models:
	mkdir -p $(@D)
	ln -s ../../models $@
