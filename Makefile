PYTHON ?= python3
# `make demo TORCH=cpu` takes PyTorch's CPU build, without the 2.7 GB of CUDA libraries.
TORCH ?=

PIP := .venv/bin/python -m pip install --constraint constraints.txt
# Three workers on two cores, since many tests wait for a broker.
PYTEST := PATH="$$PWD/.venv/bin:$$PATH" .venv/bin/pytest --numprocesses 3 --dist worksteal
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 15))'
# Fails if .venv has lost its Python or its pip, has too old a Python, or was made in another folder.
VENV_WORKS := .venv/bin/python $(IS_NEW_ENOUGH) && .venv/bin/pip --version | grep -qF "$$(cd .venv && pwd -P)/"

.PHONY: demo test check lint reference bench rabbitmq without-torch broken
.DELETE_ON_ERROR:

demo: .venv/installed-report
	.venv/bin/shufflefl simulate

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile the package again.
test: lint rabbitmq .venv/installed-oracle
	.venv/bin/python -m compileall -q shufflefl_mq
	$(PYTEST) --durations 5

check: lint .venv/installed-oracle
	$(PYTEST) -m 'not slow'

lint: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

reference: .venv/installed-dev
	.venv/bin/python docs/reference/generate.py

bench: .venv/installed-report rabbitmq
	$(PIP) uv
	.venv/bin/python -m benchmarks.speed

rabbitmq:
	sh deploy/install-rabbitmq.sh

# For the operator of a shuffler or a co-shuffler.
without-torch: .venv/pyvenv.cfg
	.venv/bin/python deploy/requirements.py > .venv/without-torch.txt
	$(PIP) --requirement .venv/without-torch.txt
	$(PIP) --no-deps --editable .

# The tests' oracle. It declares dm-tree, which has no build for Python 3.15, but imports without it.
.venv/installed-oracle: .venv/installed-dev
	$(PIP) --no-deps dp-accounting
	touch $@

# The name's last word is the extra to install. An install that was cut short goes on at the next make.
# `dev` includes `report`, so the test of `make demo` does not install the package again under the other tests.
.venv/installed-%: .venv/pyvenv.cfg pyproject.toml constraints.txt
ifeq ($(TORCH),cpu)
	$(PIP) uv
	.venv/bin/uv pip install --python .venv --torch-backend cpu --constraint constraints.txt torch
else
	@echo "Installing into .venv. On Linux, torch brings about 2.7 GB of CUDA libraries; TORCH=cpu leaves them out."
endif
	$(PIP) --editable '.[$*]'
	touch $@ .venv/installed-report

.venv/pyvenv.cfg: $(shell { $(VENV_WORKS); } 2>/dev/null || echo broken)
	@echo "Making a new .venv."
	rm -rf .venv/bin .venv/lib .venv/lib64 .venv/installed-*
	@$(PYTHON) $(IS_NEW_ENOUGH) || { echo "This needs Python 3.15 or later. Name one: make PYTHON=python3.15" >&2; exit 1; }
	$(PYTHON) -m venv .venv
