//! What an IPAMClaim adds to an ADD.

use braid_testkit::{ApiServer, project};
use serde_json::json;

use super::single::Series;
use super::site::{Site, Storage};
use crate::Bench;
use crate::report::{Figure, Row, Target};

/// An ordinary ADD's one request, and the two that an IPAMClaim may add.
const REQUESTS: f64 = 3.0;

pub(crate) fn run(bench: &Bench) {
    let (api, side, count) = (&ApiServer::start(), bench.braid(), bench.scale(30));
    api.kubectl(&["create", "-f", &project().join("charts/braid/files/optional-crds").to_string_lossy()]);
    api.kubectl(&["wait", "--for=condition=Established", "--timeout=120s", "crd", "--all"]);
    for n in 0..count {
        let claim = json!({"apiVersion": "k8s.cni.cncf.io/v1alpha1", "kind": "IPAMClaim",
            "metadata": {"name": format!("vm{n}")}, "spec": {"network": "net", "interface": ""}});
        api.must("POST", "/apis/k8s.cni.cncf.io/v1alpha1/namespaces/default/ipamclaims", Some(&claim));
    }
    let site = Site::new(api, Storage::Auto);
    let _controller = site.controller(side);
    let nodes = site.nodes(side, 2);
    let _agents = Vec::from_iter(nodes.iter().map(|node| node.agent()));
    site.warm_up(&nodes);
    let ordinary = Series::of(api, &nodes[0], count).add.time;
    for (n, (node, work)) in nodes.iter().zip(["a VM's first pod", "a migration's target"]).enumerate() {
        let add = |vm: usize| {
            let mut call = node.pod((n + 1) * 1000 + vm);
            call.cni = call.cni.with("ipamClaim", json!({"name": format!("vm{vm}"), "migrationTarget": n == 1}));
            let before = api.requests().len();
            (call.timed("ADD").1, api.requests().len() - before)
        };
        let (times, mut requests): (Vec<_>, Vec<_>) = (0..count).map(add).unzip();
        // The median leaves out the agents' audits.
        requests.sort_unstable();
        Row::new(format!("ADD with an IPAMClaim, {work}"), (Figure::median(times), None))
            .reference("with no claim", ordinary)
            .print();
        Row::new(
            format!("API requests of an ADD with an IPAMClaim, {work}"),
            (Figure::each(requests[count / 2], 1), None),
        )
        .target(Target::AtMost(REQUESTS))
        .print();
    }
}
