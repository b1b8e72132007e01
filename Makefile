.PHONY: test lint prerequisites

# The testbed needs root for its namespaces. Nothing is built as root.
AS_ROOT = --config "target.'cfg(unix)'.runner = '$(CURDIR)/tests/scripts/as-root.sh'"

# `make test ONLY=pattern` runs only the tests whose names contain the pattern, and no lints.
test: prerequisites $(if $(ONLY),,lint)
	cargo build --workspace --locked
ifdef ONLY
	@cargo test --workspace --locked -- --list '$(ONLY)' | grep ': test$$' >/dev/null || \
		{ echo "no test matches '$(ONLY)'" >&2; exit 1; }
endif
	cargo test --workspace --locked --no-fail-fast $(AS_ROOT) $(if $(ONLY),-- '$(ONLY)')

lint: prerequisites
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck .ci/run $$(find . -name target -prune -o -name '*.sh' -print)

prerequisites:
	@tests/scripts/prerequisites.sh
