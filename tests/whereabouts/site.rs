//! One installation of Whereabouts: a namespace on the suite's API server, and the nodes that use it.
//!
//! Each node has a token that is bound to a pod there, under the chart's roles and policies. So a write that they do not
//! allow fails its test, unless the node goes through a relay.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, Once, PoisonError};

use braid_testkit::{ApiServer, Cni, Daemon, Host, braid};
use serde_json::{Value, json};

pub static API: LazyLock<ApiServer> = LazyLock::new(ApiServer::start);

pub const KUBECONFIG: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.kubeconfig";
pub const FLAT_FILE: &str = "/etc/cni/net.d/whereabouts.d/whereabouts.conf";
pub const STATE: &str = "/var/lib/cni/whereabouts";
pub const HINT: &str = "whereabouts.braid/hint";
pub const RESERVATIONS: &str = "overlappingrangeipreservations";
/// The account of every site's nodes, and its namespace.
pub const AGENT: &str = "agent";
pub const NODES_NAMESPACE: &str = "nodes";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// Bursts take turns, since each has all the processors busy.
pub fn burst() -> MutexGuard<'static, ()> {
    static BURST: Mutex<()> = Mutex::new(());
    BURST.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Node objects belong to the whole cluster, so the tests that make them take turns, and each starts with none.
pub fn no_nodes() -> MutexGuard<'static, ()> {
    static NODES: Mutex<()> = Mutex::new(());
    let turn = NODES.lock().unwrap_or_else(PoisonError::into_inner);
    API.must("DELETE", "/api/v1/nodes", None);
    turn
}

fn rules_of(program: &str) -> Value {
    let file = braid_testkit::project().join("charts/braid/files/whereabouts-rules.yaml");
    serde_saphyr::from_str::<Value>(&std::fs::read_to_string(file).unwrap()).unwrap()[program].take()
}

/// Gives the nodes' account one scope's rules.
fn agent_binding(scope: &str) -> Value {
    let name = format!("{AGENT}-{scope}");
    json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": AGENT, "namespace": NODES_NAMESPACE}]})
}

/// Makes the nodes' account, and waits until the policies bind it.
fn restrict_nodes() {
    API.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": NODES_NAMESPACE}})));
    let accounts = format!("/api/v1/namespaces/{NODES_NAMESPACE}/serviceaccounts");
    API.must("POST", &accounts, Some(&json!({"metadata": {"name": AGENT}})));
    for scope in ["cluster", "namespace"] {
        let role = json!({"metadata": agent_binding(scope)["metadata"], "rules": rules_of(AGENT)[scope]});
        API.must("POST", &format!("{RBAC}/clusterroles"), Some(&role));
    }
    API.must("POST", &format!("{RBAC}/clusterrolebindings"), Some(&agent_binding("cluster")));
    let values = json!({"enabled": true, "namespaceOverride": NODES_NAMESPACE, "serviceAccount": {"name": AGENT}});
    API.apply_templates(NODES_NAMESPACE, &["own-addresses.yaml"], &json!({"whereabouts": values}));
    let (site, token) = (Site { namespace: NODES_NAMESPACE.to_owned() }, API.pod_token(NODES_NAMESPACE, AGENT, "any"));
    site.admit_nodes();
    for (plural, kind, spec) in [
        ("ippools", "IPPool", json!({"range": "", "allocations": {}})),
        (RESERVATIONS, "OverlappingRangeIPReservation", json!({"podref": ""})),
    ] {
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": kind, "spec": spec,
            "metadata": {"name": "refused", "finalizers": ["example.com/stay"]}});
        braid_testkit::wait_until("the policies to take effect", || {
            let answer = API.request_as(&token, "POST", &format!("{}?dryRun=All", site.path(plural)), &object);
            answer.is_err_and(|refusal| refusal.contains("nodeRestriction"))
        });
    }
}

fn wait_until_allowed(namespace: &str, account: &str, attributes: &Value) {
    let user = format!("system:serviceaccount:{namespace}:{account}");
    let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
    braid_testkit::wait_until("the roles to take effect", || {
        API.must("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", Some(&review))["status"]["allowed"]
            == true
    });
}

pub struct Site {
    pub namespace: String,
}

pub struct Node {
    pub host: Host,
    pub name: String,
    pub token: String,
    namespace: String,
}

