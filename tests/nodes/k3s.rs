//! A node whose only iptables is the one that k3s bundles, on the runtime's `PATH`.

use braid_testkit::{Cluster, ClusterPod};
use serde_json::json;

use crate::site::{BIN_DIR, ON_METAL, Site};

const BUNDLED: &str = "/var/lib/rancher/k3s/data/current/bin";
const ADDRESS: &str = "10.10.0.11";
const POD_BEFORE_BRAID: (&str, u16) = ("before-braid", 18080);

/// Starts a pod whose host port k3s's own portmap opens.
pub fn start_pod_before_braid(cluster: &Cluster) {
    serve(cluster, POD_BEFORE_BRAID).wait_running();
}

/// A pod that answers with its name on a host port.
fn serve<'a>(cluster: &'a Cluster, (name, port): (&str, u16)) -> ClusterPod<'a> {
    let mut pod = Cluster::pod_manifest("default", name, ON_METAL, "");
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["sh", "-c", format!("echo {name} >/tmp/index.html; exec httpd -f -p 80 -h /tmp")]);
    container["ports"] = json!([{"containerPort": 80, "hostPort": port}]);
    cluster.apply(&pod);
    cluster.pod("default", name)
}

fn assert_port_works_and_goes_with_its_pod(cluster: &Cluster, (name, port): (&str, u16)) {
    let rules = || {
        let all = cluster.on_node(ON_METAL, &format!("{BUNDLED}/aux/iptables-save -t nat"));
        all.lines().filter(|rule| rule.contains(&format!(" {port} "))).map(str::to_owned).collect::<Vec<_>>()
    };
    let fetch = format!("busybox timeout 2 busybox wget -qO- http://{ADDRESS}:{port}/ || true");
    cluster.wait("the host port to answer", || (cluster.on_fabric(&fetch).trim() == name).then_some(()));
    assert!(rules().iter().any(|rule| rule.contains("-j DNAT")), "{:?}", rules());

    cluster.pod("default", name).delete();
    assert_eq!(rules(), [""; 0]);
}

#[test]
fn a_host_port_works_and_its_rules_go_with_the_pod() {
    let site = Site::with(ON_METAL);
    assert_eq!(site.on_node(ON_METAL, "for name in iptables iptables-restore nft; do command -v $name || :; done"), "");
    let port = ("after-braid", 18081);
    let pod = serve(&site, port);
    let outcome = site.wait("the pod to start or fail", || {
        pod.events().into_iter().find(|event| event.starts_with("Warning") || event.starts_with("Normal Started"))
    });
    assert!(outcome.starts_with("Normal"), "{outcome}");
    assert_eq!(pod.network_status()[0]["name"], "primary");
    assert_port_works_and_goes_with_its_pod(&site, port);
}

#[test]
fn the_rules_of_a_pod_from_before_braid_go_with_it() {
    assert_port_works_and_goes_with_its_pod(&Site::with(ON_METAL), POD_BEFORE_BRAID);
}

#[test]
fn the_installer_replaces_the_links_of_k3s_and_not_the_executable_behind_them() {
    let site = Site::with(ON_METAL);
    let version = |folder: &str| site.on_node(ON_METAL, &format!("{folder}/portmap 2>&1"));
    assert!(version(BIN_DIR).contains("Braid"), "{}", version(BIN_DIR));
    let launcher = site.on_node(ON_METAL, &format!("head -n1 {BIN_DIR}/portmap"));
    assert_eq!(launcher, format!("#!{BIN_DIR}/.braid/portmap --via\n"));
    assert!(!version(BUNDLED).contains("Braid"), "{}", version(BUNDLED));
}
