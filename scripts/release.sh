#!/bin/bash
# Writes the files of this commit's release to dist/release-TAG, which appears whole or not at all.
# It neither tags nor publishes. The variables are those of `make dist`, but ARCH is both architectures by default.
set -euo pipefail
shopt -s inherit_errexit
export ARCH=${ARCH:-amd64 arm64}
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
# shellcheck source=scripts/cargo.sh
. "$ROOT/scripts/cargo.sh"
# shellcheck source=images/oci.sh
. "$ROOT/images/oci.sh"

cd "$ROOT"
out=$DIST/release-$TAG

check_commit() {
    local changes tagged
    changes=$(git status --porcelain --untracked-files=normal)
    [[ -z $changes ]] || die "a release is made from a commit; commit or remove these first:"$'\n'"$changes"
    [[ $(git rev-parse HEAD) == "$REVISION" ]] || die "the checkout has left commit $REVISION; run this again"
    tagged=$(git rev-parse --quiet --verify "refs/tags/v$VERSION^{commit}") || return 0
    [[ $tagged == "$REVISION" ]] || die "v$VERSION is the tag of another commit; check that out, or raise the version"
}

# The first section of CHANGELOG.md, with its heading.
notes() { awk '/^## / {sections++} sections == 1' CHANGELOG.md; }

check_versions() {
    local key found
    for key in version appVersion; do
        found=$(sed -n "s/^$key: *//p" charts/braid/Chart.yaml | tr -d \"\')
        [[ $found == "$VERSION" ]] || die "the chart's $key is $found, and Cargo.toml has $VERSION; make them agree"
    done
    [[ -e CHANGELOG.md ]] || die "CHANGELOG.md is missing; write the notes under the heading \"## $VERSION\""
    found=$(notes | awk 'NR == 1 {gsub(/[][]/, "", $2); print $2}')
    [[ $found == "$VERSION" ]] || die "CHANGELOG.md begins with ${found:-no release}; put the notes under \"## $VERSION\" at its top"
    [[ $(notes | sed 1d) == *[![:space:]]* ]] || die "CHANGELOG.md says nothing under $VERSION; write the notes"
}

# Their names differ between releases and builds, so that they can all share a download page.
collect() { # DIST FILES
    local arch sbom
    for arch in "${ARCHITECTURES[@]}"; do
        cp "$(folder_for "$arch" "$1/bin")/kubectl-braid" "$2/kubectl-braid-$TAG-linux-$arch"
    done
    cp "$1/kubectl-braid.cdx.json" "$2/kubectl-braid-$TAG.cdx.json"
    for sbom in "$1"/images/*.cdx.json; do cp "$sbom" "$2/braid-$TAG-${sbom##*/}"; done
    cp "$1/braid-$TAG.tgz" "$2/"
    cp "$1/braid-images.tar" "$2/braid-$TAG-images.tar"
    cp "$1/rke2/braid.yaml" "$2/braid-$TAG-rke2.yaml"
    cp "$1/k3s/braid.yaml" "$2/braid-$TAG-k3s.yaml"
    cp "$1/THIRD-PARTY-LICENSES" "$2/braid-$TAG-third-party-licenses.txt"
    # Relative links would lead nowhere from a download page.
    notes | sed -E 's/\[([^][]*)\]\([^):]*\)/\1/g' >"$2/braid-$TAG-notes.md"
    reproducible_tar "${1%/*}" "${1##*/}" | gzip -n >"$2/braid-$TAG-dist.tar.gz"
}

[[ ${PROFILE:-release} == release ]] || die "a release is optimised; leave PROFILE out"
REVISION=$(git rev-parse HEAD) || die "a release is made from a commit, and git cannot read $ROOT; use a clone"
export REVISION SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
check_commit
check_versions

mkdir -p "$DIST"
work=$(mktemp -d "$DIST/release.XXXXXX")
trap 'rm -rf "$work"' EXIT
for step in build dist; do DIST=$work/braid-$TAG "scripts/$step.sh"; done
mkdir "$work/files"
collect "$work/braid-$TAG" "$work/files"
(cd "$work/files" && LC_ALL=C && sha256sum -- * >../SHA256SUMS && mv ../SHA256SUMS .)
check_commit # the build took a while
rm -rf "$out"
mv "$work/files" "$out"
say "the release is in $out; to publish it, tag this commit v$VERSION and upload those files"
