PYTHON ?= python3
BIN := .venv/bin
# PyTorch is pinned for development only. The package itself takes 2.16 or later.
TORCH := torch==2.16.0
OLDEST ?= build/oldest
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: fuzz gate swiftshader drivers test test-adb test-oldest lint driver layers sshd

# The main job. Pass options as in `make fuzz ARGS="--seconds 10"`.
fuzz: .venv/.installed driver
	$(BIN)/texeltwin fuzz $(ARGS)

# The saved cases, and a campaign that draws the same cases every time.
gate: .venv/.installed driver
	$(BIN)/texeltwin replay --junit build/gate/replay.xml --markdown build/gate/replay.md
	$(BIN)/texeltwin fuzz --seed 1 --examples 200 -n 2 --junit build/gate/fuzz.xml --markdown build/gate/fuzz.md

# A second driver, which has no int64 and whose fp16 image stores are faulty.
SWIFTSHADER := $(CURDIR)/build/swiftshader/usr/lib/chromium/vk_swiftshader_icd.json
swiftshader: ARGS ?= --seed 1 --examples 100 --sizes small
swiftshader: .venv/.installed driver $(SWIFTSHADER)
	VK_DRIVER_FILES=$(SWIFTSHADER) $(BIN)/texeltwin fuzz --device swiftshader -n 2 $(ARGS)

$(SWIFTSHADER):
	scripts/unpack bookworm $$(dpkg --print-architecture) build/swiftshader chromium-common

# Compile a campaign's pipelines for GPUs that are not here (docs/drivers.md).
drivers: .venv/.installed
	$(BIN)/python -m benchmarks.drivers $(ARGS)

test: .venv/.dev driver layers sshd
	$(BIN)/pytest -n 2 $(ARGS)

# The tests of runners again, through adb and Android's own daemon.
test-adb: .venv/.dev build/adbd
	@{ command -v adb && command -v ip; } >/dev/null || scripts/install adb adb iproute2
	scripts/with-adbd build/adbd $(BIN)/pytest tests/backends/test_runner.py --adb $(ARGS)

build/adbd:
	scripts/unpack bookworm $$(dpkg --print-architecture) $@ adbd

# The tests again, with each dependency at the lowest version that pyproject.toml allows.
test-oldest: $(OLDEST)/.installed driver layers sshd
	$(OLDEST)/bin/pytest -n 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p texeltwin
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "texeltwin needs Python 3.15 or later: name one, as in make PYTHON=python3.15")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install "Python's venv module" python3-venv
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q $(TORCH) -e .
	@touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install -q $(TORCH) -e '.[dev]'
	@touch $@

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< > $(OLDEST)/pins.txt
	$(OLDEST)/bin/pip install -q -r $(OLDEST)/pins.txt -e '.[dev]'
	@touch $@

probe = $(BIN)/python -c 'from texeltwin.accelerated.vulkan.instance import Instance; Instance($(1)).adapters()' 2>/dev/null

driver: .venv/.installed
	@$(call probe,) || scripts/install "a Vulkan driver" libvulkan1 mesa-vulkan-drivers

layers: driver
	@$(call probe,validate=True) || scripts/install "the Vulkan validation layers" vulkan-validationlayers

# The tests start their own server on loopback. The marker keeps the package from starting one.
sshd:
	@test -x /usr/sbin/sshd || { $(SUDO) install -D -m 644 /dev/null /etc/ssh/sshd_not_to_be_run \
	  && scripts/install "an ssh server" openssh-client openssh-server; }
