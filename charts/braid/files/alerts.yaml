groups:
  - name: braid
    rules:
      - alert: BraidDaemonDown
        expr: up{braid_component!=""} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Braid's {{ $labels.braid_component }} daemon on {{ $labels.node }} does not answer."
          description: Run `kubectl braid doctor`, and read the pod's log.
      - alert: BraidCallsFailing
        expr: |
          sum by (node, verb, braid_component) (rate(braid_multus_call_duration_seconds_count{outcome="failure"}[10m])) > 0
          or sum by (node, verb, braid_component) (rate(braid_whereabouts_call_duration_seconds_count{outcome="failure"}[10m])) > 0
          or sum by (node, verb, braid_component) (rate(braid_dhcp_call_duration_seconds_count{outcome="failure"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.verb }} keeps failing in {{ $labels.braid_component }} on {{ $labels.node }}."
          description: The cause is in the pod's events. `kubectl braid pod NAME` shows it.
      - alert: BraidPodMissingNetworks
        expr: braid_multus_bypassed_pods > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.node }} run without the networks that they asked for."
          description: "`kubectl braid doctor` names them. Delete them, so that they start again with Multus."
      - alert: BraidNetworkBroken
        expr: braid_multus_broken_interfaces > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.node }} have lost interfaces along with a parent link."
          description: "`kubectl braid doctor` names the pods and the link. Make that link again, and set it up."
      - alert: BraidNodeHeld
        # From kube-state-metrics: nothing of Braid runs on such a node.
        expr: |
          max by (node) (kube_node_spec_taint{key="node.kubernetes.io/not-ready", effect="NoSchedule"})
          and on (node) kube_node_status_condition{condition="Ready", status="true"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} takes no pods, because Multus has not been ready there."
          description: "`kubectl braid doctor` gives the cause. Most often the node lacks Braid's images."
      - alert: BraidPoolNearlyFull
        # A range of one address is meant to be full.
        expr: max by (pool) (braid_whereabouts_pool_used / (braid_whereabouts_pool_size > 1)) >= 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.pool }} is {{ $value | humanizePercentage }} full."
          description: "`kubectl braid pools` shows its use. Widen the range, or free addresses."
      - alert: BraidAddressLost
        expr: increase(braid_whereabouts_lost_addresses_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A running pod on {{ $labels.node }} had an address that is another pod's."
          description: The pod has an event about it. Delete the pod, so that it starts again with an address of its own.
      - alert: BraidSweepFailing
        expr: increase(braid_whereabouts_sweep_failures_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Leaked addresses on {{ $labels.node }} are not being freed."
          description: The Whereabouts daemon's log has the cause.
      - alert: BraidLeaseNearExpiry
        expr: braid_dhcp_leases_near_expiry > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "DHCP leases on {{ $labels.node }} are not being renewed."
          description: Check the DHCP server. A pod loses its address when its lease ends.
      - alert: BraidLeaseLost
        expr: increase(braid_dhcp_leases_lost_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A running pod on {{ $labels.node }} has lost its DHCP address."
          description: The DHCP daemon's log names the pod and the reason.
      - alert: BraidVersionSkew
        expr: count(count by (version) (braid_build_info)) > 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Braid's daemons have been on different versions for an hour.
          description: A rollout is stuck, or an image's tag is pinned. `kubectl braid doctor` names the nodes.
  - name: braid-controller
    rules:
      - alert: BraidControllerNoLeader
        expr: absent(braid_controller_leader == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No braid-controller is leading, so Services on extra networks go stale, and pods get their addresses more slowly.
          description: Check that its pod is scheduled, and read its log.
  - name: braid-mirror
    rules:
      - alert: BraidControllerNotMirroring
        expr: max(braid_controller_leader == 1 unless braid_controller_mirroring == 1)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: braid-controller has not mirrored the IPPools for an hour, so every node writes them itself.
          description: The annotation whereabouts.braid/reason of the Lease braid-controller gives the cause.
      - alert: BraidPoolTooLarge
        expr: max by (pool) (braid_controller_pool_too_large) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Pool {{ $labels.pool }} has more addresses in use than its IPPool can list."
          description: Pods are not affected, but a rollback to upstream's Whereabouts is not possible.
  - name: braid-admission
    rules:
      - alert: BraidAdmissionNotRegistered
        expr: braid_controller_admission_registered == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The API server cannot use the webhook on {{ $labels.node }}, so mistakes in networks pass without a warning."
          description: The controller's log has the cause.
