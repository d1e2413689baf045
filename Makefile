PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: install demo test lint format clean

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt setuptools pybind11 cmake ninja --upgrade
	THESIS_EXT_CUDA=0 $(VENV)/bin/pip install --quiet -c constraints.txt --no-build-isolation --editable '.[dev]'
	touch $@

# Ninja rebuilds only what changed.
install: $(VENV)/installed
	CMAKE_ARGS="-DTX_WERROR=ON $(CMAKE_ARGS)" $(VENV)/bin/python setup.py --quiet build_ext --inplace

demo: install
	$(VENV)/bin/thesis-ext demo

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

test: lint
	$(VENV)/bin/pytest

format: install
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist thesis_ext/*.so
