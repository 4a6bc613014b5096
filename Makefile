PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo docs test test-slow test-lowest gpu-report gpu-study test-slurm test-real-data test-real-weights lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@# OpenCV's default build needs libGL, which servers often lack.
	$(BIN)/python -c 'import cv2' 2>/dev/null || $(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: install
	$(BIN)/cl-replay demo

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: install
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal --ignore tests/project/test_lowest_versions.py

test-lowest: install
	$(BIN)/pytest -m slow tests/project/test_lowest_versions.py

gpu-report: install
	$(BIN)/python scripts/gpu_report.py

gpu-study: install
	$(BIN)/python scripts/gpu_study.py $(FLAGS)

test-slurm: install
	scripts/local_slurm.sh $(BIN)/pytest -m slow tests/experiments/test_slurm.py

test-real-data: install
	$(BIN)/pytest -m real_data --capture=no

test-real-weights: install
	$(BIN)/pytest -m real_weights

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