impl Site {
    pub fn new() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("site{}", COUNT.fetch_add(1, Ordering::Relaxed));
        API.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": namespace}})));
        static RESTRICT: Once = Once::new();
        RESTRICT.call_once(restrict_nodes);
        let site = Self { namespace };
        site.admit_nodes();
        site
    }

    /// The RoleBinding that gives the nodes their permissions in the site's namespace.
    pub fn nodes_binding(&self) -> String {
        format!("{RBAC}/namespaces/{}/rolebindings/{AGENT}-namespace", self.namespace)
    }

    pub fn admit_nodes(&self) {
        API.must("POST", self.nodes_binding().rsplit_once('/').unwrap().0, Some(&agent_binding("namespace")));
        self.wait_until_nodes_may("list");
    }

    pub fn wait_until_nodes_may(&self, verb: &str) {
        wait_until_allowed(NODES_NAMESPACE, AGENT, &self.on_pools(verb));
    }

    fn on_pools(&self, verb: &str) -> Value {
        json!({"verb": verb, "group": "whereabouts.cni.cncf.io", "resource": "ippools", "namespace": self.namespace})
    }

    /// A node with what the installer leaves, and no agent.
    pub fn node(&self, name: &str) -> Node {
        let token = API.pod_token(NODES_NAMESPACE, AGENT, name);
        let node = Node { host: API.host().sibling(), name: name.to_owned(), token, namespace: self.namespace.clone() };
        node.host.write(FLAT_FILE, json!({"kubernetes": {"kubeconfig": KUBECONFIG}}).to_string());
        node.host.write("/etc/cni/net.d/whereabouts.d/nodename", name);
        node.point_at(ApiServer::URL, &node.token);
        node
    }

    /// Starts braid-controller, and waits for its promise to mirror.
    pub fn controller(&self) -> Daemon {
        let controller = self.controller_with(&[]);
        controller.wait_for_log("mirroring IPPools");
        controller
    }

    /// Definitions count for the whole cluster, so a test that needs a mirrored pool gives it a `network_name` of its own.
    pub fn controller_with(&self, flags: &[&str]) -> Daemon {
        let mut command = API.host().command(braid("braid-controller"));
        command
            .arg("--kubeconfig")
            .arg(self.kubeconfig_of("braid-controller"))
            .args(["--metrics-address=", "--node-slices=false"]);
        command.args(flags).env("WHEREABOUTS_NAMESPACE", &self.namespace);
        Daemon::start(command)
    }

    /// A token of a new account that has the chart's permissions for `program`, and no more.
    pub fn token_of(&self, program: &str) -> String {
        let (namespace, name, rules) = (&self.namespace, format!("{}-{program}", self.namespace), rules_of(program));
        let accounts = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
        API.must("POST", &accounts, Some(&json!({"metadata": {"name": program}})));
        for (scope, kind, roles) in [
            ("cluster", "ClusterRole", format!("{RBAC}/clusterrole")),
            ("namespace", "Role", format!("{RBAC}/namespaces/{namespace}/role")),
        ] {
            let role = json!({"metadata": {"name": name}, "rules": rules[scope]});
            API.must("POST", &format!("{roles}s"), Some(&role));
            let binding = json!({"metadata": {"name": name}, "roleRef": {"kind": kind, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": program, "namespace": namespace}]});
            API.must("POST", &format!("{roles}bindings"), Some(&binding));
        }
        let networks =
            json!({"verb": "list", "group": "k8s.cni.cncf.io", "resource": "network-attachment-definitions"});
        [networks, self.on_pools("list")].iter().for_each(|each| wait_until_allowed(namespace, program, each));
        let token = API.must("POST", &format!("{accounts}/{program}/token"), Some(&json!({"spec": {}})));
        text(&token["status"]["token"])
    }

    /// A kubeconfig with such a token.
    pub fn kubeconfig_of(&self, program: &str) -> PathBuf {
        let path = API.kubeconfig().with_file_name(format!("{}-{program}.kubeconfig", self.namespace));
        if path.exists() {
            path
        } else {
            API.kubeconfig_with(&format!("{}-{program}", self.namespace), &self.token_of(program))
        }
    }

    /// The messages of the namespace's events with this reason.
    pub fn events(&self, reason: &str) -> Vec<String> {
        let events = API.list(&format!("/api/v1/namespaces/{}/events", self.namespace));
        events.iter().filter(|event| event["reason"] == reason).map(|event| text(&event["message"])).collect()
    }

    pub fn leases(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.namespace)
    }

    /// Waits until the controller's hint for the pool is one that `will_do`, and gives it.
    #[track_caller]
    pub fn wait_for_hint(&self, pool: &str, will_do: impl Fn(&Value) -> bool) -> Value {
        let hint = |lease: &Value| serde_json::from_str(lease["metadata"]["annotations"][HINT].as_str()?).ok();
        braid_testkit::wait_for(&format!("the hint of {pool}"), || {
            API.list(&self.leases()).iter().filter_map(hint).find(|hint: &Value| hint["pool"] == pool && will_do(hint))
        })
    }

    pub fn path(&self, plural: &str) -> String {
        format!("/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/{}/{plural}", self.namespace)
    }

    pub fn reservation(&self, name: &str) -> Option<Value> {
        API.get(&format!("{}/{name}", self.path(RESERVATIONS)))
    }

    /// The reservations' names, sorted as text.
    pub fn reserved(&self) -> Vec<String> {
        API.list(&self.path(RESERVATIONS)).iter().map(|found| text(&found["metadata"]["name"])).collect()
    }

    /// The container ID of each entry of every pool, by `POOL/KEY`.
    pub fn entries(&self) -> BTreeMap<String, String> {
        let mut entries = BTreeMap::new();
        for pool in API.list(&self.path("ippools")) {
            for (key, entry) in pool["spec"]["allocations"].as_object().unwrap() {
                entries.insert(format!("{}/{key}", text(&pool["metadata"]["name"])), text(&entry["id"]));
            }
        }
        entries
    }

    #[track_caller]
    pub fn assert_empty(&self, nodes: &[&Node]) {
        assert_eq!((self.reserved(), self.entries()), Default::default());
        for node in nodes {
            assert_eq!(node.state_files(), Vec::<String>::new());
        }
    }

    /// Writes a reservation as upstream does, with no owner.
    pub fn seed_reservation(&self, name: &str, pod: &str) {
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "OverlappingRangeIPReservation",
            "metadata": {"name": name}, "spec": {"podref": format!("default/{pod}"), "ifname": "net1"}});
        API.must("POST", &self.path(RESERVATIONS), Some(&object));
    }

    /// Writes entries into a pool, which is created if need be.
    pub fn seed_pool(&self, name: &str, range: &str, allocations: Value) {
        let object = json!({"apiVersion": "whereabouts.cni.cncf.io/v1alpha1", "kind": "IPPool",
            "metadata": {"name": name}, "spec": {"range": range, "allocations": allocations}});
        if API.request("POST", &self.path("ippools"), Some(&object)).0 != 201 {
            API.must("PATCH", &format!("{}/{name}", self.path("ippools")), Some(&object));
        }
    }
}

