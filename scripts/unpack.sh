# shellcheck shell=bash
# Debian packages that the tests run but that would change the machine if installed: a kernel, firewalld and containerd.
# Source this file after env.sh.

DEBIAN_KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

# Prints a package and what it needs that this machine lacks. A kernel needs only the image that it stands for.
with_dependencies() { # PACKAGE [APT_OPTION...]
    echo "$1"
    case $1 in
    linux-image-*) apt-cache "${@:2}" depends "$1" | awk '/Depends: linux-image/ {print $2}' ;;
    *) apt-get "${@:2}" -s install --no-install-recommends "$1" | awk '/^Inst/ {print $2}' ;;
    esac
}

# Downloads a package of another Debian suite into the current folder, from the mirror that the machine's apt uses.
# The suite's sources and lists stay in that folder, so the machine's own apt never learns of it.
download_from_suite() { # PACKAGE[:ARCH] SUITE
    local mirror arch=${1#*:} package=${1%:*}
    [[ $1 == *:* ]] || arch=$(dpkg --print-architecture)
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [[ -n $mirror ]] || { echo "apt knows no Debian mirror" >&2 && return 1; }
    mkdir -p lists/partial
    echo "deb [arch=$arch target=Packages signed-by=$DEBIAN_KEYRING] $mirror $2 main" >sources.list
    cat >apt.conf <<END
Dir::Etc { SourceList "$PWD/sources.list"; SourceParts "/dev/null"; Preferences "/dev/null"; PreferencesParts "/dev/null"; };
Dir::State { Lists "$PWD/lists"; status "/dev/null"; };
Dir::Cache "$PWD";
APT::Architecture "$arch";
APT::Sandbox::User "$(id -un)";
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
#clear APT::Update;
END
    apt-get -qq -c apt.conf update --error-on=any || return
    if [[ $1 == *:* ]]; then # none of this machine's libraries is of any use to it
        with_dependencies "$package" -c apt.conf | sort -u | xargs apt-get -qq -c apt.conf download
    else
        apt-get -qq -c apt.conf download "$package"
    fi
}

# Unpacks a package into $CACHE/unpacked/NAME, which appears whole or not at all.
unpack() { # NAME PACKAGE[/SUITE]
    local work deb status=0
    mkdir -p "$CACHE/unpacked"
    work=$(mktemp -d -p "$CACHE/unpacked")
    (
        cd "$work" || exit
        case $2 in
        */*) download_from_suite "${2%/*}" "${2#*/}" ;;
        *) with_dependencies "$2" | sort -u | xargs apt-get -qq -o APT::Sandbox::User="$(id -un)" download ;;
        esac || exit
        for deb in *.deb; do dpkg-deb -x "$deb" root || exit; done
        mv -T root "$CACHE/unpacked/$1"
    ) || status=$?
    rm -rf "$work"
    return $status
}
