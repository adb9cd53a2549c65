//! Braid's controller, which runs in a default install. Upstream has none.

use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Daemon, text};
use serde_json::Value;

use crate::Side;

pub(crate) fn start(api: &ApiServer, side: Side<'_>, namespace: &str, flags: &[&str]) -> Daemon {
    let mut command = api.host().command(side.dir.join("braid-controller"));
    command.arg("--kubeconfig").arg(api.controller_kubeconfig()).args(flags);
    command.env("WHEREABOUTS_NAMESPACE", namespace);
    let controller = Daemon::start(command);
    controller.wait_for_log("leading");
    controller
}

/// Starts it, and waits until it has promised to mirror and its hints are as `are_usable` wants them.
pub(crate) fn start_and_wait(
    api: &ApiServer,
    side: Side<'_>,
    namespace: &str,
    are_usable: impl Fn(&[Value]) -> bool,
) -> Option<Daemon> {
    side.is_braid.then(|| {
        let mut controller = start(api, side, namespace, &[]);
        wait_long("the promise to mirror", || {
            assert_eq!(controller.exited(), None, "the controller has ended");
            controller.log().contains("mirroring IPPools")
        });
        let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
        wait_long("the hints", || are_usable(&hints(&api.list(&leases))));
        controller
    })
}

pub(crate) fn hints(leases: &[Value]) -> Vec<Value> {
    let hint = |lease: &Value| serde_json::from_str(text(&lease["metadata"]["annotations"]["whereabouts.braid/hint"]));
    leases.iter().flat_map(hint).collect()
}

pub(crate) fn count_mirrored(hints: &[Value]) -> usize {
    hints.iter().filter(|hint| hint["mirrored"] == true).count()
}

/// Reading the largest range can take longer than a test would wait.
pub(crate) fn wait_long(what: &str, mut check: impl FnMut() -> bool) {
    let started = Instant::now();
    while !check() {
        assert!(started.elapsed() < Duration::from_secs(600), "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}
