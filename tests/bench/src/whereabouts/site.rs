//! One installation of Whereabouts: a namespace on the API server, with one range and the nodes that use it.

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use braid_testkit::{ApiServer, Cni, Daemon, Host, in_parallel};
use serde_json::{Value, json};

use crate::Side;
use crate::call::Call;
use crate::controller::{self, wait_long};

const RANGE: &str = "10.0.0.0/13";
const POOL: &str = "10.0.0.0-13";
const FIRST: u32 = Ipv4Addr::new(10, 0, 0, 0).to_bits();
/// The controller mirrors no larger pool.
const LARGEST_MIRROR: usize = 10_000;
/// The pod whose reservation is copied. Its number appears nowhere else in the object.
const MODEL_POD: usize = 987_654_321;
/// Pods from this number on are used only to warm an agent up.
const WARM_UP_POD: usize = 900_000_000;
/// Longer than the controller waits before it writes a hint or a pool.
const SETTLING_TIME: Duration = Duration::from_secs(3);
const CONF_DIR: &str = "/etc/cni/net.d";
const KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
pub(super) const RESERVATIONS: &str = "overlappingrangeipreservations";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    /// The network names none.
    Auto,
    Pool,
    PerAddress,
}

impl Storage {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Auto => "default settings",
            Self::Pool => "pool storage",
            Self::PerAddress => "per-address storage",
        }
    }
}

/// The controller reads every namespace's networks, so there is one site at a time on a server.
pub(super) struct Site<'a> {
    pub(super) api: &'a ApiServer,
    namespace: String,
    storage: Storage,
    pub(super) config: Value,
}

pub(super) struct Node<'a> {
    pub(super) host: Host,
    name: String,
    side: Side<'a>,
    call: Cni,
}

impl<'a> Site<'a> {
    pub(super) fn new(api: &'a ApiServer, storage: Storage) -> Self {
        Self::with_size(api, storage, None)
    }

    /// With `size`, the range ends after that many addresses.
    pub(super) fn with_size(api: &'a ApiServer, storage: Storage, size: Option<usize>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("site{}", COUNT.fetch_add(1, Ordering::Relaxed));
        api.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": namespace}})));
        let mut ipam = json!({"type": "whereabouts", "range": RANGE});
        match storage {
            Storage::Auto => {}
            Storage::Pool => ipam["storage"] = "pool".into(),
            Storage::PerAddress => ipam["storage"] = "per-address".into(),
        }
        if let Some(size) = size {
            ipam["range_end"] = address(size).to_string().into();
        }
        let config = json!({"cniVersion": "1.0.0", "name": "net", "type": "whereabouts", "ipam": ipam});
        api.create_network(&namespace, "net", &config);
        Self { api, namespace, storage, config }
    }

    /// Starts Braid's controller, and waits until the nodes can rely on it. Upstream has none.
    pub(super) fn controller(&self, side: Side<'_>) -> Option<Daemon> {
        let is_usable =
            |hint: &Value| hint["pool"] == POOL && (hint["mirrored"] == true || self.storage != Storage::Auto);
        controller::start_and_wait(self.api, side, &self.namespace, |hints| hints.iter().any(is_usable))
    }

    pub(super) fn start_controller(&self, side: Side<'_>, flags: &[&str]) -> Daemon {
        controller::start(self.api, side, &self.namespace, flags)
    }

