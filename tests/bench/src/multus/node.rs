//! A node without a kubelet, with one side's plugins and a bridge as its primary CNI.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use braid_testkit::{ApiServer, Cni, Daemon, Host, Sandbox, in_parallel, wait_until};
use serde_json::{Value, json};

use super::stack::{self, CONF, DAEMON_CONFIG, FLAT_FILE, Ipam, PLUGINS};
use crate::call::Call;
use crate::{BIN, Side, controller};

const ANNOTATIONS: &str = "io.kubernetes.cri.pod-annotations";

pub(super) struct Node<'a> {
    api: &'a ApiServer,
    side: Side<'a>,
    pub(super) host: Host,
    /// Also that of its pods' namespace, and of its parent link.
    pub(super) name: String,
    /// The primary's one plugin, and then each extra network.
    configs: RefCell<Vec<Value>>,
}

pub(super) struct Pod {
    pub(super) sandbox: Sandbox,
    /// What containerd would run.
    pub(super) call: Call,
    path: String,
}

/// All nodes share one network namespace, so names and ranges are numbered across them.
fn next(counter: &AtomicUsize) -> usize {
    counter.fetch_add(1, Ordering::Relaxed)
}

impl<'a> Node<'a> {
    pub(super) fn new(api: &'a ApiServer, side: Side<'a>) -> Self {
        static NODES: AtomicUsize = AtomicUsize::new(0);
        let (host, name) = (api.host().sibling(), format!("n{}", next(&NODES)));
        api.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": name}})));
        host.sh(&format!("ip link add {name} up type veth peer name far-{name}; ip link set far-{name} up"));
        let bridge = json!({"cniVersion": "1.0.0", "name": "primary", "type": "bridge", "bridge": format!("br-{name}"),
            "ipam": {"type": "host-local", "subnet": "172.16.0.0/16"}});
        let primary = json!({"cniVersion": "1.0.0", "name": "primary", "plugins": [bridge]});
        host.write("/etc/cni/net.d/10-primary.conflist", primary.to_string());
        host.write(DAEMON_CONFIG, stack::daemon_config().to_string());
        host.write(FLAT_FILE, stack::flat_file(&api.kubeconfig().to_string_lossy()).to_string());
        PLUGINS.iter().for_each(|plugin| side.install(&host, plugin));
        Self { api, side, host, name, configs: vec![bridge].into() }
    }

    pub(super) fn daemon(&self, side: Side<'_>) -> Daemon {
        self.timed_daemon(side).0
    }

    /// Starts the side's daemon, and waits until it has written its config and is watching the pods and the networks.
    pub(super) fn timed_daemon(&self, side: Side<'_>) -> (Daemon, Duration) {
        let mut command = self.host.command(side.dir.join("multus-daemon"));
        command.args(["-config", DAEMON_CONFIG]).env("MULTUS_NODE_NAME", &self.name).env("NODENAME", &self.name);
        command.envs(self.api.mount_service_account(&self.host, ApiServer::TOKEN));
        self.host.sh(&format!("rm -f {CONF}"));
        let (before, started) = (self.api.requests().len(), Instant::now());
        let daemon = Daemon::start(command);
        wait_until("the daemon's config", || self.host.read(CONF).is_some_and(|text| !text.is_empty()));
        wait_until("the daemon's watches", || {
            let requests = self.api.requests().split_off(before);
            ["watch pods", "watch network-attachment-definitions"].iter().all(|&watch| requests.contains(&watch.into()))
        });
        (daemon, started.elapsed())
    }

    /// Waits until it mirrors the pools of that many networks.
    pub(super) fn controller(&self, side: Side<'_>, networks: usize) -> Option<Daemon> {
        controller::start_and_wait(self.api, side, "kube-system", |hints| controller::count_mirrored(hints) >= networks)
    }

    pub(super) fn agent(&self, side: Side<'_>) -> Option<Daemon> {
        crate::whereabouts::start_agent(&self.host, side, &self.name, &self.api.kubeconfig())
    }

    /// Creates NetworkAttachmentDefinitions, and gives their names.
    pub(super) fn networks(&self, ipam: Ipam, count: usize) -> Vec<String> {
        static RANGES: AtomicUsize = AtomicUsize::new(0);
        let create = |_| {
            let range = next(&RANGES);
            let name = format!("lan{range}");
            let config = stack::macvlan(&name, &self.name, ipam, range);
            self.api.create_network(&self.name, &name, &config);
            self.configs.borrow_mut().push(config);
            name
        };
        (0..count).map(create).collect()
    }

    pub(super) fn sandboxes(&self, count: usize) -> Vec<Sandbox> {
        static LOTS: AtomicUsize = AtomicUsize::new(0);
        self.host.sandboxes(&format!("lot{}-", next(&LOTS)), count)
    }

    /// Creates pods that ask for `networks`, and their sandboxes. A daemon must have written its config.
    pub(super) fn pods(&self, networks: &[String], count: usize) -> Vec<Pod> {
        let config: Value = serde_json::from_str(&self.host.read(CONF).expect("the config")).expect("it is JSON");
        let mut annotations = json!({});
        if !networks.is_empty() {
            annotations["k8s.v1.cni.cncf.io/networks"] = networks.join(",").into();
        }
        let (api, node, side) = (self.api, &self.name, self.side);
        in_parallel(&self.sandboxes(count), 4, |sandbox| {
            let name = &sandbox.name;
            let object = api.create_pod(node, name, node, &annotations);
            let uid = object["metadata"]["uid"].as_str().expect("a UID");
            let args = format!(
                "IgnoreUnknown=1;K8S_POD_NAMESPACE={node};K8S_POD_NAME={name};K8S_POD_INFRA_CONTAINER_ID={name};K8S_POD_UID={uid}"
            );
            let mut call = Cni::new(sandbox, &config).path(&[BIN.as_ref()]).ifname("eth0").args(&args);
            if config["capabilities"][ANNOTATIONS] == true {
                call = call.with("runtimeConfig", json!({ANNOTATIONS: annotations}));
            }
            Pod {
                sandbox: sandbox.clone(),
                call: Call::new(side, call),
                path: format!("/api/v1/namespaces/{node}/pods/{name}"),
            }
        })
    }

    /// The calls that Multus would make for the primary and the first `extra` networks.
    pub(super) fn delegates(&self, sandbox: &Sandbox, extra: usize) -> Vec<Cni> {
        let call = |(n, config)| Cni::new(sandbox, config).path(&[BIN.as_ref()]).ifname(&format!("net{n}"));
        self.configs.borrow().iter().take(1 + extra).enumerate().map(call).collect()
    }

    /// The calls for all the networks, with fixed addresses that follow from the pod's number.
    pub(super) fn static_delegates(&self, sandbox: &Sandbox, pod: usize) -> Vec<Cni> {
        let with_address = |(n, call): (usize, Cni)| {
            let address = format!("10.{n}.{}.{}/16", pod / 200, 1 + pod % 200);
            call.with("ipam", json!({"type": "static", "addresses": [{"address": address}]}))
        };
        self.delegates(sandbox, self.configs.borrow().len()).into_iter().enumerate().map(with_address).collect()
    }
}

impl Pod {
    /// The floor of a daemon's work: the time of one change to an annotation.
    pub(super) fn bare_status_write(&self, api: &ApiServer) -> Duration {
        let (patch, started) = (json!({"metadata": {"annotations": {"floor": "x".repeat(300)}}}), Instant::now());
        api.must("PATCH", &format!("{}/status", self.path), Some(&patch));
        started.elapsed()
    }
}
