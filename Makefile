# Each target but test-gpu makes the environment that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
MODEL ?= EleutherAI/pythia-14m
VENV := .venv
OLDEST := .venv-oldest
LOWBIT := .venv-lowbit
OPTIMIZERS := .venv-optimizers
USERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

# pip would spend minutes compiling every module to bytecode. Python compiles those that are used, and keeps the result.
INSTALL := install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest -q -n 2 --dist worksteal --durations 10

.PHONY: test test-fast test-newest test-slow test-oldest test-lowbit test-gpu lint demo soak sweep bench

test: $(VENV)/tools
	$(MAKE) -j 2 $(VENV)/ready lint $(OLDEST)/ready $(LOWBIT)/ready
	$(MAKE) test-newest test-oldest test-lowbit

test-fast: $(VENV)/ready
	$(VENV)/bin/python $(PYTEST) -m "smoke or not (training or integration)"

test-newest: $(VENV)/ready
	$(VENV)/bin/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/ready
	$(VENV)/bin/python $(PYTEST) -m slow

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/python $(PYTEST) -m "core and not slow"

test-lowbit: $(VENV)/ready $(LOWBIT)/ready
	PYTHONPATH=$(LOWBIT) $(VENV)/bin/python $(PYTEST) tests/quantization

# It installs nothing, and uses the Python that you train with.
test-gpu:
	PATH="$(USERS_PATH)" $(PYTHON) -m tests.gpu_report $(ARGS)

lint: $(VENV)/tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

demo: $(VENV)/package
	$(VENV)/bin/python examples/demo.py --model $(MODEL)

bench: $(VENV)/ready
	$(VENV)/bin/python -m benchmarks $(ARGS)

soak: $(VENV)/ready
	$(VENV)/bin/python -m tests.soak --kills 200
	$(VENV)/bin/python -m tests.soak_errors --errors 200

sweep: $(VENV)/ready $(LOWBIT)/ready $(OPTIMIZERS)/ready
	$(VENV)/bin/python -m tests.sweeps.architectures
	PYTHONPATH=$(LOWBIT):$(OPTIMIZERS) $(VENV)/bin/python -m tests.sweeps.options

# The environment grows in three stages: the package, then what the tests and linters import, then DeepSpeed's CPU ops.
$(VENV)/package: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip $(INSTALL) '$(TORCH)'
	$(VENV)/bin/pip $(INSTALL) -e .
	touch $@

$(VENV)/tools: $(VENV)/package
	$(VENV)/bin/pip $(INSTALL) -e '.[dev]'
	touch $@

$(VENV)/ready: $(VENV)/tools
	$(VENV)/bin/python -m tests.support.preload
	touch $@

# Makes an environment in the target's folder. What is not installed into it comes from the main environment.
define LAYERED_VENV
$(PYTHON) -m venv $(@D)
$(VENV)/bin/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	> $$($(@D)/bin/python -c "import site; print(site.getsitepackages()[0])")/main.pth
endef

# The oldest transformers, accelerate and DeepSpeed, in front of everything else in the main environment.
# If this DeepSpeed compiles an op, that goes into a folder of its own. It would overwrite the op of the newest.
$(OLDEST)/ready: $(VENV)/tools
	$(LAYERED_VENV)
	echo "import os, sys; os.environ['TORCH_EXTENSIONS_DIR'] = sys.prefix + '/ops'" \
		> $$($(OLDEST)/bin/python -c "import site; print(site.getsitepackages()[0])")/ops.pth
	$(OLDEST)/bin/pip $(INSTALL) --no-warn-conflicts 'transformers==4.57.*' 'accelerate==1.10.1' 'datasets<5' 'peft<0.19'
	$(OLDEST)/bin/pip $(INSTALL) --no-deps 'deepspeed==0.16.0'
	touch $@

# These two folders stay off the path of the other tests, because PEFT and transformers import what is in them if they can.
$(LOWBIT)/ready: $(VENV)/tools
	$(VENV)/bin/pip $(INSTALL) --no-deps --upgrade --target $(LOWBIT) bitsandbytes torchao
	touch $@

# The other optimizers that TrainingArguments can name.
$(OPTIMIZERS)/ready: $(VENV)/tools
	$(VENV)/bin/pip $(INSTALL) --no-deps --upgrade --target $(OPTIMIZERS) \
		apollo-torch galore-torch grokadamw lomo-optim tensorly torch-optimi
	touch $@

include tests/tools/tools.mk
