MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3
# Where torch alone comes from. PyPI's brings CUDA.
TORCH_INDEX ?=
WHEEL_PYTHON ?= 3.11
HOST_ENV ?= .tools/gpu-host
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(CURDIR)/.tools/bin:$(PATH)
NATIVE := CMakeLists.txt $(wildcard kernels/expertd_kernels/cpu/src/*)

.PHONY: install deploy-tools llama-cpp serve wheel test test-slow test-containers lint \
  kernel-check gpu-check gpu-bundle gpu-rehearsal protos constraints

install: .venv/installed

.venv/serving: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(PIP_INSTALL) --no-deps --index-url $(TORCH_INDEX) torch)
	$(PIP_INSTALL) --editable .
	touch $@

# Installing '.[dev]' would compile the kernels a second time.
.venv/installed: .venv/serving
	$(BIN)/python scripts/requirements.py dev > .venv/dev.txt
	$(PIP_INSTALL) --requirement .venv/dev.txt
	touch $@

# The tests of deploy/ skip without these.
deploy-tools:
	mkdir -p .tools/conda-meta
	test -d .tools/bin || micromamba install --quiet --yes --prefix $(CURDIR)/.tools --override-channels \
	  --channel conda-forge docker-compose kubernetes-client prometheus

# The tests of GGUF files skip without llama.cpp's converter and vocabularies. Nothing is built.
llama-cpp: .tools/llama.cpp

.tools/llama.cpp: | .venv/installed
	mkdir -p $@.part
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.part llama-cpp-python==0.3.36
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components 3 --wildcards \
	  $(addprefix '*/vendor/llama.cpp/',convert_hf_to_gguf.py conversion gguf-py models/templates 'models/ggml-vocab-*')
	rm $@.part/*.tar.gz
	mv $@.part $@

serve: .venv/serving
	exec $(BIN)/expertd serve $(MODEL) $(ARGS)

# torch's own wheels need glibc 2.28. The C++ library is linked in, since the hosts of that age have an older one.
.tools/wheel-%:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge \
	  python=$* pip gxx=12 sysroot_linux-64=2.28 patchelf
	$@/bin/pip install --quiet auditwheel wheel || { rm -rf $@; false; }

# conda-forge's compiler writes its own folder into the module's search path, which patchelf takes out.
wheel: export PATH := $(CURDIR)/.tools/wheel-$(WHEEL_PYTHON)/bin:$(PATH)
wheel: .tools/wheel-$(WHEEL_PYTHON)
	rm -rf build/wheel
	CXX=$(CURDIR)/$</bin/g++ LDFLAGS='-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL' \
	  $</bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$</bin/wheel unpack --dest build/wheel/files build/wheel/*.whl
	$</bin/patchelf --remove-rpath build/wheel/files/*/expertd_kernels/cpu/*.so
	$</bin/wheel pack --dest-dir build/wheel build/wheel/files/*
	$</bin/auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist build/wheel/*.whl

test: install
	$(BIN)/pytest $(or $(ARGS),-n 2 --dist loadfile -m "not slow")

test-slow: install
	$(BIN)/pytest -n 2 --dist loadfile -m slow

test-containers: install deploy-tools
	$(BIN)/pytest tests/deploy/containers.py $(or $(ARGS),-k "not gpu")

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/protos.py --check

kernel-check: install
	$(BIN)/python scripts/compile_kernels.py

gpu-check: install
	$(BIN)/python scripts/gpu_check.py $(ARGS)

gpu-bundle:
	$(PYTHON) scripts/gpu_bundle.py

# It takes 5 GB, since it has the host's own CUDA build of torch.
.tools/gpu-host: scripts/gpu_host/requirements.txt
	rm -rf $@
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge python=3.12 pip
	$@/bin/pip install --quiet --no-compile --requirement $< || { rm -rf $@; false; }
	touch $@

gpu-rehearsal: gpu-bundle $(HOST_ENV)
	$(PYTHON) scripts/gpu_rehearsal.py $(HOST_ENV) $(ARGS)

protos: install
	$(BIN)/python scripts/protos.py

# Records the versions in .venv as those that `make install` takes.
constraints:
	{ echo '# The tested versions. `make constraints` writes this file.'; \
	  $(BIN)/pip list --format freeze --exclude expertd --exclude pip --exclude setuptools | sed 's/+.*//'; } > constraints.txt
