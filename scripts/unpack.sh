# shellcheck shell=bash
# Debian packages that the tests run but that would change the machine if installed: a kernel, and firewalld.
# Source this file after env.sh.

# Prints a package and what it needs that this machine lacks. A kernel needs only the image that it stands for.
with_dependencies() { # PACKAGE
    echo "$1"
    case $1 in
    linux-image-*) apt-cache depends "$1" | awk '/Depends: linux-image/ {print $2}' ;;
    *) apt-get -s install --no-install-recommends "$1" | awk '/^Inst/ {print $2}' ;;
    esac
}

# Unpacks a package into $CACHE/unpacked/NAME, which appears whole or not at all.
unpack() { # NAME PACKAGE
    local work deb status=0
    mkdir -p "$CACHE/unpacked"
    work=$(mktemp -d -p "$CACHE/unpacked")
    (
        cd "$work" || exit
        with_dependencies "$2" | sort -u | xargs apt-get -qq -o APT::Sandbox::User="$(id -un)" download || exit
        for deb in *.deb; do dpkg-deb -x "$deb" root || exit; done
        mv -T root "$CACHE/unpacked/$1"
    ) || status=$?
    rm -rf "$work"
    return $status
}
