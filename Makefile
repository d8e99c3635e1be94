# Each target installs the tools that it lacks. None touches your own kubeconfig.

PROFILE ?= release
IMAGE ?= localhost/evenkeel:$(VERSION)
VERSION := $(shell sed -n 's/^appVersion: //p' charts/evenkeel/Chart.yaml)
BUILT = target/$(shell rustc --print host-tuple)
SCRIPTS := e2e/scripts

# Cargo takes this variable in place of the flags in .cargo/config.toml, and the image needs static binaries.
ifdef RUSTFLAGS
export RUSTFLAGS += -C target-feature=+crt-static
endif

.PHONY: demo up down dist image generate check test lint chaos bench
.NOTPARALLEL:

demo: up
	$(SCRIPTS)/demo

up: image
	$(SCRIPTS)/cluster up
	$(SCRIPTS)/install $(IMAGE)

down:
	$(SCRIPTS)/cluster down

dist:
	@command -v cargo >/dev/null || { echo 'error: cargo is missing: install Rust from https://rustup.rs' >&2; exit 1; }
	cargo build --locked --profile $(PROFILE) --workspace --bin evenkeel --bin kubectl-evenkeel
	cargo build --locked --profile shim --package evenkeel-shim
	install -D -t target/dist $(addprefix $(BUILT)/$(PROFILE:dev=debug)/,evenkeel kubectl-evenkeel) $(BUILT)/shim/evenkeel-shim

image: dist
	$(SCRIPTS)/image $(IMAGE)

generate: dist
	$(SCRIPTS)/generate .

check lint test: PROFILE = quick

lint: dist
	PROFILE=$(PROFILE) $(SCRIPTS)/lint

check: lint
	cargo test --locked --workspace --profile $(PROFILE) --lib --test guarantees --test process

test: lint image
	PROFILE=$(PROFILE) $(SCRIPTS)/test $(IMAGE)

chaos: up
	$(SCRIPTS)/chaos $(CHAOS)

bench: image
	$(SCRIPTS)/bench $(IMAGE) $(BENCH)
