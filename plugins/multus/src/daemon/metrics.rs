//! The daemon's Prometheus metrics.

use braid_service::metrics::Calls;
use http::{Method, StatusCode};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub(super) struct Metrics {
    requests: Family<[(&'static str, String); 3], Counter>,
    pub(super) calls: Calls,
    pub(super) queue_depth: Gauge,
    pub(super) ready: Gauge,
    pub(super) bypassed: Gauge,
    pub(super) gone_sandboxes: Gauge,
    pub(super) broken_interfaces: Gauge,
    pub(super) repaired_interfaces: Counter,
}

impl Metrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let mut gauge = |name: &str, help: &str| {
            let gauge = Gauge::default();
            registry.register(format!("braid_multus_{name}"), help, gauge.clone());
            gauge
        };
        let queue_depth = gauge("queue_depth", "Calls that are waiting for their turn");
        let ready = gauge("ready", "1 if new pods on this node go through Multus and can get their networks");
        let bypassed = gauge("bypassed_pods", "Pods that asked for networks and were started without Multus");
        let gone_sandboxes = gauge("gone_sandboxes", "Sandboxes that are gone and whose networks are not yet removed");
        let broken_interfaces = gauge("broken_interfaces", "Pods' interfaces that went with their parent link");
        let repaired_interfaces = Counter::default();
        let help = "Interfaces that were made again after their parent link returned";
        registry.register("braid_multus_repaired_interfaces", help, repaired_interfaces.clone());
        let requests = Family::default();
        registry.register("multus_server_request", "Requests on the daemon's socket", requests.clone());
        Self {
            requests,
            calls: Calls::register(registry, "braid_multus"),
            queue_depth,
            ready,
            bypassed,
            gone_sandboxes,
            broken_interfaces,
            repaired_interfaces,
        }
    }

    pub(super) fn count_request(&self, handler: &'static str, method: &Method, status: StatusCode) {
        let method = match *method {
            Method::GET => "get",
            Method::POST => "post",
            _ => "other",
        };
        let labels = [("handler", handler), ("code", status.as_str()), ("method", method)];
        self.requests.get_or_create(&labels.map(|(name, value)| (name, value.to_owned()))).inc();
    }
}
