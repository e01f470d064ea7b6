PYTHON ?=
PORT ?= 8000
JOBS ?= 2

BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test gpu lint docs openapi pins

install: $(INSTALLED)

run: install
	$(BIN)/stretchmap demo --port $(PORT)

# One BLAS thread per test process: more would only fight over the same cores.
test: install
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 VECLIB_MAXIMUM_THREADS=1 \
	  $(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# On a machine with a GPU. Without one that works, the first line fails, so nothing passes by being skipped.
gpu: install
	STRETCHMAP_DEVICE=cuda $(BIN)/stretchmap doctor
	$(MAKE) test ARGS='tests/core tests/worker/accelerators'
	$(BIN)/python -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What is generated from the declarations. A test fails when it is out of date.
docs: install
	$(BIN)/python -m stretchmap.api.openapi > openapi/openapi.json
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python -m stretchmap_core.models.onnx.table docs/reference/operators.md

# The name that 0.1.0 had for it.
openapi: docs

# Records the versions now in .venv. A build tag such as +cpu is dropped, since only some indexes have it.
pins:
	$(BIN)/python -m pip freeze --all --exclude pip --exclude-editable > .venv/frozen.txt
	{ echo '# The versions that `make install` uses. `make pins` writes this file.'; \
	  sed 's/+.*//' .venv/frozen.txt; } > constraints.txt

# torch goes in first and alone, so that no other package's range decides which build of it is fetched.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt torch
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# pip is the last thing that venv creates, so a half-made environment is made again.
$(BIN)/pip:
	@for python in $(or $(PYTHON),python3 python3.13 python3.12 python3.11); do \
	  if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
	    echo "$$python -m venv .venv"; exec "$$python" -m venv .venv; \
	  fi; \
	done; \
	echo 'Stretchmap needs Python 3.11 or newer. Install it, or name it: make PYTHON=/path/to/python' >&2; exit 1
