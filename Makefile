PYTHON ?= python3
BIN := .venv/bin
COMPOSE = docker compose --file docker/compose.yaml $(if $(filter cuda,$(DEVICE)),--file docker/compose.cuda.yaml)

.PHONY: run test lint up down

run: .venv/.run
	$(BIN)/kvkeep serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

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

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/.run
