# Each target creates the virtual environment and installs what it needs into it.
# Choose another interpreter or place with: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
TESTS ?= tests
BIN = $(abspath $(VENV))/bin
INSTALL = "$(BIN)/python" -m pip install --disable-pip-version-check --quiet
INSTALL_MODELS = $(INSTALL) --no-deps --requirement tests/models.txt
# The environment goes on PATH for the tests that start mpiexec.
PYTEST = PATH="$(BIN):$$PATH" "$(BIN)/python" -m pytest -n $(JOBS) --dist loadfile $(TESTS)

# `test-floors` and `test-newest` have environments of their own.
FLOORS_VENV ?= .venv-floors
NEWEST_VENV ?= .venv-newest
NEWEST_PYTHON ?= python3.12

.PHONY: demo test test-floors test-newest lint bench cortex-m4 cortex-m4-tools

demo: $(VENV)/.installed-core
	ODIN="backend=numpy,device=cpu" "$(BIN)/python" examples/char_rnn.py

# With the versions that pip picks. The bytecode is for the many tests that start a process.
test: lint
	"$(BIN)/python" -m compileall -q odin
	$(PYTEST)

# With the oldest versions that pyproject.toml allows. Use the oldest Python too.
test-floors: override VENV = $(FLOORS_VENV)
test-floors: $(FLOORS_VENV)/.installed-floors
	$(PYTEST)

# With the newest JAX, PyTensor and NumPy, which need Python 3.12 or newer. Each run upgrades them.
test-newest: override VENV = $(NEWEST_VENV)
test-newest: $(NEWEST_VENV)/.created
	$(INSTALL) --upgrade --upgrade-strategy eager --editable ".[all,dev]"
	$(INSTALL_MODELS)
	$(PYTEST)

lint: $(VENV)/.installed-dev
	"$(BIN)/python" -m ruff check .
	"$(BIN)/python" -m ruff format --check .
	"$(BIN)/python" -m mypy odin

bench: $(VENV)/.installed-bench
	"$(BIN)/python" -m benchmarks

# Build the noise suppressor for a Cortex-M4, and run it in QEMU. For a model of your own, try:
# make cortex-m4 MODEL=model.safetensors OPTIONS="--shape x=1,1,8 --int8"
cortex-m4: cortex-m4-tools
	"$(BIN)/python" examples/cortex_m4/run.py "$(MODEL)" $(OPTIONS)

cortex-m4-tools: $(VENV)/.installed-core
	@"$(BIN)/python" examples/cortex_m4/run.py

ifndef MODEL
SPEECH ?= /usr/share/asterisk/sounds
MODEL = build/denoised/denoise.odin
HOP = $(shell awk '/INPUT0_SIZE/ {print $$3}' build/denoised/denoise.h)
OPTIONS = --shape x=1,$(HOP) --input x=build/denoised/noisy.wav --flash 200000
cortex-m4: $(MODEL)
$(MODEL): examples/denoise.py | cortex-m4-tools
	@test -d "$(SPEECH)" || { echo "This needs WAV files of speech. On Debian: apt install asterisk-core-sounds-en-wav. Or try: make cortex-m4 SPEECH=folder"; exit 1; }
	$(INSTALL) --editable ".[plot]" soundfile
	"$(BIN)/python" examples/denoise.py "$(SPEECH)" --out "$(@D)"

.DELETE_ON_ERROR:
endif

# Stamp files, so that nothing is installed again until pyproject.toml changes.
$(VENV)/.created $(FLOORS_VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ODIN needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv "$(@D)"
	@touch "$@"

$(NEWEST_VENV)/.created:
	@$(NEWEST_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { echo "This needs Python 3.12 or newer. Try: make test-newest NEWEST_PYTHON=/path/to/python3.12"; exit 1; }
	$(NEWEST_PYTHON) -m venv "$(@D)"
	@touch "$@"

$(VENV)/.installed-core: pyproject.toml | $(VENV)/.created
	$(INSTALL) --editable .
	@touch "$@"

$(VENV)/.installed-dev: pyproject.toml tests/models.txt | $(VENV)/.created
	$(INSTALL) --editable ".[all,dev]"
	$(INSTALL_MODELS)
	@touch "$@" "$(VENV)/.installed-core"

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(INSTALL) --editable ".[all,dev,bench]"
	@touch "$@"

$(FLOORS_VENV)/.installed-floors: pyproject.toml tests/models.txt .ci/floors.py | $(FLOORS_VENV)/.created
	"$(BIN)/python" .ci/floors.py > "$(@D)/floors.txt"
	$(INSTALL) --constraint "$(@D)/floors.txt" --editable ".[all,dev]"
	$(INSTALL_MODELS)
	@touch "$@"
