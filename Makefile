# Each target creates the virtual environment and installs what it needs into it.
# Choose another interpreter or place with: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --quiet --editable

.PHONY: demo test lint bench

demo: $(VENV)/.installed-core
	ODIN="backend=numpy,device=cpu" "$(BIN)/python" examples/char_rnn.py

# The environment goes on PATH for the tests that start mpiexec.
test: lint
	PATH="$(BIN):$$PATH" "$(BIN)/python" -m pytest -n $(JOBS) --dist loadfile

lint: $(VENV)/.installed-dev
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy odin

bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m benchmarks

# Stamp files, so that nothing is installed again until pyproject.toml changes.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ODIN needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(VENV)"
	@touch "$@"

$(VENV)/.installed-core: pyproject.toml | $(VENV)/.created
	$(INSTALL) .
	@touch "$@"

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.created
	$(INSTALL) ".[all,dev]"
	@touch "$@" "$(VENV)/.installed-core"

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(INSTALL) ".[all,dev,bench]"
	@touch "$@"
