#!/bin/bash
# Pushes dist/images to a registry as REGISTRY/braid/IMAGE:TAG, with the credentials of `skopeo login` or `docker login`.
# SKOPEO_ARGS go to `skopeo copy`, such as --dest-tls-verify=false.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"

registry=${1:-}
[[ $registry ]] || die "no registry is named; run make push REGISTRY=HOST"
[[ -e $DIST/images/multus.tar ]] || die "$DIST has no images; run make dist first"
"$ROOT/scripts/setup.sh" push jq
read -ra flags <<<"${SKOPEO_ARGS:-}"
for archive in "$DIST"/images/*.tar; do
    # The tag is the one that the image was built with, so a FIPS build never replaces a plain one.
    name=$(tar -xOf "$archive" manifest.json | jq -r '.[0].RepoTags[0]')
    name=${registry%/}/${name#localhost/}
    say "pushing $name"
    skopeo copy --quiet --all "${flags[@]}" "oci-archive:$archive" "docker://$name"
done
say "install the chart with --set imageRegistry=${registry%/}"
