//! The servers that the tests share, and one test's turn at them.

use std::cell::RefCell;
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use braid_testkit::{ApiServer, Cluster, Daemon, braid, items, text, tool, try_run, wait_until};
use serde_json::{Value, json};

/// The release's namespace.
pub const OWN: &str = "braid";
pub const ACCOUNT: &str = "braid-rke2-whereabouts-braid-controller";
const CONTROLLERS: &str =
    "garbagecollector,endpoint,endpointslice,endpointslicemirroring,statefulset,clusterrole-aggregation";

pub static API: LazyLock<ApiServer> = LazyLock::new(ApiServer::start);
static PEERS: LazyLock<[Daemon; 2]> = LazyLock::new(|| {
    let kubeconfig = API.kubeconfig();
    let mut manager = API.host().command(tool("kube-controller-manager"));
    manager.arg("--kubeconfig").arg(&kubeconfig).args(["--leader-elect=false", "--secure-port=0"]);
    manager.arg(format!("--controllers={CONTROLLERS}"));
    let zones = "cluster.local in-addr.arpa ip6.arpa";
    let corefile =
        format!("{zones} {{\nbind 127.0.0.1\nkubernetes {{\nkubeconfig {} test\n}}\n}}\n", kubeconfig.display());
    API.host().write("/run/Corefile", corefile);
    let mut dns = API.host().command(tool("coredns"));
    dns.args(["-conf", "/run/Corefile"]);
    let peers = [manager, dns].map(Daemon::start);
    install(&json!({}));
    peers
});
/// A cluster has one controller, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

pub fn helm() -> Command {
    let mut helm = API.host().command(tool("helm"));
    helm.env("HOME", "/run/helm").arg("--kubeconfig").arg(API.kubeconfig()).args(["--namespace", OWN]);
    helm
}

/// Installs or upgrades the release. The webhook's timeout is the longest, so that a busy machine loses no warning.
pub fn install(values: &Value) {
    let mut values = values.clone();
    // This API server allows no privileged pod.
    values["manifests"]["daemonSet"] = false.into();
    let timeout = &mut values["admission"]["timeoutSeconds"];
    *timeout = timeout.as_u64().unwrap_or(30).into();
    let mut helm = helm();
    helm.args(["upgrade", "--install", "--create-namespace", "--reset-values", "--values=-", "braid"]);
    try_run(helm.arg(Cluster::chart()), &values.to_string()).unwrap_or_else(|error| panic!("{error}"));
}

pub struct Site {
    /// The test's own.
    pub namespace: &'static str,
    services: RefCell<Vec<String>>,
    _turn: MutexGuard<'static, ()>,
}

pub struct Controller {
    pub process: Daemon,
    metrics_port: u16,
}

impl Site {
    pub fn new(namespace: &'static str) -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        LazyLock::force(&PEERS);
        API.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": namespace}})));
        Self { namespace, services: RefCell::default(), _turn: turn }
    }

    /// Starts the chart's Deployment by hand, under its account. Its webhook is at the Service's cluster IP, which stands
    /// in for kube-proxy by being on loopback.
    pub fn controller(&self) -> Controller {
        self.controller_with(9634, &[])
    }

    /// `flags` replace the chart's of the same name.
    pub fn controller_with(&self, metrics_port: u16, flags: &[&str]) -> Controller {
        let deployment = API.must("GET", &format!("/apis/apps/v1/namespaces/{OWN}/deployments/{ACCOUNT}"), None);
        let service = API.must("GET", &format!("/api/v1/namespaces/{OWN}/services/braid-admission"), None);
        let cluster_ip = text(&service["spec"]["clusterIP"]);
        API.host().sh(&format!("ip address replace {cluster_ip}/32 dev lo"));
        let addresses =
            [format!("--metrics-address=127.0.0.1:{metrics_port}"), format!("--admission-address={cluster_ip}:443")];
        let charts = items(&deployment["spec"]["template"]["spec"]["containers"][0]["args"]).map(text);
        let all = charts.chain(addresses.iter().map(String::as_str)).chain(flags.iter().copied());
        let by_name: std::collections::BTreeMap<_, _> = all.map(|flag| (flag.split('=').next(), flag)).collect();
        let token = API.pod_token(OWN, ACCOUNT, "node1");
        let mut command = API.host().command(braid("braid-controller"));
        command.env("WHEREABOUTS_NAMESPACE", OWN).args(by_name.values());
        command.arg("--kubeconfig").arg(API.kubeconfig_with("chart", &token));
        Controller { process: Daemon::start(command), metrics_port }
    }

    pub fn path(&self, plural: &str, name: &str) -> String {
        format!("/api/v1/namespaces/{}/{plural}/{name}", self.namespace)
    }

    /// A macvlan network with these Whereabouts ranges.
    pub fn create_network(&self, name: &str, ranges: &[&str]) {
        API.create_network(self.namespace, name, &network(ranges));
    }

    /// It is deleted when the test ends, so that the next one's controller has nothing to do.
    pub fn create_service(&self, name: &str, annotations: &Value, spec: &Value) {
        let service = json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec});
        API.must("POST", &self.path("services", ""), Some(&service));
        self.services.borrow_mut().push(self.path("services", name));
    }

    /// Runs kubectl in the test's namespace, and gives all that it wrote.
    pub fn kubectl(&self, args: &str, input: &Value) -> Result<String, String> {
        let (kubectl, kubeconfig) = (tool("kubectl"), API.kubeconfig());
        let script =
            format!("{} --kubeconfig {} -n {} {args} 2>&1", kubectl.display(), kubeconfig.display(), self.namespace);
        try_run(API.host().command("sh").env("HOME", "/run/kubectl").args(["-c", &script]), &input.to_string())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let lease = format!("/apis/coordination.k8s.io/v1/namespaces/{OWN}/leases/braid-controller");
        self.services.take().iter().chain([&lease]).for_each(|path| drop(API.request("DELETE", path, None)));
    }
}

impl Controller {
    /// The sum of the series that start with `braid_controller_NAME`.
    pub fn metric(&self, name: &str) -> u64 {
        let metrics = API.host().try_sh(&format!("curl -fsS http://127.0.0.1:{}/metrics", self.metrics_port));
        let (metrics, name) = (metrics.unwrap_or_default(), format!("braid_controller_{name}"));
        let values =
            metrics.lines().filter_map(|line| line.strip_prefix(&name)).filter(|rest| rest.starts_with([' ', '{']));
        values.map(|rest| rest.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    pub fn wait_for_metric(&self, name: &str, value: u64) {
        wait_until(&format!("{name} to be {value}"), || self.metric(name) == value);
    }

    /// Also checks that the chart's roles allowed all that it did.
    pub fn stop(mut self) {
        assert!(self.process.terminate().success());
        assert!(!self.process.log().contains("forbidden"), "{}", self.process.log());
    }
}

pub fn network(ranges: &[&str]) -> Value {
    let ranges: Value = ranges.iter().map(|range| json!({"range": range})).collect();
    json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "eth1", "ipam": {"type": "whereabouts", "ipRanges": ranges}})
}
