# Tests inside other training tools. Each tool has its own pins, so it gets an environment in front of the main one.
TOOLS := axolotl llamafactory sentence-transformers

# These are installed without their dependencies, which bring CUDA builds. requirements/ has those that a CPU run needs.
RELEASE_axolotl := axolotl==0.19.0 axolotl-contribs-lgpl==0.0.7 axolotl-contribs-mit==0.0.6
RELEASE_llamafactory := llamafactory==0.9.5
RELEASE_sentence-transformers := sentence-transformers==6.3.0

.PHONY: test-tools

test-tools: $(VENV)/ready $(TOOLS:%=.venv-%/tool)
	$(VENV)/bin/python -m pytest -q --durations 10 -m tools tests/tools

.venv-%/tool: tests/tools/requirements/%.txt tests/tools/tools.mk $(VENV)/tools
	$(LAYERED_VENV)
	$(@D)/bin/pip $(INSTALL) --no-warn-conflicts -r $<
	$(@D)/bin/pip $(INSTALL) --no-deps $(RELEASE_$*)
	(echo '#!$(abspath $(@D))/bin/python'; tail -n +2 $(VENV)/bin/torchrun) > $(@D)/bin/torchrun
	chmod +x $(@D)/bin/torchrun
	touch $@
