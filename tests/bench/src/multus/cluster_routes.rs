//! What `keepClusterRoutes` adds to the ADD of a pod whose extra network takes the default route.

use braid_testkit::ApiServer;
use serde_json::json;

use super::node::Node;
use super::quiet_add;
use super::stack::{self, DAEMON_CONFIG, Ipam};
use crate::Bench;
use crate::report::{Figure, Row, Target};

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    let node = Node::new(api, bench.braid());
    let mut config = stack::daemon_config();
    config["clusterCIDR"] = "172.16.0.0/12".into();
    node.host.write(DAEMON_CONFIG, config.to_string());
    let ipam = json!({"type": "host-local", "subnet": "172.16.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": format!("br-{}", node.name), "ipam": ipam});
    let primary = json!({"cniVersion": "1.0.0", "name": "primary", "plugins": [bridge]});
    node.host.write("/etc/cni/net.d/10-primary.conflist", primary.to_string());
    let _daemon = node.daemon(bench.braid());

    let [with, without] = [("with-key", true, 250), ("without-key", false, 251)].map(|(name, key, range)| {
        let mut config = stack::macvlan(name, &node.name, Ipam::HostLocal, range);
        (config["keepClusterRoutes"], config["ipam"]["routes"]) = (key.into(), json!([{"dst": "0.0.0.0/0"}]));
        api.create_network(&node.name, name, &config);
        node.pods(&[name.to_owned()], bench.scale(40) + 1)
    });
    // In alternation, and without the first pair, which makes the bridge and starts the watch.
    let times: Vec<_> =
        with.iter().zip(&without).map(|(with, without)| (quiet_add(with), quiet_add(without))).collect();
    assert!(with[0].sandbox.sh("ip route show 10.43.0.0/24").contains("eth0"), "the key has had no effect");
    let added = Figure::median(times[1..].iter().map(|(with, without)| with.saturating_sub(*without)));
    Row::new("What `keepClusterRoutes` adds to a pod's ADD", (added, None)).target(Target::AtMostMillis(3.0)).print();
}
