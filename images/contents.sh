# shellcheck shell=bash
# Reads images/contents. Source this file after env.sh.

# Prints its lines, each with the first of its executables that the folder has.
image_contents() { # EXECUTABLES
    local image choices paths executable
    while read -r image choices paths; do
        for executable in ${choices//|/ }; do
            if [[ -x $1/$executable ]]; then
                echo "$image $executable $paths"
                continue 2
            fi
        done
        die "$1/${choices%%|*} is missing; build it first"
    done < <(grep -v '^#' "$ROOT/images/contents")
}
