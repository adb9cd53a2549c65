#!/bin/bash
# Runs the benchmark on dist/bin. The arguments are braid-bench's.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"

# It only starts programs and waits for them, so it shares the tests' build.
executables=$(PROFILE=dev cargo_build --workspace --examples --bin=braid-bench)
as_root "$executables/braid-bench" --bin "$DIST/bin" "$@"
