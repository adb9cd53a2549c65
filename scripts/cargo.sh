# shellcheck shell=bash
# Building with cargo. Source this file after env.sh.

# The packages whose executables ship.
PRODUCTS=(braid-cni-plugins braid-node braid-cli)

NATIVE_ARCH=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
read -ra ARCHITECTURES <<<"${ARCH:-$NATIVE_ARCH}"
[[ ${FIPS:-0} == [01] ]] || die "FIPS is $FIPS; it must be 1 or 0"

is_fips() { [[ ${FIPS:-} == 1 ]]; }

# The chart's version and the images' tag.
TAG=$VERSION
! is_fips || TAG+=-fips

# With several architectures, a folder of executables has one for each.
folder_for() { # ARCH FOLDER
    if ((${#ARCHITECTURES[@]} > 1)); then echo "$2/$1"; else echo "$2"; fi
}

feature_flags() { ! is_fips || printf '%s\n' --no-default-features --features=fips; }

build_products() {
    local features
    mapfile -t features < <(feature_flags)
    cargo_build "${PRODUCTS[@]/#/--package=}" "${features[@]}"
}

# The images' executables, unoptimised. Asking for examples makes cargo give each dependency the features that it has
# under `make test`, so that neither build repeats the other.
# shellcheck disable=SC2120
build_as_for_tests() { # [CARGO_ARGS...]
    local bins features
    mapfile -t features < <(feature_flags)
    mapfile -t bins < <(awk -F '[ |]+' '!/^#/ && !seen[$2]++ {print "--bin=" $2}' "$ROOT/images/contents")
    PROFILE=dev cargo_build --workspace --examples "${bins[@]}" "${features[@]}" "$@"
}

# Builds packages with PROFILE (default: release) for ARCH (default: this machine), and prints the executables' folder.
cargo_build() { # CARGO_ARGS...
    local profile=${PROFILE:-release} target flags=()
    target=$(rust_target)
    if [[ $profile == release ]]; then
        # Panic messages hold source paths, which would make each machine's build different.
        local rustflags="'--remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=/cargo'"
        # Only on amd64 does Rust link with LLD, which can order functions. v0 names tell a generic function's instances
        # apart. The FIPS module checks a digest of its own code, so that build is left alone.
        if [[ $NATIVE_ARCH == amd64 && $target == x86_64-* ]] && ! is_fips; then
            rustflags+=", '-Clinker=$ROOT/scripts/link-in-order.sh', '-Csymbol-mangling-version=v0'"
        fi
        flags=(--config "target.'cfg(all())'.rustflags = [$rustflags]")
    fi
    if [[ $target != "$(rustc --print host-tuple)" ]]; then
        flags+=(--config "target.$target.linker = '${target/-unknown/}-gcc'")
    fi
    (cd "$ROOT" && cargo build --locked --profile "$profile" --target "$target" "${flags[@]}" "$@") >&2
    echo "$(target_directory)/$target/${profile/#dev/debug}"
}

rust_target() {
    case ${ARCH:-} in
    "" | "$NATIVE_ARCH") rustc --print host-tuple ;;
    amd64) echo x86_64-unknown-linux-gnu ;;
    arm64) echo aarch64-unknown-linux-gnu ;;
    *) die "ARCH is $ARCH; it must be amd64 or arm64, or for make dist \"amd64 arm64\"" ;;
    esac
}

target_directory() { (cd "$ROOT" && cargo metadata --format-version 1 --no-deps | jq -r .target_directory); }
