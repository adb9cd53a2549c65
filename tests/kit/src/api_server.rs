//! A real etcd and kube-apiserver with the chart's CRDs, on the loopback of a [`Host`]. There is no kubelet and no
//! controller: a pod is only an object, and its status is what the test writes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Daemon, EtcdSnapshot, Host, project, text, tool, try_run, wait_until};

const PROXY: &str = "http://127.0.0.1:8001";
const ETCD: &str = "http://127.0.0.1:2379";
const ETCD_DATA: &str = "/run/etcd";
/// etcd's default limit.
const WRITES_PER_TRANSACTION: usize = 128;

/// The user `client` stands for the program under test, and `controller` for braid-controller beside it. Each of their
/// requests is logged, as are those of the service accounts in the namespace `braid`.
const TOKENS: &str = "admin-token,admin,admin,system:masters\nclient-token,client,client,system:masters\n\
                      controller-token,controller,controller,system:masters\n";
const AUDIT_POLICY: &str = "apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [ResponseStarted, ResponseComplete]\n\
                            rules: [{level: Metadata, users: [client, controller]}, \
                            {level: Metadata, userGroups: ['system:serviceaccounts:braid']}]\n";

/// The servers. Use [`Host::sibling`] of [`ApiServer::host`] for nodes that reach them.
pub struct ApiServer {
    _proxy: Daemon,
    server: Mutex<Option<Daemon>>,
    etcd: Mutex<Daemon>,
    host: Host,
    dir: TempDir,
    agent: ureq::Agent,
}

impl ApiServer {
    /// The server's address on its host.
    pub const URL: &str = "https://127.0.0.1:6443";
    /// The token of [`ApiServer::kubeconfig`].
    pub const TOKEN: &str = "client-token";

    /// Starts the servers on a new host, which takes a few seconds of both cores.
    pub fn start() -> Self {
        let (host, dir) = (Host::new(), TempDir::with_prefix("braid-api-").expect("a folder"));
        let at = dir.path().display();
        std::fs::write(dir.path().join("tokens"), TOKENS).expect("the tokens are written");
        std::fs::write(dir.path().join("audit.yaml"), AUDIT_POLICY).expect("the policy is written");
        host.sh(&format!(
            "cd {at}; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
             openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
             openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.crt
             openssl req -x509 $key -subj /CN=server -CA ca.crt -CAkey ca.key -keyout server.key -out server.crt \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        ));
        let etcd = Mutex::new(start_etcd(&host));
        let admin = write_kubeconfig(dir.path(), "admin", "admin-token", "default");
        let mut proxy = host.command(tool("kubectl"));
        proxy.arg("--kubeconfig").arg(admin).args(["proxy", "--port=8001"]);
        write_kubeconfig(dir.path(), "client", Self::TOKEN, "kube-system");
        write_kubeconfig(dir.path(), "controller", "controller-token", "kube-system");

        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        let api = Self { _proxy: Daemon::start(proxy), server: Mutex::new(None), etcd, host, dir, agent };
        api.resume();
        api.kubectl(&["create", "-f", &project().join("charts/braid/files/crds").to_string_lossy()]);
        api.kubectl(&["wait", "--for=condition=Established", "--timeout=120s", "crd", "--all"]);
        wait_until("the first namespaces", || api.get("/api/v1/namespaces/default").is_some());
        api
    }

    /// Kills kube-apiserver. etcd keeps the objects.
    pub fn stop(&self) {
        *self.server.lock().expect("a sound lock") = None;
    }

