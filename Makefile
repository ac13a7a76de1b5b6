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

$(VENV)/demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --progress-bar off -e '.[export]' scikit-image
	touch $@

demo: $(VENV)/demo
	$(BIN)/ct-deploy export models/people.pth
	$(BIN)/ct-deploy build models/people.onnx
	$(BIN)/python -c "from skimage import data, io; io.imsave('models/camera.png', data.camera())"
	$(BIN)/ct-deploy detect models/people.ort-fp32.onnx models/camera.png --draw models/drawn
	@echo "The boxes are drawn in models/drawn/camera.png.boxes.jpg"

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

models/toy80/small.pth: models/toy80/toy.pth
	$(BIN)/ct-deploy compress $< --calib models/toy80/calib --size 512x512 --minutes 5 -o $@

BENCH ?= models/toy80/toy.pth --compressed models/toy80/small.pth --calib models/toy80/calib --images models/toy80/val \
	--annotations models/toy80/val.json --widescreen
bench: $(READY) $(filter %.pth,$(BENCH))
	$(BIN)/python -m pip install --progress-bar off nncf
	$(BIN)/python -m benchmarks.cpu $(BENCH) --work models/bench --chart models/bench/chart.png

# CUDA alone comes first. TensorRT is the one in the environment, or else TensorRT-RTX, which the tests bring.
CHECK ?= models/toy80/toy.pth --calib models/toy80/calib --images models/toy80/val --annotations models/toy80/val.json
gpu-check: $(READY)
	$(BIN)/python -m benchmarks.gpu_check
	$(MAKE) $(firstword $(CHECK))
	$(BIN)/python -m benchmarks.gpu_check $(CHECK)
