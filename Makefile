# Each target installs the tools that it lacks. docs/testing.md and docs/install.md describe the variables.

SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.NOTPARALLEL:
.PHONY: help setup demo check test test-fips test-arm64 lint build dist push release bench hot-functions soak mutants clean

ENV := . scripts/env.sh &&

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/make \1\t\2/p' Makefile | expand -t 17

setup: ## Install every tool that the tests need
	@scripts/setup.sh test

demo: ## Show pods on a local cluster talking over an extra network (KEEP=1 leaves it up)
	@scripts/demo.sh

check: ## Check an edit quickly: rustfmt, clippy and the unit tests, without the model check
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	scripts/cargo-test.sh --locked --workspace --lib --quiet -- --skip protocol::model

test: lint ## Run every check that CI runs
	cargo build --locked --workspace --bins --tests
	@scripts/last-release.sh >/dev/null
	@scripts/test.sh

test-fips: ## Test the FIPS build, on the local cluster too
	@tests/builds/fips.sh

test-arm64: ## Test the arm64 build on an emulated node
	@tests/builds/arm64.sh

lint: setup ## Run only the static checks
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --locked --workspace --no-deps --lib --document-private-items
	$(ENV) cargo-deny --locked check licenses sources
	$(ENV) actionlint
	$(ENV) shellcheck --external-sources .ci/run scripts/*.sh images/*.sh tests/*/*.sh tests/*/fixtures/*.sh
	$(ENV) helm lint --strict --quiet charts/braid

build: ## Write the executables to dist/bin
	@scripts/build.sh

dist: build ## Also write the images, the chart, and the files for RKE2 and k3s (FIPS=1, ARCH="amd64 arm64")
	@scripts/dist.sh

push: ## Push the images in dist/ to REGISTRY
	@scripts/push.sh "$(REGISTRY)"

release: ## Write this commit's release files, for amd64 and arm64, to dist/release-VERSION
	@scripts/release.sh

bench: setup build ## Print the benchmark table (PEER=DIR adds upstream's executables)
	@scripts/bench.sh $(if $(PEER),--peer "$(PEER)") $(ARGS)

hot-functions: ## List again the functions that a release build puts side by side
	@scripts/hot-functions.sh

soak: setup ## Churn pods under faults on a local cluster (SEED=N repeats a run's choices)
	@scripts/soak.sh $(if $(SEED),--seed "$(SEED)") $(ARGS)

mutants: ## Put faults in the deciding code, and list those that no unit test notices
	@scripts/mutants.sh $(ARGS)

clean: ## Remove dist/ and target/
	rm -rf dist
	cargo clean