    /// Starts kube-apiserver again, and waits until it is ready.
    pub fn resume(&self) {
        let at = self.dir.path().display();
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=192.0.2.1
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.43.0.0/24,fd00:43::/112
             --tls-cert-file={at}/server.crt --tls-private-key-file={at}/server.key --token-auth-file={at}/tokens
             --authorization-mode=RBAC --disable-admission-plugins=ServiceAccount
             --feature-gates=DRAExtendedResource=true,DRAPartitionableDevices=true
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file={at}/accounts.key
             --service-account-signing-key-file={at}/accounts.key
             --audit-policy-file={at}/audit.yaml --audit-log-path={at}/audit.log"
        );
        let mut server = self.host.command(tool("kube-apiserver"));
        server.args(flags.split_whitespace());
        *self.server.lock().expect("a sound lock") = Some(Daemon::start(server));
        wait_until("the API server", || {
            self.try_request("GET", "/readyz", None).is_ok_and(|(status, _)| status == 200)
        });
    }

    /// Takes a snapshot of etcd.
    pub fn snapshot(&self) -> EtcdSnapshot {
        EtcdSnapshot::take(|file| self.run_snapshot_tool(&["save", file]))
    }

    /// Stops both servers, puts etcd back to `snapshot`, and returns once the API server is ready again. Resource
    /// versions go back too.
    pub fn restore(&self, snapshot: &EtcdSnapshot) {
        self.stop();
        let mut etcd = self.etcd.lock().expect("a sound lock");
        etcd.kill();
        self.run_snapshot_tool(&["restore", &snapshot.file().to_string_lossy(), ETCD_DATA]);
        *etcd = start_etcd(&self.host);
        drop(etcd);
        self.resume();
    }

    fn run_snapshot_tool(&self, args: &[&str]) {
        let mut script = self.host.command(project().join("tests/lab/etcd-snapshot.sh"));
        // The script looks for the tools where set-up put them.
        script
            .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME" || name == "XDG_CACHE_HOME"));
        try_run(script.args(args), "").unwrap_or_else(|error| panic!("etcd-snapshot.sh {args:?} failed with {error}"));
    }

    /// The host whose loopback the server is on.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// The CA's certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.crt")
    }

    /// A kubeconfig with every permission and the namespace `kube-system`. Its requests show in [`Self::requests`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("client.kubeconfig")
    }

    /// Like [`Self::kubeconfig`], but its requests show in [`Self::controller_requests`].
    pub fn controller_kubeconfig(&self) -> PathBuf {
        self.dir.path().join("controller.kubeconfig")
    }

    /// Writes, or replaces, the kubeconfig called `name` with another token.
    pub fn kubeconfig_with(&self, name: &str, token: &str) -> PathBuf {
        write_kubeconfig(self.dir.path(), name, token, "kube-system")
    }

    /// Gives a host what a pod has, and returns the variables that go with it.
    pub fn mount_service_account(&self, host: &Host, token: &str) -> [(&'static str, &'static str); 2] {
        let dir = "/var/run/secrets/kubernetes.io/serviceaccount";
        host.write(&format!("{dir}/token"), token);
        host.write(&format!("{dir}/namespace"), "kube-system");
        host.write(&format!("{dir}/ca.crt"), std::fs::read(self.ca_file()).expect("the CA"));
        [("KUBERNETES_SERVICE_HOST", "127.0.0.1"), ("KUBERNETES_SERVICE_PORT", "6443")]
    }

    /// Every request made so far with [`Self::TOKEN`], as `verb resource`.
    pub fn requests(&self) -> Vec<String> {
        self.requests_of("client")
    }

    /// Every request made so far with [`Self::controller_kubeconfig`], as `verb resource`.
    pub fn controller_requests(&self) -> Vec<String> {
        self.requests_of("controller")
    }

    /// For each resource, how many events the server has sent to all its watchers so far, by the server's own metrics.
    pub fn watch_events(&self) -> BTreeMap<String, usize> {
        let (metrics, mut events) = (self.must("GET", "/metrics", None), BTreeMap::new());
        for series in text(&metrics).lines().filter_map(|line| line.strip_prefix("apiserver_watch_events_total{")) {
            let resource = series.split_once("resource=\"").and_then(|(_, rest)| rest.split('"').next());
            let count = series.rsplit(' ').next().and_then(|count| count.parse::<f64>().ok());
            let (resource, count) = resource.zip(count).unwrap_or_else(|| panic!("an unexpected series: {series}"));
            *events.entry(resource.to_owned()).or_default() += count as usize;
        }
        events
    }

    /// Every request made so far by a user whose requests are logged, as `verb resource`.
    pub fn requests_of(&self, user: &str) -> Vec<String> {
        let log = std::fs::read_to_string(self.dir.path().join("audit.log")).unwrap_or_default();
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let events = events.filter(|event| event["user"]["username"] == user);
        events.map(|event| format!("{} {}", text(&event["verb"]), text(&event["objectRef"]["resource"]))).collect()
    }

    /// Runs kubectl as the administrator. It must succeed.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        let mut command = self.host.command(tool("kubectl"));
        command.env("HOME", self.dir.path()).env("KUBECONFIG", self.dir.path().join("admin.kubeconfig")).args(args);
        try_run(&mut command, "").unwrap_or_else(|error| panic!("kubectl {args:?} failed with {error}"))
    }

    /// One request as the administrator, giving the status and the body. A PATCH is a merge patch, or a JSON Patch if
    /// the body is a list.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        self.try_request(method, path, body).unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    /// A request that must succeed.
    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (status, reply) = self.request(method, path, body);
        assert!(status < 300, "{method} {path} gave {status}: {reply}");
        reply
    }

    /// An object, if it exists.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        let (status, reply) = self.request("GET", path, None);
        assert!(matches!(status, 200 | 404), "GET {path} gave {status}: {reply}");
        (status == 200).then_some(reply)
    }

    /// The items of a collection.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.must("GET", path, None)["items"].take()).expect("a list")
    }

    /// Creates a pod on `node` with the given annotations, and returns it.
    #[track_caller]
    pub fn create_pod(&self, namespace: &str, name: &str, node: &str, annotations: &Value) -> Value {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": annotations},
            "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}});
        self.must("POST", &format!("/api/v1/namespaces/{namespace}/pods"), Some(&pod))
    }

    /// Creates a NetworkAttachmentDefinition.
    #[track_caller]
    pub fn create_network(&self, namespace: &str, name: &str, config: &Value) -> Value {
        let network = json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": name}, "spec": {"config": config.to_string()}});
        let path = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{namespace}/network-attachment-definitions");
        self.must("POST", &path, Some(&network))
    }

    /// Writes whole pods or custom resources straight into etcd: far quicker than creating them, but nothing is
    /// checked or filled in. The API server learns of them by its watch, a little later.
    pub fn store(&self, plural: &str, objects: impl Iterator<Item = Value> + Send) {
        let put = |object: Value| {
            let text = |pointer| object.pointer(pointer).and_then(Value::as_str).expect("a whole object");
            let group = text("/apiVersion").split_once('/').map(|(group, _)| format!("/{group}")).unwrap_or_default();
            let key = format!("/registry{group}/{plural}/{}/{}", text("/metadata/namespace"), text("/metadata/name"));
            json!({"requestPut": {"key": BASE64.encode(key), "value": BASE64.encode(object.to_string())}})
        };
        self.host.enter(|| {
            let mut writes = objects.map(put).peekable();
            while writes.peek().is_some() {
                let transaction = json!({"success": writes.by_ref().take(WRITES_PER_TRANSACTION).collect::<Value>()});
                let mut reply =
                    self.agent.post(format!("{ETCD}/v3/kv/txn")).send(transaction.to_string()).expect("etcd");
                let text = reply.body_mut().read_to_string().expect("etcd's reply");
                assert!(reply.status().is_success(), "etcd refused the objects: {text}");
            }
        });
    }

    /// The processor time that kube-apiserver and etcd have used so far.
    pub fn cpu_time(&self) -> Duration {
        let (server, etcd) = (self.server.lock().expect("a sound lock"), self.etcd.lock().expect("a sound lock"));
        let clock = |daemon: &Daemon| ClockId::pid_cpu_clock_id(Pid::from_raw(daemon.id().cast_signed()))?.now();
        server.iter().chain([&*etcd]).map(|daemon| Duration::from(clock(daemon).expect("it is running"))).sum()
    }

    fn try_request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, Value), ureq::Error> {
        let request = ureq::http::Request::builder().method(method).uri(format!("{PROXY}{path}"));
        let request = request
            .header("Content-Type", content_type(method, body))
            .body(body.map(Value::to_string).unwrap_or_default())?;
        self.host.enter(|| {
            let mut response = self.agent.run(request)?;
            let text = response.body_mut().with_config().read_to_string()?;
            Ok((response.status().as_u16(), serde_json::from_str(&text).unwrap_or(Value::String(text))))
        })
    }
}

