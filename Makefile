PYTHON ?= python3
BIN := .venv/bin
# The laplace extra without torchvision, which it declares but the tests do not need.
LAPLACE := laplace-torch curvlinops-for-pytorch backpack-for-pytorch einconv einops opt_einsum unfoldNd

# pip compiles nothing, which saves a minute, so Python must keep what it compiles on import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint pytest test-long test-projects test-oldest demo

# Side by side, since mypy keeps only one core busy.
test: .venv/installed
	$(MAKE) -j2 lint pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not long"

# The tests that fit many models or start processes.
test-long: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m long

# The recipes for six other libraries, which never become dependencies.
test-projects: .venv-projects/installed
	OMP_NUM_THREADS=1 .venv-projects/bin/pytest -n 2 --dist worksteal tests/projects

# The floors of pyproject.toml. It needs micromamba. Its torch needs its own C++ library, and pip's pandas
# would load the system's first.
# Of the long tests it takes those that depend most on torch's and Lightning's versions.
BY_VERSION := tests/test_ranks.py tests/compat/test_twins.py tests/callbacks/test_checkpoints.py \
	tests/methods/gapa/test_export.py
OLDEST := LD_LIBRARY_PATH=$(CURDIR)/.venv-oldest/lib OMP_NUM_THREADS=1 .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(OLDEST)/pytest -n 2 --dist worksteal -m "not long"
	$(OLDEST)/pytest -n 2 tests/floors $(BY_VERSION)

demo: .venv/installed
	$(BIN)/python demo.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("$(PYTHON) is older than Python 3.11. Name a newer one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -f $@; exit 1; }

# Written last, so that an interrupted installation is tried again.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m pip install --no-compile -c constraints.txt --no-deps $(LAPLACE)
	touch $@

.venv-projects/installed: pyproject.toml constraints-projects.txt
	$(PYTHON) -m venv .venv-projects
	.venv-projects/bin/python -m pip install --no-compile -r constraints-projects.txt -e .
	touch $@

.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	rm -rf .venv-oldest
	micromamba create -y -q -p $(CURDIR)/.venv-oldest -c conda-forge python=3.11 pytorch-cpu=2.6 pip
	.venv-oldest/bin/python -m pip install --no-compile -r constraints-oldest.txt -e . properscoring pytest pytest-xdist
	.venv-oldest/bin/python -m pip install --no-compile --no-deps $(LAPLACE) -c constraints.txt
	touch $@
