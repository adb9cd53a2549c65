//! ipvlan, which a host's kernel may lack. The test boots a guest kernel, and runs itself there.

use std::process::Command;

use braid_testkit::{braid, project, tool, try_run};
use serde_json::json;

use crate::lan::{Lan, address};
use crate::server::{OFTEN_RENEWED, Server};

const IN_GUEST: &str = "BRAID_IN_GUEST";
const PASSED: &str = "both leases were released";

#[test]
fn ipvlans_that_share_a_mac_acquire_renew_and_release_leases_of_their_own() {
    if std::env::var_os(IN_GUEST).is_none() {
        return boot();
    }
    let lan = Lan::new();
    lan.host.write("/etc/passwd", "root:x:0:0::/:\nnobody:x:65534:65534::/:\n");
    let (server, daemon) = (Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]), lan.daemon(&[]));
    let pods = ["first", "second"].map(|name| {
        let (pod, call) = lan.pod(name, json!({}));
        let call = call.plugin("ipvlan").with("type", "ipvlan");
        (address(&call.add()), pod, call)
    });
    assert_ne!(pods[0].0, pods[1].0);
    for (leased, pod, call) in &pods {
        assert_eq!(pod.ip("link show net1")[0]["linkinfo"]["info_kind"], "ipvlan");
        assert_eq!(pod.addresses("net1"), [format!("{leased}/24")]);
        server.wait_for_extension(leased);
        daemon.wait_for_log(&format!("sandbox=\"{}\" interface=\"net1\"}}: the lease is extended", pod.name));
        call.del();
        server.wait_for_release(leased);
    }
    crate::probes::probe_from_ipvlan_and_vlan();
    println!("{PASSED}");
}

fn boot() {
    let own = std::env::current_exe().unwrap();
    let mut guest = Command::new(project().join("tests/lab/vm.sh"));
    guest.args(["ip", "unshare", "nsenter", "setpriv", "mount", "find", "dnsmasq"].map(tool)).arg(&own);
    guest.args(["ipvlan", "dhcp"].map(|name| braid(name).canonicalize().unwrap()));
    guest.args(["--", "env", &format!("{IN_GUEST}=1")]).arg(&own).args(["guest::", "--nocapture"]);
    let console = try_run(&mut guest, "").unwrap_or_else(|console| panic!("{console}"));
    assert!(console.contains(PASSED), "{console}");
}
