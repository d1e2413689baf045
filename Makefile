PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
STUDIES = benchmarks/test_convergence.py benchmarks/test_surface.py
AVX512 = $(shell grep -m1 -ow avx512vl /proc/cpuinfo 2>/dev/null)

# `make install` and `make demo` build the CUDA kernels for this machine's GPUs alone, and not at all if it has none.
GPUS := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*'))
BUILD = THESIS_EXT_CUDA=$${THESIS_EXT_CUDA-$(if $(GPUS),,0)} TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST-$(GPUS)}" \
	CMAKE_ARGS="-DTX_WERROR=OFF -DTX_SHIM=OFF -DTX_SANITIZE=OFF $(CMAKE_ARGS)"
# `make test` builds them wherever there is an nvcc, for the oldest GPU too, and fails on any warning or register spill.
# `make check-installs` does that for all the others.
test: BUILD = TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST-7.5 $(GPUS)}" \
	CMAKE_ARGS="-DTX_WERROR=ON -DTX_SHIM=ON -DTX_SANITIZE=ON $(CMAKE_ARGS)"

.PHONY: install demo docs test rehearsal bench studies lint format clean gpu-check check-installs

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt setuptools pybind11 cmake ninja --upgrade
	$(BUILD) $(VENV)/bin/pip install --quiet -c constraints.txt --no-build-isolation --editable '.[dev]'
	touch $@

# Ninja rebuilds only what changed.
install: $(VENV)/installed
	$(BUILD) $(VENV)/bin/python setup.py --quiet build_ext --inplace

demo: install
	$(VENV)/bin/thesis-ext demo

# The site is build/site/index.html. A broken link, or a docstring that contradicts its signature, fails the build.
docs: $(VENV)/installed
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build --strict

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

rehearsal: install
	$(VENV)/bin/python -m tools.gpu_check --rehearse --brief --report build/rehearsal.json

# The workers share the cores, so their threads must not spin while they wait.
test: install
	$(MAKE) --jobs=2 --assume-old=install rehearsal lint docs
	OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q -p no:benchmark -n auto --maxprocesses=4 --dist=worksteal
	$(VENV)/bin/python tools/check_kernels.py

# These two use the Python at hand, and need no `make install`.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(if $(REHEARSE),--rehearse) $(if $(REPORT),--report "$(REPORT)")

check-installs:
	$(PYTHON) tools/check_installs.py $(CHECKS)

bench: install
	$(VENV)/bin/pip install --quiet -c constraints.txt jax optimistix
	$(VENV)/bin/pytest benchmarks $(STUDIES:%=--ignore=%) --benchmark-quiet --benchmark-json=build/benchmarks.json
	$(if $(AVX512),THESIS_EXT_ISA=avx2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 $(VENV)/bin/pytest \
		benchmarks/test_problems.py -k "test_batch and (thesis- or vae-)" --benchmark-quiet --benchmark-json=build/avx2.json)
	$(VENV)/bin/python -m benchmarks.report bench build/benchmarks.json $(if $(AVX512),build/avx2.json)

studies: install
	$(VENV)/bin/pytest $(STUDIES) --benchmark-quiet --benchmark-json=build/studies.json
	$(VENV)/bin/python -m benchmarks.report studies build/studies.json

format: install
	$(VENV)/bin/ruff check --fix .
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf build dist thesis_ext/*.so
