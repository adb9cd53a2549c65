#!/bin/bash
# Takes a snapshot of the etcd on loopback, or makes a data folder from one, with etcd's own tools.
#
#   etcd-snapshot.sh save FILE
#   etcd-snapshot.sh restore FILE DATA_DIR    etcd must be stopped; the folder is replaced
#
# The revision is not bumped, so resource versions go back and are then used again: the harder case for a client.
set -euo pipefail
shopt -s inherit_errexit
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/../../scripts/env.sh"

etcdctl=$(type -P etcdctl) || die "etcdctl is missing; run make setup"
case ${1:-} in
save) "$etcdctl" --endpoints http://127.0.0.1:2379 snapshot save "$2" ;;
restore)
    # etcd 3.5 moved this command to etcdutl, and 3.6 has it only there.
    restorer=${etcdctl%/*}/etcdutl
    [[ -x $restorer ]] || restorer=$etcdctl
    "$restorer" snapshot restore "$2" --data-dir "$3.restored"
    rm -rf --one-file-system "$3"
    mv "$3.restored" "$3"
    ;;
*) die "the command must be save or restore" ;;
esac
