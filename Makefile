PYTHON ?= python3
BIN := .venv/bin
COMPOSE = docker compose --file docker/compose.yaml $(if $(filter cuda,$(DEVICE)),--file docker/compose.cuda.yaml)
# TORCH=cpu takes torch's build without CUDA.
INSTALL_TORCH = $(if $(TORCH),$(BIN)/pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/$(TORCH) torch)
# Torch's idle threads must sleep, or they take the cores from the other worker.
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: run test quick lint up down

run: .venv/.run
	$(BIN)/kvkeep serve $(ARGS)

test: .venv/.dev
	$(PYTEST) $(ARGS)

quick: .venv/.dev
	$(PYTEST) -m 'not slow and not long' $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

up:
	$(COMPOSE) up --build --detach --wait
	@echo "Playground  http://127.0.0.1:$${KVKEEP_PORT:-8000}"
	@echo "Dashboard   http://127.0.0.1:$${GRAFANA_PORT:-3000}"
	@echo "Prometheus  http://127.0.0.1:$${PROMETHEUS_PORT:-9090}"

down:
	$(COMPOSE) down

# The check comes first, so that too old a Python leaves no .venv behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvkeep needs Python 3.11 or later: add PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install --constraint constraints.txt --editable '.[meaning]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL_TORCH)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.run
