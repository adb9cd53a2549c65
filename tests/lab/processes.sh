# shellcheck shell=bash
# Finding, entering, waiting for and stopping the lab's processes.

# No proxy settings or other variables of the caller get in, but two by which every Go program can save CPU.
CLEAN_ENV=(env -i "PATH=$PATH" "HOME=$STATE" "KUBECONFIG=$STATE/admin.conf" "LAB_STATE=$STATE"
    "XDG_CACHE_HOME=${CACHE%/braid}" "HELM_CACHE_HOME=$STATE/helm" ${GOGC:+"GOGC=$GOGC"}
    ${GOMAXPROCS:+"GOMAXPROCS=$GOMAXPROCS"}
    KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false) # over WebSockets, a busy kubectl drops the first output of an exec
NODE_ENV=(/usr/bin/env -i PATH=/lab/bin:/usr/sbin:/usr/bin HOME=/root)

wait_for() { # DESCRIPTION COMMAND...
    local what=$1 deadline=$((SECONDS + ${LAB_TIMEOUT:-300}))
    shift
    until ("$@") &>/dev/null; do
        if ((SECONDS > deadline)); then
            tail -n 5 "$STATE"/log/*.log "$STATE"/node?/var/log/*.log >&2 || true
            die "timed out waiting for $what"
        fi
        sleep 0.3
    done
}

# Records our PID as the host sees it, with our start time so that a reused PID is never signalled.
record_pid() { # NAME HOST_PROC
    local stat
    read -ra stat <"$2/self/stat"
    echo "${stat[0]} ${stat[21]}" >"$STATE/$1.pid"
}

pid_of() { # NAME
    local pid started stat
    { read -r pid started <"$STATE/$1.pid" && read -ra stat <"/proc/$pid/stat"; } 2>/dev/null || return 1
    # A process shows as a zombie once its first thread has ended, while the others still hold its sockets.
    [[ ${stat[21]} == "$started" && (${stat[2]} != Z || ${stat[19]} -gt 1) ]] && echo "$pid"
}

is_stopped() { ! pid_of "$1" >/dev/null; }

stop() { # NAME
    local pid
    pid=$(pid_of "$1") || return 0
    kill -KILL "$pid" || true # it may have just ended
    wait_for "$1 to stop" is_stopped "$1"
}

on_fabric() { # COMMAND...
    local pid
    pid=$(pid_of fabric) || die "no lab is up in $STATE"
    nsenter -t "$pid" -n -m -p -u --wdns="$PWD" "${CLEAN_ENV[@]}" "$@"
}

on_node() { # NODE COMMAND...
    local pid
    pid=$(pid_of "$1") || die "$1 is not running"
    nsenter -t "$pid" -n -m -p -u -i -C "${NODE_ENV[@]}" "${@:2}"
}

reap_orphans() {
    while :; do
        sleep 3600 &
        wait $! || true
    done
}
