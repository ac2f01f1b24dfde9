BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: build typecheck

build:
	mkdir -p build
	flock build/.lock python setup.py --quiet build_ext --inplace

typecheck:
	mypy
