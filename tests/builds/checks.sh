# The checks of these scripts, which stop at the first failure. This is POSIX shell, because the guest uses it too.
# shellcheck shell=dash

fail() {
    echo "FAILED: $*"
    exit 1
}

expect() { # WHAT PATTERN TEXT
    printf '%s\n' "$3" | grep -E -- "$2" >/dev/null || fail "$1: /$2/ is not in: $3"
    echo "ok: $1"
}

expect_none() { # WHAT PATTERN TEXT
    ! printf '%s\n' "$3" | grep -E -- "$2" || fail "$1"
    echo "ok: $1"
}

await() { # WHAT COMMAND...
    local what="$1" deadline=$(($(date +%s) + 180))
    shift
    until "$@" >/dev/null 2>&1; do
        [ "$(date +%s)" -lt "$deadline" ] || fail "timed out waiting for $what"
        sleep 0.3
    done
}
