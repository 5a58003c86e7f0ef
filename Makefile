VERSION := $(file <.python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# CUDA comes too where there is a card to use it.
EXTRAS ?= dev,litert,onnx,s3$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,gpu)

.PHONY: train test test-slow test-gpu lint docs install constraints servers manifests

train: install
	$(BIN)/python -m trainer.main --strategy=mirrored $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal -m 'not slow and not gpu' $(ARGS)

# The last needs root, and the programs that its docstring lists.
test-slow: install
	$(BIN)/python -m pytest --numprocesses=2 -m slow
	$(BIN)/python -m benchmarks.soak 50 0
	$(BIN)/python -m tests.real_kubelet

# On a machine with one NVIDIA card or more.
test-gpu: install
	$(BIN)/python -m pytest -m gpu tests/gpu $(ARGS)

docs: install
	$(BIN)/python -m tests.reference >docs/settings.md

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) --version | grep -qF ' $(VERSION).' \
		|| { echo 'Python $(VERSION) is needed. Install it, or name it: make PYTHON=/path/to/python'; exit 1; }
	$(BIN)/python --version 2>/dev/null | grep -qF ' $(VERSION).' || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# Pins every package anew, for all platforms.
constraints: install
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version $(VERSION) --all-extras \
		--no-header --no-annotate pyproject.toml --output-file constraints.txt

# Kubernetes and an S3 server from conda-forge, without which some tests skip.
servers:
	test -x .servers/bin/weed || micromamba create --quiet --yes --prefix ./.servers \
		--channel conda-forge etcd 'kubernetes=1.34' cni-plugins coredns seaweedfs

# Each file's first line holds the command that prints it.
manifests: install
	for file in k8s/*.yaml; do \
		$(BIN)/python -m trainer.launch $$(sed -n '1s/^# python -m trainer.launch //p' $$file) >$$file.new \
			&& { head -n 1 $$file; cat $$file.new; } >$$file.whole && mv $$file.whole $$file; \
		rm -f $$file.new; \
	done
