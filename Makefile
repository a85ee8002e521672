PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests marked `ray` go to one of the two processes, and the rest to whichever is free.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --durations 20
OLDEST_RAY := $(shell sed -n 's/.*"ray\[data\]>=\([0-9.]*\)".*/\1/p' pyproject.toml)

# Without cached bytecode, every Ray worker compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dev test test-full test-oldest-ray soak simulate lint benchmark docs constraints

demo: .venv/.demo
	$(BIN)/shardwork run configs/demo.yaml
	@$(BIN)/python demo/show.py out/demo

dev: .venv/.dev

test: .venv/.dev
	$(PYTEST) -m "not slow" $(ARGS)

test-full: .venv/.dev
	$(PYTEST) $(ARGS)
	$(MAKE) test-oldest-ray

soak: .venv/.dev
	SHARDWORK_SOAK_KILLS=200 $(BIN)/python -m pytest --capture no tests/test_soak.py $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation $(ARGS)

# A test fails if the driver, a worker or the `ray` command has another Ray than SHARDWORK_TEST_RAY.
# Status 5 means that ARGS selects no Ray test.
test-oldest-ray: .venv/.dev .tools/ray-$(OLDEST_RAY)/.made
	PYTHONPATH="$(CURDIR)/.tools/ray-$(OLDEST_RAY)$${PYTHONPATH:+:$$PYTHONPATH}" SHARDWORK_TEST_RAY=$(OLDEST_RAY) \
		$(BIN)/python -m pytest --durations 20 -m ray $(ARGS) || $(if $(ARGS),[ $$? = 5 ],false)

# mypy and import-linter cannot follow the package mapping, so they get a tree of links.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf .typing && mkdir -p .typing/shardwork
	@cd .typing/shardwork && ln -s ../../shardwork/*.py ../../jobs ../../inference ../../connectors .
	cd .typing && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.mypy_cache -p shardwork
	cd .typing && ../$(BIN)/python ../tests/support/typing_probe.py
	cd .typing && ../$(BIN)/lint-imports ../pyproject.toml --no-cache --no-logo

benchmark: .venv/.dev
	$(INSTALL) --editable ".[benchmark]"
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/.dev
	$(BIN)/python docs/generate.py

constraints:
	rm -rf build/pins && $(PYTHON) -m venv build/pins
	build/pins/bin/python -m pip install --quiet ".[torch,s3,gcs,serve,cluster,pipelines,dev,benchmark]" $(shell grep '^torch==' constraints.txt)
	build/pins/bin/python -m pip freeze --exclude shardwork | sed 's/+cpu$$//' > constraints.txt

.tools/ray-%/.made: | .venv/.made
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) ray==$*
	@touch $@

.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardwork needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@touch $@

.venv/.demo: pyproject.toml constraints.txt | .venv/.made
	@echo "Installing into .venv. This takes a few minutes the first time."
	$(INSTALL) --editable ".[torch]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/.made
	@echo "Installing into .venv. This takes a few minutes the first time."
	$(INSTALL) --editable ".[torch,s3,gcs,serve,cluster,pipelines,dev]"
	@touch $@ .venv/.demo
