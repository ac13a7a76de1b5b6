# Each target makes the environment that it needs in .venv. PYTHON picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= python3.10
OLDEST := $(VENV)-oldest
BIN := $(VENV)/bin
READY := $(VENV)/ready

.PHONY: demo test lint test-oldest test-install bench gpu-check

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --progress-bar off -e '.[test]'
	touch $@

models/toy/toy.pth: examples/toy_checkpoint.py | $(READY)
	$(BIN)/python -m examples.toy_checkpoint models/toy

demo: $(READY) models/toy/toy.pth
	@echo "This demo uses a generated toy checkpoint, which finds coloured shapes and no real objects."
	$(BIN)/ct-deploy export models/toy/toy.pth
	$(BIN)/ct-deploy build models/toy.onnx --precision int8 --calib models/toy/calib
	$(BIN)/ct-deploy eval models/toy.onnx models/toy.ort-int8.onnx --images models/toy/val --annotations models/toy/val.json
	$(BIN)/ct-deploy bench models/toy.onnx models/toy.ort-int8.onnx --seconds 1
	$(BIN)/ct-deploy detect models/toy.ort-int8.onnx models/toy/val/001.png --draw models/drawn
	@echo "The boxes are drawn in models/drawn/001.png.boxes.jpg"

test: $(READY)
	$(BIN)/pytest -n 2

test-install: $(READY)
	$(BIN)/pytest -m install

# The runtime and the build on JetPack 6's versions, with models that the newest versions exported.
test-oldest: export CT_DEPLOY_TEST_ARTIFACTS ?= $(OLDEST)/artifacts
test-oldest: $(READY)
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --progress-bar off -c tests/oldest.txt -e '.[build]' filelock pytest
	test -e $(CT_DEPLOY_TEST_ARTIFACTS)/complete || $(BIN)/python -m tests.support.artifacts $(CT_DEPLOY_TEST_ARTIFACTS)
	$(OLDEST)/bin/pytest tests/runtime tests/build

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

models/toy80/toy.pth: examples/toy_checkpoint.py | $(READY)
	$(BIN)/python -m examples.toy_checkpoint models/toy80 --width 64 --classes 80

bench: $(READY) models/toy80/toy.pth
	$(BIN)/python -m benchmarks.cpu models/toy80/toy.pth --size 512x512 --calib models/toy80/calib --images models/toy80/val

# CUDA alone comes first. TensorRT is the one in the environment, or else TensorRT-RTX, which the tests bring.
CHECK ?= models/toy80/toy.pth --calib models/toy80/calib --images models/toy80/val --annotations models/toy80/val.json
gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check
	$(MAKE) $(firstword $(CHECK))
	$(BIN)/python -m benchmarks.gpu_check $(CHECK)
