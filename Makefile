PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
NATIVE := CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: build

build:
	flock /tmp/kvell-build.lock $(PIP) install -q --no-deps --no-build-isolation -Cbuild-dir=build/release -e .