    /// Has each node use the range once, and waits until the controller has caught up with that.
    pub(super) fn warm_up(&self, nodes: &[Node<'_>]) {
        in_parallel(&Vec::from_iter(nodes.iter().zip(WARM_UP_POD..)), 4, |(node, pod)| add(&node.pod(*pod)));
        self.settle();
    }

    /// Waits until the controller has written what earlier calls gave it to write.
    pub(super) fn settle(&self) {
        std::thread::sleep(SETTLING_TIME);
    }

    /// A node with the side's plugin installed.
    pub(super) fn node<'s>(&self, side: Side<'s>, name: &str) -> Node<'s> {
        let host = self.api.host().sibling();
        let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": ApiServer::URL, "certificate-authority": self.api.ca_file()}}],
            "users": [{"name": "u", "user": {"token": ApiServer::TOKEN}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": self.namespace}}]});
        host.write(KUBECONFIG, kubeconfig.to_string());
        let flat_file = json!({"kubernetes": {"kubeconfig": KUBECONFIG}, "log_level": "error"});
        host.write(&format!("{CONF_DIR}/whereabouts.d/whereabouts.conf"), flat_file.to_string());
        // One namespace serves all the node's sandboxes: an IPAM plugin only looks at it.
        let call = Cni::new(&host.sandbox("shared"), &self.config).path(&[side.dir]).env("NODENAME", name);
        Node { host, name: name.to_owned(), side, call }
    }

    pub(super) fn nodes<'s>(&self, side: Side<'s>, count: usize) -> Vec<Node<'s>> {
        in_parallel(&Vec::from_iter(0..count), 4, |n| self.node(side, &format!("node{n}")))
    }

    /// Makes the addresses at these offsets held, by copying what one real ADD of the side's wrote on another node.
    pub(super) fn hold(&self, side: Side<'_>, offsets: impl IntoIterator<Item = usize>) {
        let offsets = Vec::from_iter(offsets);
        let Some(&last) = offsets.last() else { return };
        let call = self.node(side, "elsewhere").pod(MODEL_POD);
        let mut model = self.api.must("GET", &format!("{}/{}", self.path(RESERVATIONS), add(&call).0), None);
        model["metadata"].as_object_mut().expect("metadata").remove("resourceVersion");
        call.cni.del();

        let (model, number) = (model.to_string(), |offset: usize| 100_000_000 + offset);
        let copy = |&offset: &usize| {
            let owned = model.replace(&MODEL_POD.to_string(), &number(offset).to_string());
            let mut copy: Value = serde_json::from_str(&owned).expect("JSON");
            copy["metadata"]["name"] = address(offset).to_string().into();
            copy["metadata"]["uid"] = format!("00000000-0000-4000-8000-{offset:012}").into();
            copy
        };
        self.api.store(RESERVATIONS, offsets.iter().map(copy));
        if self.storage != Storage::PerAddress && offsets.len() <= LARGEST_MIRROR {
            let entry = |&offset: &usize| {
                let (id, podref) = (format!("{:064}", number(offset)), format!("default/pod-{}", number(offset)));
                (offset.to_string(), json!({"id": id, "podref": podref, "ifname": "net1"}))
            };
            let patch = json!({"spec": {"allocations": offsets.iter().map(entry).collect::<Value>()}});
            self.api.must("PATCH", &format!("{}/{POOL}", self.path("ippools")), Some(&patch));
        }
        let cached = format!("{}/{}?resourceVersion=0", self.path(RESERVATIONS), address(last));
        wait_long("the API server's cache to have the reservations", || self.api.get(&cached).is_some());
    }

    /// How many reservations and how many pool entries there are.
    pub(super) fn records(&self) -> (usize, usize) {
        let entries = |pool: &Value| pool["spec"]["allocations"].as_object().map_or(0, serde_json::Map::len);
        (self.api.list(&self.path(RESERVATIONS)).len(), self.api.list(&self.path("ippools")).iter().map(entries).sum())
    }

    fn path(&self, plural: &str) -> String {
        format!("/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/{}/{plural}", self.namespace)
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let networks =
                format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions", self.namespace);
            self.api.must("DELETE", &networks, None);
        }
    }
}

fn address(offset: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(FIRST + u32::try_from(offset).expect("a small offset"))
}

impl Node<'_> {
    pub(super) fn agent(&self) -> Option<Daemon> {
        start_agent(&self.host, self.side, &self.name, KUBECONFIG.as_ref())
    }

    /// The call for a pod. A number stands for the same sandbox on any node.
    pub(super) fn pod(&self, number: usize) -> Call {
        let args =
            format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=pod-{number};K8S_POD_UID=uid-{number}");
        Call::new(self.side, self.call.clone().env("CNI_CONTAINERID", &format!("{number:064}")).args(&args))
    }
}

/// Starts Braid's agent and waits until it serves. Upstream's takes no part in ADD or DEL.
pub(crate) fn start_agent(host: &Host, side: Side<'_>, node: &str, kubeconfig: &Path) -> Option<Daemon> {
    side.is_braid.then(|| {
        let mut command = host.command(side.dir.join("ip-control-loop"));
        command.arg("--kubeconfig").arg(kubeconfig).arg("--metrics-address=");
        command.env("NODENAME", node).env("CNI_CONF_DIR", CONF_DIR);
        let agent = Daemon::start(command);
        agent.wait_for_log("serving the plugin");
        agent
    })
}

/// An ADD's address and time.
pub(super) fn add(call: &Call) -> (String, Duration) {
    let (result, took) = call.timed("ADD");
    let address = result["ips"][0]["address"].as_str().and_then(|text| text.split_once('/')).expect("an address");
    (address.0.to_owned(), took)
}
