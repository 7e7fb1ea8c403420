# Each target makes the environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
MODEL ?= EleutherAI/pythia-14m
VENV := .venv
OLDEST := .venv-oldest
OPTIMIZERS := .venv-optimizers
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: test lint test-newest test-oldest demo soak sweep bench

test: lint test-newest test-oldest

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-newest: $(VENV)/ready
	$(VENV)/bin/python -m pytest -q -n 2 --dist worksteal

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python -m pytest -q -n 2 --dist worksteal -m core

demo: $(VENV)/ready
	$(VENV)/bin/python examples/demo.py --model $(MODEL)

bench: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks $(ARGS)

soak: $(VENV)/ready
	$(VENV)/bin/python -m tests.soak --kills 200

sweep: $(VENV)/ready $(OPTIMIZERS)/ready
	$(VENV)/bin/python -m tests.sweeps.architectures
	PYTHONPATH=$(OPTIMIZERS) $(VENV)/bin/python -m tests.sweeps.options

$(VENV)/ready: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q '$(TORCH)'
	$(VENV)/bin/pip install -q -e '.[dev]'
	$(VENV)/bin/python -m tests.support.preload
	touch $@

# The oldest transformers and accelerate, in front of everything else in the main environment.
$(OLDEST)/ready: $(VENV)/ready
	$(PYTHON) -m venv $(OLDEST)
	$(VENV)/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> $$($(OLDEST)/bin/python -c "import site; print(site.getsitepackages()[0])")/main.pth
	$(OLDEST)/bin/pip install -q --no-warn-conflicts 'transformers==4.57.*' 'accelerate==1.10.1' 'datasets<5' 'peft<0.19'
	touch $@

# The optimizers that TrainingArguments can name. They stay apart, because PEFT and transformers import them if they can.
$(OPTIMIZERS)/ready: $(VENV)/ready
	$(VENV)/bin/pip install -q --no-deps --upgrade --target $(OPTIMIZERS) \
		apollo-torch bitsandbytes galore-torch grokadamw lomo-optim tensorly torch-optimi torchao
	touch $@
