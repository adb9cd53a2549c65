#!/bin/bash
# Changes the code that .cargo/mutants.toml names, one fault at a time, and lists the faults that no unit test notices.
#
#   mutants.sh [ARGUMENT...]    the arguments go to cargo-mutants
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"

# Another version makes other mutants, so one on PATH is not used.
version=27.1.0
folder=$CACHE/cargo-mutants-$version

if [[ ! -x $folder/bin/cargo-mutants ]]; then
    say "compiling cargo-mutants into $folder"
    PATH=$PATH:$folder/bin cargo install --quiet --locked --debug --root "$folder" "cargo-mutants@$version"
fi

cd "$ROOT"
mkdir -p target
status=0
"$folder/bin/cargo-mutants" mutants "$@" || status=$?
# Status 3 says that a mutant made a test hang, which catches it. It hides status 2, which says that one survived.
[[ $status == 3 && -f target/mutants.out/missed.txt && ! -s target/mutants.out/missed.txt ]] || exit "$status"