impl Node {
    /// Rewrites the node's kubeconfig.
    pub fn point_at(&self, server: &str, token: &str) {
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": server, "certificate-authority": API.ca_file()}}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": self.namespace}}]});
        self.host.write(KUBECONFIG, config.to_string());
    }

    /// Points the node's kubeconfig at a new relay.
    pub fn relay(&self) -> braid_testkit::Relay {
        let relay = braid_testkit::Relay::in_front_of(&API);
        self.point_at(&relay.url, ApiServer::TOKEN);
        relay
    }

    /// Starts the agent, and waits until it serves.
    pub fn agent(&self) -> Daemon {
        self.agent_with(&["-kubeconfig", KUBECONFIG, "-metrics-address="], &[])
    }

    pub fn agent_with(&self, flags: &[&str], variables: &[(&str, &str)]) -> Daemon {
        let mut command = self.host.command(braid("ip-control-loop"));
        command.args(flags).env("NODENAME", &self.name).env("CNI_CONF_DIR", "/etc/cni/net.d");
        command.envs(variables.iter().copied());
        let agent = Daemon::start(command);
        agent.wait_for_log("serving the plugin");
        agent
    }

    /// A call for a new sandbox, whose name is also its pod's.
    pub fn pod(&self, name: &str, config: &Value) -> Cni {
        Cni::new(&self.host.sandbox(name), config)
    }

    /// A call for a new sandbox of the given pod.
    pub fn sandbox_of(&self, sandbox: &str, pod: &str, uid: &str, config: &Value) -> Cni {
        self.pod(sandbox, config).args(&format!("K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod};K8S_POD_UID={uid}"))
    }

    /// The same, for a pod in the site's own namespace, where its events then are.
    pub fn tenant(&self, name: &str, config: &Value) -> Cni {
        self.pod(name, config).args(&format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={name};K8S_POD_UID={name}",
            self.namespace
        ))
    }

    pub fn pods(&self, prefix: &str, count: usize, config: &Value) -> Vec<Cni> {
        self.host.sandboxes(prefix, count).iter().map(|sandbox| Cni::new(sandbox, config)).collect()
    }

    /// Records and locks.
    pub fn state_files(&self) -> Vec<String> {
        self.host.files(STATE).into_iter().filter(|name| name.contains('/')).collect()
    }
}

/// A network whose plugin is Whereabouts itself.
pub fn network(mut ipam: Value) -> Value {
    ipam["type"] = "whereabouts".into();
    json!({"cniVersion": "1.1.0", "name": "net", "type": "whereabouts", "ipam": ipam})
}

/// Every way to record an address, as keys of `ipam`, each with a range.
pub fn each_storage(range: &str) -> [Value; 3] {
    [
        network(json!({"range": range})),
        network(json!({"range": range, "storage": "per-address"})),
        network(json!({"range": range, "enable_overlapping_ranges": false})),
    ]
}

/// Runs an ADD and gives its addresses, joined by spaces.
#[track_caller]
pub fn add(call: &Cni) -> String {
    let result = call.add();
    result["ips"].as_array().unwrap().iter().map(|ip| text(&ip["address"])).collect::<Vec<_>>().join(" ")
}

pub fn entry(id: &str, pod: &str) -> Value {
    json!({"id": id, "podref": format!("default/{pod}"), "ifname": "net1"})
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} does not mention all of {words:?}");
}
