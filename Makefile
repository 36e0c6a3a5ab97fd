PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint s3-server dockerfile-linter speechbrain offline-wheels

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/python -m raytrainer.demo runs/demo-data
	$(BIN)/raytrainer train configs/demo.yaml
	$(BIN)/raytrainer predict runs/demo runs/demo-data/audio/test0-1-ee.wav

# A test that starts Ray needs two cores to itself. The others run two at a time.
test: .venv/installed-for-tests lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 2 --ignore tests/backend
	$(BIN)/pytest -q tests/backend

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# SeaweedFS, which the S3 tests and benchmarks start on loopback.
s3-server: .tools/bin/weed

dockerfile-linter:
	npm install --silent --no-save --no-audit --no-fund --prefix .tools/lint dockerfile-utils@0.16

# A peer of the speed benchmark. It runs on this torch, without its torchaudio.
speechbrain: .venv/installed
	$(PIP) --target .tools/speechbrain --no-deps speechbrain hyperpyyaml ruamel.yaml sentencepiece

# For a GPU machine that has torch and transformers but no network: see docs/benchmarks.md.
offline-wheels: .venv/installed
	$(PIP) --target .offline --only-binary :all: --python-version $(TARGET_PYTHON) --no-deps \
		pydantic pydantic-core annotated-types typing-inspection typing-extensions soundfile soxr cffi pycparser

.tools/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools --channel conda-forge seaweedfs

.venv/installed: pyproject.toml requirements.txt constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(PIP) --editable '.[test,bench,mlflow,wandb]'
	touch $@
