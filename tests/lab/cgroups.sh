# shellcheck shell=bash
# Each node has a cgroup of its own, which it sees as the root, and so its own /kubepods.

is_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

# Prints, for each hierarchy: NAME CONTROLLERS PREFIX. A node's cgroup is PREFIX-NODE.
list_cgroups() {
    local lab controllers path name
    lab=braid-lab-$(sha256 <<<"$STATE" | cut -c1-12)
    if is_cgroup_v2; then
        # A v2 cgroup that holds processes, as the caller's does, cannot hand controllers to a child.
        enable_controllers /sys/fs/cgroup ||
            die "cannot enable controllers in /sys/fs/cgroup; in a container, first move its processes to a child cgroup"
        echo ". v2 /sys/fs/cgroup/$lab"
        return
    fi
    while IFS=: read -r _ controllers path; do
        name=${controllers#name=}
        name=${name:-unified}
        # Below the caller's cgroup, so that the caller's limits still apply.
        [[ ! -d /sys/fs/cgroup/$name ]] || echo "$name ${controllers:-v2} /sys/fs/cgroup/$name${path%/}/$lab"
    done </proc/self/cgroup
}

enable_controllers() { # CGROUP
    sed -E 's/[^ ]+/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

join_cgroups() { # NODE
    local name prefix
    while read -r name _ prefix; do
        mkdir -p "$prefix-$1"
        if [[ $name == cpuset ]]; then
            cat "${prefix%/*}/cpuset.cpus" >"$prefix-$1/cpuset.cpus"
            cat "${prefix%/*}/cpuset.mems" >"$prefix-$1/cpuset.mems"
        fi
        echo 0 >"$prefix-$1/cgroup.procs"
    done <"$STATE/cgroups"
}

mount_cgroups() { # DIRECTORY; in the node's cgroup namespace
    local name controllers
    if is_cgroup_v2; then
        mount -t cgroup2 cgroup2 "$1"
        mkdir "$1/init"
        echo 0 >"$1/init/cgroup.procs"
        enable_controllers "$1"
        return
    fi
    mount -t tmpfs -o mode=755 tmpfs "$1"
    while read -r name controllers _; do
        mkdir "$1/$name"
        case $controllers in
        v2) mount -t cgroup2 cgroup2 "$1/$name" ;;
        name=*) mount -t cgroup -o "none,$controllers" cgroup "$1/$name" ;;
        *) mount -t cgroup -o "$controllers" cgroup "$1/$name" ;;
        esac
    done <"$STATE/cgroups"
}

remove_cgroups() { # NODE
    local prefix
    while read -r _ _ prefix; do
        [[ ! -d $prefix-$1 ]] || find "$prefix-$1" -depth -type d -exec rmdir {} + || return 1
    done <"$STATE/cgroups"
}
