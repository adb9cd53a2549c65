//! A healthy network's ADD while pods wait on a DHCP network that has no server.

use std::os::unix::net::UnixStream;
use std::process::Child;

use braid_testkit::{ApiServer, Daemon, wait_until};

use super::node::Node;
use super::quiet_add;
use super::stack::Ipam;
use crate::Bench;
use crate::report::{Figure, Row, Target};

const WAITING: usize = 8;

pub(crate) fn run(bench: &Bench) {
    let api = &ApiServer::start();
    let (side, count) = (bench.braid(), bench.scale(40));
    let node = Node::new(api, side);
    let mut dhcp = node.host.command(side.dir.join("dhcp"));
    dhcp.arg("daemon");
    let _daemons = (node.daemon(side), Daemon::start(dhcp));
    wait_until("the DHCP daemon", || UnixStream::connect(node.host.path("/run/cni/dhcp.sock")).is_ok());
    let (healthy, dead) = (node.networks(Ipam::HostLocal, 1), node.networks(Ipam::Dhcp, 1));
    let (pods, stuck) = (node.pods(&healthy, 1 + 2 * count), node.pods(&dead, WAITING));
    quiet_add(&pods[0]);
    let usual = Figure::median(pods[1..=count].iter().map(quiet_add));

    let mut shims: Vec<Child> = stuck.iter().map(|pod| pod.call.cni.spawn("ADD")).collect();
    wait_until("the pods to ask for leases", || stuck.iter().all(|pod| pod.sandbox.links().len() == 2));
    let meanwhile = Figure::median(pods[count + 1..].iter().map(quiet_add));
    for shim in &mut shims {
        assert!(shim.try_wait().expect("its status").is_none(), "a pod stopped waiting before the measurement ended");
        shim.kill().and_then(|()| shim.wait()).expect("the shim ends");
    }
    Row::new(format!("Pod ADD while {WAITING} pods wait on a DHCP network with no server"), (meanwhile, None))
        .reference("with none waiting", usual)
        .target(Target::WithinReference(1.5))
        .print();
}
