PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test lint gpu-test gpu-bench

demo: .venv/.installed
	$(BIN)/cgen run "Is it raining in Shanghai?" --tools docs/weather.json

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These two install nothing: they run the checkout on the Python that has the machine's own torch.
FROM_CHECKOUT = PYTHONPATH="$(CURDIR):$(CURDIR)/grammars:$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
# Most of the tests' time goes to compiling, which pytest-xdist spreads. Each worker takes up to 15 GB of the card.
WORKERS = $(shell $(PYTHON) -c "import xdist" 2>/dev/null && echo --numprocesses=4)

gpu-test:
	$(FROM_CHECKOUT) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(FROM_CHECKOUT) -m pytest $(WORKERS) --noconftest tests/test_cgen/model/test_families.py \
		$(patsubst %,tests/test_kernels/test_cuda_%.py,engine sample values)

gpu-bench:
	$(FROM_CHECKOUT) -m bench.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/.installed
