# Every path here is relative, so the checkout's own path may hold spaces.
PYTHON ?= python3
TORCH ?= torch==2.13.0
PY := .venv/bin/python
READY := .venv/.ready
NOTEBOOKS := $(wildcard notebooks/*.ipynb)
PYTEST := -m pytest --numprocesses auto --maxprocesses 4

.PHONY: reports test lint unit smoke lab bench publish
.NOTPARALLEL:

reports: $(READY)
	$(PY) -m mechlib run $(STUDIES) --out results

test: lint unit smoke

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

unit smoke: export OMP_NUM_THREADS = 1
unit smoke: export NUMBA_NUM_THREADS = 1

unit: $(READY)
	$(PY) $(PYTEST) --dist loadfile

# nbval runs a notebook in its own folder, so it gets copies.
smoke: $(READY)
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp $(NOTEBOOKS) "$$scratch" && \
	python="$$PWD/$(PY)" && cd "$$scratch" && \
	MECHLIB_PRESET=smoke MECHLIB_PROGRESS=0 MECHLIB_CACHE="$$scratch/cache" PLOTLY_RENDERER=plotly_mimetype \
	"$$python" $(PYTEST) --dist loadscope --nbval-lax --nbval-current-env $(notdir $(NOTEBOOKS))

lab: $(READY)
	JUPYTER_PREFER_ENV_PATH=1 $(PY) -m jupyterlab notebooks

bench: $(READY)
	$(PY) benchmarks/run.py $(IDS)

publish: $(READY)
	$(PY) -m tools.publish $(STUDIES)

# torch goes first and pinned, so that resolving the rest does not choose another build.
$(READY): pyproject.toml
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet "$(TORCH)"
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@
