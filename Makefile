PYTHON ?= python3

.PHONY: run test test-huge bench

run: .venv-run/.installed
	.venv-run/bin/roundonce demo $(if $(TEXT_FILE),"$$TEXT_FILE")

test: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest --numprocesses=auto --maxprocesses=4

test-huge: .venv/.installed
	.venv/bin/pytest -m huge

bench: .venv/.installed
	.venv/bin/roundonce bench

.venv-run/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-run
	.venv-run/bin/pip install --quiet --editable .
	touch $@

.venv/.installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable . --requirement requirements-dev.txt
	touch $@
