#!/bin/bash
# Runs every test of the workspace, which must be built already. Two suites that mostly wait, for a lease or for the
# guest's one core, run beside the rest. Their output comes last. The arguments go to each suite.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"

BESIDE=(--test=dhcp --test=plugins)
ARGUMENTS=("$@")

run() { "$ROOT/scripts/cargo-test.sh" --locked --workspace --no-fail-fast "$@" -- "${ARGUMENTS[@]}"; }

suites=$(cd "$ROOT" && cargo metadata --format-version 1 --no-deps |
    jq -r '.packages[].targets[] | select(.kind == ["test"]) | "--test=" + .name')
mapfile -t rest < <(grep -vxFf <(printf '%s\n' "${BESIDE[@]}") <<<"$suites")
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# With job control, the second run is not made to ignore Ctrl-C. It gets it from the trap.
set -m
run "${BESIDE[@]}" >"$log" 2>&1 </dev/null &
beside=$!
set +m
trap 'kill -INT -- "-$beside"; exit 130' INT TERM

status=0
run --lib --bins "${rest[@]}" || status=1
run --doc || status=1
wait "$beside" || status=1
cat "$log"
exit "$status"
