PYTHON ?= python3
BIN := .venv/bin
GL_PACKAGES := libegl1 libgl1 libegl-mesa0 libgl1-mesa-dri
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint setup gl lock

demo: setup
	$(BIN)/wmaudit audit tdmpc2-walker-walk --preset quick
	$(BIN)/wmaudit audit draganything-small --preset quick

# Idle threads must sleep, or they would spin on the core that the other process needs.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: gl .venv/.installed

.venv/.installed: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# MuJoCo's software renderer. On a system without apt, `wmaudit doctor` says what is missing.
gl:
	@if command -v apt-get >/dev/null && ! dpkg --status $(GL_PACKAGES) >/dev/null 2>&1; then \
		$(SUDO) apt-get update -qq && \
		$(SUDO) apt-get install -qq --yes --no-install-recommends $(GL_PACKAGES); \
	fi

# Pins what .venv holds. Local version tags such as +cpu go, so that one file serves CUDA too.
lock:
	$(BIN)/pip freeze --exclude wmaudit | sed 's/+[a-z0-9.]*$$//' > requirements.lock
