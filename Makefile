# The interpreter for .venv. By default tools/find-python.sh finds the version in .python-version.
export PYTHON ?=
# Options of `make gpu-checks`, such as "--checks jobs" or "--shapes tiny".
OPTIONS ?=
BIN := .venv/bin
S3_SERVER := .venv/seaweedfs
# Tests mostly wait for processes to import, so two files run at a time.
PYTEST := PATH="$(CURDIR)/$(S3_SERVER)/bin:$$PATH" OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-extras test-install s3-server gpu-checks gpu-rehearsal lint generated

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/capt-ray demo

test: $(INSTALLED)
	$(PYTEST) --ignore tests/extras -m "not slow and not gpu_check"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow $(filter-out tests/extras/,$(wildcard tests/*/)) tests/test_*.py tests/extras/test_demo.py

# Apart from `test`, because transformers imports these packages whenever it finds them, which slows every process.
test-extras: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmark,dev-extras,mlflow,quantize,wandb]'
	$(PYTEST) tests/extras -m "not slow and not gpu_check"

test-install:
	tools/check-install.sh

# Without it, `test` skips the tests on S3.
s3-server: $(INSTALLED)
	test -x $(S3_SERVER)/bin/weed || micromamba create --yes --quiet --prefix $(CURDIR)/$(S3_SERVER) --channel conda-forge seaweedfs

gpu-checks: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmark,quantize]'
	$(BIN)/python -m benchmarks.gpu_checks $(OPTIONS)

# The timeout is for two cores, which run two checks at a time where a GPU host runs eight or more.
gpu-rehearsal:
	OMP_WAIT_POLICY=passive $(MAKE) gpu-checks OPTIONS="--shapes tiny --timeout 1800 $(OPTIONS)"

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

generated: $(INSTALLED)
	$(BIN)/python tools/generate.py

# A .venv of another Python version is replaced.
$(INSTALLED): pyproject.toml constraints.txt .python-version
	@test -x $(BIN)/python$$(cat .python-version) || { python=$$(tools/find-python.sh) && "$$python" -m venv --clear .venv; }
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