pub(crate) fn content_type(method: &str, body: Option<&Value>) -> &'static str {
    match (method, body) {
        ("PATCH", Some(Value::Array(_))) => "application/json-patch+json",
        ("PATCH", _) => "application/merge-patch+json",
        _ => "application/json",
    }
}

fn start_etcd(host: &Host) -> Daemon {
    let mut etcd = host.command(tool("etcd"));
    etcd.args(["--data-dir", ETCD_DATA, "--listen-client-urls", ETCD, "--advertise-client-urls", ETCD]);
    etcd.arg("--listen-peer-urls=http://127.0.0.1:2380");
    Daemon::start(etcd)
}

fn write_kubeconfig(dir: &Path, name: &str, token: &str, namespace: &str) -> PathBuf {
    let ca = BASE64.encode(std::fs::read(dir.join("ca.crt")).expect("the CA"));
    let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": ApiServer::URL, "certificate-authority-data": ca}}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": name, "namespace": namespace}}]});
    let (aside, path) = (dir.join(format!("{name}.new")), dir.join(format!("{name}.kubeconfig")));
    std::fs::write(&aside, config.to_string()).and_then(|()| std::fs::rename(&aside, &path)).expect("it is written");
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_outlast_a_restart_and_a_siblings_requests_are_counted() {
        let api = ApiServer::start();
        api.create_network("default", "a", &json!({"type": "macvlan"}));
        api.create_pod("default", "p", "node1", &json!({}));
        api.stop();
        api.resume();
        assert_eq!(api.list("/api/v1/pods").len(), 1);

        let node = api.host().sibling();
        node.write("/etc/cni/net.d/x", "x");
        assert_eq!((node.files("/etc/cni"), api.host().files("/etc/cni")), (vec!["net.d/x".to_owned()], vec![]));
        let (kubectl, kubeconfig) = (tool("kubectl"), api.kubeconfig());
        node.sh(&format!("{} --kubeconfig {} get --raw /api/v1/pods", kubectl.display(), kubeconfig.display()));
        // kubectl may also ask for the server's version, which is no resource.
        assert_eq!(Vec::from_iter(api.requests().into_iter().filter(|request| request != "get ")), ["list pods"]);
    }

    #[test]
    fn a_restore_takes_objects_and_resource_versions_back_to_the_snapshot() {
        let api = ApiServer::start();
        let version = |pod: &Value| text(&pod["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
        let before = api.create_pod("default", "before", "node1", &json!({}));
        let snapshot = api.snapshot();
        api.must("DELETE", "/api/v1/namespaces/default/pods/before?gracePeriodSeconds=0", None);
        let lost = (0..100).map(|index| version(&api.create_pod("default", &format!("p{index}"), "node1", &json!({}))));
        let newest_lost = lost.max().unwrap();

        api.restore(&snapshot);
        let pods = api.list("/api/v1/pods");
        assert_eq!(Vec::from_iter(pods.iter().map(|pod| &pod["metadata"]["uid"])), [&before["metadata"]["uid"]]);
        assert!(version(&api.create_pod("default", "after", "node1", &json!({}))) < newest_lost);
    }

    #[test]
    fn the_controllers_requests_and_the_events_of_its_watch_are_counted() {
        let api = ApiServer::start();
        let mut watch = api.host().command(tool("kubectl"));
        watch.arg("--kubeconfig").arg(api.controller_kubeconfig());
        watch.args(["get", "--raw=/apis/k8s.cni.cncf.io/v1/network-attachment-definitions?watch=true"]);
        let _watch = Daemon::start(watch);
        wait_until("the watch", || api.controller_requests().contains(&"watch network-attachment-definitions".into()));
        ["a", "b", "c"].iter().for_each(|name| drop(api.create_network("default", name, &json!({}))));
        wait_until("three events", || api.watch_events().get("network-attachment-definitions") == Some(&3));
        assert_eq!(api.requests(), [""; 0]);
    }
}
