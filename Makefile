# Every target installs the tools that it needs under .env/. PRESET is cpu, cuda, asan or tsan.
PRESET ?= cpu
JOBS ?= $(shell nproc)
PREFIX ?= $(HOME)/.local
# The PyTorch release that `make wheel` builds for.
TORCH ?= 2.16.0

LISTS := deploy/env
ENVIRONMENT := $(if $(filter cuda,$(PRESET)),cuda,cpu)
BUILD := $(if $(filter cpu,$(PRESET)),build,build/$(PRESET))
activate = env CONDA_PREFIX="$(CURDIR)/.env/$1" PATH="$(CURDIR)/.env/$1/bin:$$PATH"
IN_BUILD_ENV := $(call activate,$(ENVIRONMENT))
# Only the CPU environment has the linters and the Python packages of the tests.
IN_CPU_ENV := $(call activate,cpu)
PIP_INSTALL := $(IN_CPU_ENV) python -m pip install --quiet --root-user-action=ignore
SITE_PACKAGES := .env/$(ENVIRONMENT)/lib/python3.13/site-packages
# Lets the environment's Python import the extension from the build directory.
EXTENSION_LINK := $(SITE_PACKAGES)/slideaug_native.pth
IN_WHEEL_ENV := env PATH="$(CURDIR)/.env/wheel/bin:$(CURDIR)/.env/cpu/bin:$$PATH"
# Arguments: the build directory, the output directory and the environments of the build. .env/wheel
# precedes them, so that the wheel gets the small BLAS of cuda.txt.
pack_wheels = $(IN_WHEEL_ENV) python -m deploy.wheel.pack $1 $2 --environments .env/wheel $3
SOURCES = $(shell find bench bindings cli client core examples proto server tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.proto')

.PHONY: build install wheel package demo test sanitize cuda-check lint format fuzz bench gpu-bundle

build: $(BUILD)/build.ninja $(EXTENSION_LINK)
	$(IN_BUILD_ENV) cmake --build $(BUILD) --parallel $(JOBS) --target slideaug slideaug-trainer \
	  $(if $(filter asan tsan,$(PRESET)),,slideaug_native)

install: build
	$(IN_BUILD_ENV) cmake --install $(BUILD) --prefix "$(PREFIX)"

wheel: build-torch-$(TORCH)/build.ninja
	$(IN_CPU_ENV) cmake --build $(<D) --parallel $(JOBS) --target slideaug slideaug-trainer slideaug_native
	$(call pack_wheels,$(<D),dist,.env/torch-$(TORCH)/torch .env/cpu .env/nvcc)

package: .env/package/.ready
	PATH="$(CURDIR)/.env/package/bin:$$PATH" rattler-build build --recipe deploy/conda --channel conda-forge --output-dir build/conda

demo: build
	$(BUILD)/bin/slideaug demo --overwrite --out $(BUILD)/demo $(if $(SLIDE),--slide "$(SLIDE)") \
	  $(if $(ENCODER),--encoder "$(ENCODER)") $(if $(DECODER),--decoder "$(DECODER)")

test: $(BUILD)/build.ninja $(EXTENSION_LINK) .env/cpu/.checks .env/ops/.ready .env/wheel/.ready
	$(IN_BUILD_ENV) cmake --build $(BUILD) --parallel $(JOBS)
	$(IN_BUILD_ENV) ctest --test-dir $(BUILD) --output-on-failure
ifndef SLIDEAUG_WHEELS
	$(call pack_wheels,$(BUILD),$(BUILD)/wheels,$(if $(filter cuda,$(PRESET)),$(SITE_PACKAGES)/torch .env/cuda .env/nvcc,.env/cpu))
endif
	$(IN_CPU_ENV) SLIDEAUG=$(BUILD)/bin/slideaug SLIDEAUG_WHEELS=$(or $(SLIDEAUG_WHEELS),$(BUILD)/wheels) \
	  python -m pytest --numprocesses 2

sanitize: .env/cpu/.checks
	for preset in asan tsan; do \
	  $(IN_CPU_ENV) cmake --preset $$preset && \
	  $(IN_CPU_ENV) cmake --build build/$$preset --parallel $(JOBS) --target slideaug slideaug_tests && \
	  $(IN_CPU_ENV) tests/sanitizers/run build/$$preset || exit; \
	done

cuda-check: .env/cpu/.ready .env/nvcc/.ready
	$(IN_CPU_ENV) cmake --preset cuda-check --log-level=WARNING
	$(IN_CPU_ENV) cmake --build build/cuda-check --parallel $(JOBS) --target slideaug_cuda_check

lint: .env/cpu/.checks .env/nvcc/.ready
	$(IN_CPU_ENV) clang-format --dry-run --Werror $(SOURCES)
	$(IN_CPU_ENV) ruff format --check
	$(IN_CPU_ENV) ruff check
	$(IN_CPU_ENV) mypy
	$(IN_CPU_ENV) cmake --preset lint --log-level=WARNING
	$(IN_CPU_ENV) cmake --build build/lint --parallel $(JOBS) \
	  --target slideaug_proto_sources $(addprefix slideaug_pch_,common grpc tests torch)
	$(IN_CPU_ENV) run-clang-tidy -quiet -j $(JOBS) -p build/lint -source-filter '(?!.*/build/lint/).*\.cc$$'

format: .env/cpu/.checks
	$(IN_CPU_ENV) clang-format -i $(SOURCES)
	$(IN_CPU_ENV) ruff format

fuzz: .env/cpu/.checks
	$(IN_CPU_ENV) cmake --preset fuzz
	$(IN_CPU_ENV) cmake --build build/fuzz --parallel $(JOBS) --target slideaug_fuzz
	$(IN_CPU_ENV) python tests/fuzz/seed.py build/fuzz/corpus
	cd build/fuzz && bin/slideaug_fuzz corpus -max_total_time=$(or $(SECONDS),300) -timeout=10

bench: build .env/cpu/.checks
	$(PIP_INSTALL) --no-deps --requirement $(LISTS)/engines-pip.txt
	$(IN_BUILD_ENV) cmake --build $(BUILD) --target slideaug_echo
	$(IN_CPU_ENV) python -m bench.speed --program $(BUILD)/bin/slideaug
	$(IN_CPU_ENV) python -m bench.interfaces --program $(BUILD)/bin/slideaug
	$(IN_CPU_ENV) python -m bench.scaling --program $(BUILD)/bin/slideaug

gpu-bundle: .env/cpu/.checks .env/bundle/.ready .env/nvcc/.ready .env/wheel/.ready
	$(IN_CPU_ENV) cmake --preset bundle --log-level=WARNING
	$(IN_CPU_ENV) cmake --build build-bundle --parallel $(JOBS) \
	  --target slideaug slideaug-trainer slideaug_copy_counter slideaug_echo slideaug_faults slideaug_native slideaug_tests
	$(IN_WHEEL_ENV) deploy/gpu/pack

$(BUILD)/build.ninja: .env/$(ENVIRONMENT)/.ready $(if $(filter cuda,$(PRESET)),.env/nvcc/.ready) CMakePresets.json
	$(IN_BUILD_ENV) cmake --preset $(PRESET)

build-torch-$(TORCH)/build.ninja: $(patsubst %,.env/%/.ready,cpu nvcc torch-$(TORCH) wheel) CMakePresets.json
	$(IN_CPU_ENV) TORCH=$(TORCH) cmake --preset wheel --log-level=WARNING

# Only its headers and libraries are used.
.env/torch-$(TORCH)/.ready: | .env/cpu/.ready
	$(PIP_INSTALL) --no-deps --no-compile --upgrade --target $(@D) torch==$(TORCH)
	touch $@

$(EXTENSION_LINK): .env/$(ENVIRONMENT)/.ready
	echo "$(CURDIR)/build$(if $(filter cuda,$(PRESET)),/cuda)/lib/slideaug" >$@

.env/cpu/.checks: .env/cpu/.ready $(LISTS)/check-pip.txt $(LISTS)/vision-pip.txt client/python/pyproject.toml $(wildcard proto/slideaug/v1/*)
	$(PIP_INSTALL) --requirement $(LISTS)/check-pip.txt --editable client/python
	$(IN_CPU_ENV) $(LISTS)/install-vision
	touch $@

# An environment is created from the lists that are its prerequisites.
.env/cpu/.ready: $(addprefix $(LISTS)/,build.txt build-pip.txt cpu.txt check.txt)
.env/cuda/.ready: $(addprefix $(LISTS)/,build.txt build-pip.txt cuda.txt cuda-pip.txt)
.env/bundle/.ready: $(addprefix $(LISTS)/,bundle.txt bundle-pip.txt)
.env/bundle/.ready: export PIP_NO_DEPS = 1
.env/package/.ready: $(addprefix $(LISTS)/,package.txt build-pip.txt)
.env/wheel/.ready: $(addprefix $(LISTS)/,cuda.txt wheel.txt wheel-pip.txt)
.env/nvcc/.ready .env/ops/.ready: .env/%/.ready: $(LISTS)/%.txt
$(patsubst %,.env/%/.ready,bundle cpu cuda nvcc ops package wheel):
	$(LISTS)/create "$(CURDIR)/$(@D)" $^
	touch $@
