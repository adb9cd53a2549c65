//! Many pods at once on the local cluster. Each run has a new cluster, whose nodes run one side's daemons directly.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use braid_testkit::{Cluster, NODES, project};
use serde_json::{Value, json};

use super::stack::{self, CONF, DAEMON_CONFIG, FLAT_FILE, Ipam, PLUGINS};
use crate::report::{Figure, Row, Target};
use crate::{Bench, Side, controller};

const KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
const NETWORKS: [&str; 4] = ["a", "b", "c", "d"];

pub(crate) fn run(bench: &Bench) {
    let count = bench.scale(100);
    let variants = [(&[][..], Ipam::Whereabouts), (&NETWORKS, Ipam::Whereabouts), (&NETWORKS, Ipam::Static)];
    let round = |_| variants.map(|(networks, ipam)| until_running(bench.braid(), count, networks, ipam));
    let rounds = Vec::from_iter((0..bench.scale(3)).map(round));
    let [plain, ours, with_static] = [0, 1, 2].map(|variant| Figure::median(rounds.iter().map(|times| times[variant])));
    let peer = bench.upstream().map(|side| until_running(side, count, &NETWORKS, Ipam::Whereabouts).into());
    let work = format!("{count} pods with 4 Whereabouts networks on the local cluster, until all run");
    Row::new(work, (ours, peer)).reference("with no extra network", plain).target(Target::WithinReference(1.1)).print();
    Row::new("… the same without Whereabouts: with `static` addresses", (with_static, None))
        .reference("with no extra network", plain)
        .print();
}

fn until_running(side: Side<'_>, count: usize, networks: &[&str], ipam: Ipam) -> Duration {
    let cluster = Cluster::start();
    install(&cluster, side);
    for (name, range) in networks.iter().zip(100..) {
        cluster.create_network("default", name, &stack::macvlan(name, "eth1", ipam, range));
    }
    let has_allocator = ipam == Ipam::Whereabouts;
    let _controller = (side.is_braid && has_allocator).then(|| {
        let program = side.dir.join("braid-controller");
        let script = r#"WHEREABOUTS_NAMESPACE=kube-system exec "$0" --kubeconfig "$KUBECONFIG""#;
        let running = cluster.spawn_on_fabric(&["sh", "-c", script, &program.to_string_lossy()]);
        cluster.wait("the hints", || {
            let leases = cluster.get(&["leases", "-n", "kube-system"]);
            let mirrored = controller::count_mirrored(&controller::hints(leases["items"].as_array()?));
            (mirrored >= networks.len()).then_some(())
        });
        running
    });
    let pod = |n: usize| Cluster::pod_manifest("default", &format!("p{n}"), NODES[n % 2], &networks.join(","));
    let pods = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..count).map(pod))});
    let watch =
        cluster.spawn_on_fabric(&["kubectl", "get", "pods", "-w", "-oname", "--field-selector=status.phase=Running"]);

    let started = Instant::now();
    cluster.apply(&pods);
    while watch.output().lines().filter(|line| line.starts_with("pod/")).collect::<BTreeSet<_>>().len() < count {
        assert!(started.elapsed() < Duration::from_secs(1200), "the pods do not start");
        std::thread::sleep(Duration::from_millis(100));
    }
    let took = started.elapsed();

    let addresses = |pod: &Value| {
        let status = pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/network-status"].as_str().unwrap_or("[]");
        let entries: Vec<Value> = serde_json::from_str(status).expect("network-status is a list");
        entries.into_iter().skip(1).map(|entry| entry["ips"][0].to_string())
    };
    let pods = cluster.get(&["pods"]);
    let all = Vec::from_iter(pods["items"].as_array().into_iter().flatten().flat_map(addresses));
    assert_eq!(all.len(), count * networks.len(), "a network is missing");
    assert!(!has_allocator || BTreeSet::from_iter(&all).len() == all.len(), "an address was issued twice");
    took
}

fn install(cluster: &Cluster, side: Side<'_>) {
    let crds = project().join("charts/braid/files/crds");
    let token = cluster.on_fabric(&format!(
        "{{ kubectl create -f {}; kubectl wait --for=condition=Established --timeout=300s crd --all
           kubectl create clusterrolebinding bench --clusterrole=cluster-admin --serviceaccount=default:default; }} >&2
         kubectl create token default",
        crds.display()
    ));
    let (token, server, account) = (token.trim(), "10.10.0.1", "/run/secrets/kubernetes.io/serviceaccount");
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "current-context": "c",
        "clusters": [{"name": "c", "cluster":
            {"server": format!("https://{server}:6443"), "certificate-authority": "/etc/kubernetes/ca.crt"}}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "kube-system"}}]});
    let (flat_file, daemon_config) = (stack::flat_file(KUBECONFIG), stack::daemon_config());
    let agent = format!("/opt/cni/bin/ip-control-loop --kubeconfig {KUBECONFIG} >/var/log/agent.log 2>&1");
    let agent = if side.is_braid { format!("CNI_CONF_DIR=/etc/cni/net.d setsid -f {agent}") } else { String::new() };
    for node in NODES {
        for program in PLUGINS.iter().chain(&["portmap", "static", "multus-daemon", "ip-control-loop"]) {
            let destination = cluster.node_path(node, "/opt/cni/bin").join(program);
            std::fs::copy(side.dir.join(program), destination).unwrap_or_else(|error| panic!("{program}: {error}"));
        }
        let script = format!(
            "mkdir -p {account} /etc/cni/net.d/whereabouts.d; cp /etc/kubernetes/ca.crt {account}
             printf default >{account}/namespace
             printf %s '{token}' >{account}/token; echo '{kubeconfig}' >{KUBECONFIG}
             echo '{flat_file}' >{FLAT_FILE}; echo '{daemon_config}' >{DAEMON_CONFIG}
             export NODENAME={node} MULTUS_NODE_NAME={node}
             exec </dev/null >/var/log/multus.log 2>&1
             {agent}
             export KUBERNETES_SERVICE_HOST={server} KUBERNETES_SERVICE_PORT=6443
             setsid -f /opt/cni/bin/multus-daemon -config {DAEMON_CONFIG}"
        );
        cluster.on_node(node, &script);
    }
    for node in NODES {
        let read = |path: &str| std::fs::read_to_string(cluster.node_path(node, path)).unwrap_or_default();
        let agent_serves = || !side.is_braid || read("/var/log/agent.log").contains("serving the plugin");
        cluster.wait("the daemons", || (!read(CONF).is_empty() && agent_serves()).then_some(()));
    }
}
