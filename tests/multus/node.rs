//! A node without a kubelet: the test plays the runtime, against a real API server that all the tests share.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use braid_testkit::{ApiServer, Cni, Daemon, Host, Sandbox, braid, wait_for, wait_until};
use serde_json::{Value, json};

pub const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
pub const DEFAULT_NETWORK: &str = "v1.multus-cni.io/default-network";
pub const STATUS: &str = "k8s.v1.cni.cncf.io/network-status";
pub const PRIMARY: &str = "/etc/cni/net.d/10-primary.conflist";
pub const CONF: &str = "/etc/cni/net.d/00-multus.conf";
pub const STATE: &str = "/var/lib/cni/multus";

pub static API: LazyLock<ApiServer> = LazyLock::new(ApiServer::start);

/// A disk of its own on the API server's network. Its number keeps its links, subnets and port apart from the others'.
pub struct Node {
    pub host: Host,
    pub number: u16,
    /// The node's name, and that of its tests' namespace.
    pub name: String,
}

impl Node {
    /// A node with Braid's plugins, a bridge as its primary CNI and a parent link for macvlans.
    pub fn new() -> Self {
        Self::on(API.host().sibling())
    }

    /// The same on another host, whose loopback must lead to the API server.
    pub fn on(host: Host) -> Self {
        static COUNT: AtomicU16 = AtomicU16::new(1);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let node = Self { host, number, name: format!("n{number}") };
        create_namespace(&node.name);
        let plugins = ["bridge", "host-local", "macvlan", "static", "tuning", "passthru", "multus", "multus-shim"];
        let plugins = plugins.map(|name| braid(name).display().to_string()).join(" ");
        node.host.sh(&format!(
            "ln -s {plugins} /opt/cni/bin/; mkdir /run/stand-in
             ip link add up{number} up type veth peer name far{number}; ip link set far{number} up"
        ));
        node.host.write(PRIMARY, node.bridge_primary().to_string());
        node
    }

    pub fn bridge_primary(&self) -> Value {
        let n = self.number;
        let ranges = json!([[{"subnet": format!("10.{n}.0.0/24")}], [{"subnet": format!("fd00:{n}::/64")}]]);
        json!({"cniVersion": "1.0.0", "name": "primary", "plugins": [{"type": "bridge", "bridge": format!("br{n}"),
            "ipam": {"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]})
    }

    /// A macvlan on 192.168.`subnet`.0/24.
    pub fn macvlan(&self, subnet: u8) -> Value {
        json!({"cniVersion": "1.0.0", "type": "macvlan", "master": format!("up{}", self.number),
            "ipam": {"type": "host-local", "subnet": format!("192.168.{subnet}.0/24")}})
    }

    pub fn network(&self, name: &str, config: &Value) {
        API.create_network(&self.name, name, config);
    }

    pub fn network_path(&self, name: &str) -> String {
        format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions/{name}", self.name)
    }

    /// Starts the daemon with `keys` in its config, and waits until it is ready.
    pub fn daemon(&self, keys: &Value) -> Daemon {
        self.ready(Daemon::start(self.daemon_command(keys)))
    }

    pub fn ready(&self, daemon: Daemon) -> Daemon {
        wait_until("the daemon to be ready", || self.probe("/readyz").is_some_and(|(status, _)| status == 200));
        daemon
    }

    pub fn daemon_command(&self, keys: &Value) -> std::process::Command {
        let mut config = json!({"metricsPort": self.port()});
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        self.host.write("/run/daemon-config.json", config.to_string());
        let mut command = self.host.command(braid("multus-daemon"));
        command.args(["-config", "/run/daemon-config.json"]).env("MULTUS_NODE_NAME", &self.name);
        command.envs(API.mount_service_account(&self.host, ApiServer::TOKEN));
        command
    }

    /// A daemon whose API server is a closed port on the node's own loopback.
    pub fn daemon_without_api(&self, keys: &Value) -> Daemon {
        let mut command = self.daemon_command(keys);
        command.env("KUBERNETES_SERVICE_PORT", "1");
        self.ready(Daemon::start(command))
    }

    pub fn port(&self) -> u16 {
        20000 + self.number
    }

    /// A GET on the probe port, if it is open.
    pub fn probe(&self, path: &str) -> Option<(u16, String)> {
        let stream = self.host.enter(|| TcpStream::connect(("127.0.0.1", self.port()))).ok()?;
        exchange(stream, "GET", path, "")
    }

    /// Waits until `/readyz` refuses for a reason that holds `text`.
    pub fn wait_unready(&self, text: &str) {
        let refuses = |(status, reason): (u16, String)| status == 503 && reason.contains(text);
        wait_until(&format!("/readyz to say {text:?}"), || self.probe("/readyz").is_some_and(refuses));
    }

    pub fn wait_for_metric(&self, line: &str) {
        wait_until(line, || self.probe("/metrics").is_some_and(|(_, text)| text.lines().any(|each| each == line)));
    }

    /// A request on the daemon's socket, as upstream's shim makes it.
    pub fn socket(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let stream = UnixStream::connect(self.host.path("/run/multus/multus.sock")).unwrap();
        exchange(stream, method, path, body).unwrap()
    }

    /// What the runtime would give the plugin from the first config in its folder.
    pub fn runtime_config(&self) -> Value {
        let first = self.host.files("/etc/cni/net.d").remove(0);
        let config: Value = serde_json::from_str(&self.host.read(&format!("/etc/cni/net.d/{first}")).unwrap()).unwrap();
        let Some(mut plugin) = config.pointer("/plugins/0").cloned() else { return config };
        (plugin["name"], plugin["cniVersion"]) = (config["name"].clone(), config["cniVersion"].clone());
        plugin
    }

    /// A pod whose annotation is `networks`; if that is empty, it has none.
    pub fn pod(&self, name: &str, networks: &str) -> Pod {
        self.annotated_pod(name, &if networks.is_empty() { json!({}) } else { json!({NETWORKS: networks}) })
    }

    pub fn annotated_pod(&self, name: &str, annotations: &Value) -> Pod {
        let object = API.create_pod(&self.name, name, &self.name, annotations);
        self.sandbox(name, object["metadata"]["uid"].as_str().unwrap(), annotations)
    }

    /// The container id of the sandbox `name`. Plugins find a pod's links by it, in a network that the nodes share.
    pub fn id_of(&self, name: &str) -> String {
        format!("{}-{name}", self.name)
    }

    /// The path of a sandbox's record.
    pub fn record_of(&self, name: &str) -> String {
        format!("{STATE}/{}", self.id_of(name))
    }

    /// A sandbox, and the call that containerd would make for it.
    pub fn sandbox(&self, name: &str, uid: &str, annotations: &Value) -> Pod {
        let (sandbox, namespace, id) = (self.host.sandbox(name), self.name.clone(), self.id_of(name));
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={uid}"
        );
        let cni =
            Cni::new(&sandbox, &self.runtime_config()).path(&["/opt/cni/bin".as_ref()]).ifname("eth0").args(&args);
        let cni = cni.with("runtimeConfig", json!({"io.kubernetes.cri.pod-annotations": annotations}));
        Pod { sandbox, cni: cni.env("CNI_CONTAINERID", &id), id, namespace, args }
    }

    /// The addresses that host-local holds, as `network/address`.
    pub fn leases(&self) -> Vec<String> {
        let is_address = |file: &String| file.rsplit('/').next().unwrap().parse::<std::net::IpAddr>().is_ok();
        self.host.files("/var/lib/cni/networks").into_iter().filter(is_address).collect()
    }

    /// Asserts that no address is held and that Multus has no file about any sandbox.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert_eq!([self.sandbox_files(), self.leases()].concat(), [""; 0]);
    }

    /// For a node on which a daemon or a sweep may still be at work. No address may outlast the files.
    #[track_caller]
    pub fn wait_until_clean(&self) {
        wait_until("the last file of a sandbox to go", || self.sandbox_files().is_empty());
        assert_eq!(self.leases(), [""; 0]);
    }

    fn sandbox_files(&self) -> Vec<String> {
        self.host.files(STATE).into_iter().filter(|file| file != "braid/standby.json").collect()
    }
}

pub struct Pod {
    pub sandbox: Sandbox,
    pub cni: Cni,
    pub id: String,
    pub namespace: String,
    pub args: String,
}

impl Pod {
    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.sandbox.name)
    }

    pub fn status_text(&self) -> Option<String> {
        API.get(&self.path())?["metadata"]["annotations"][STATUS].as_str().map(Into::into)
    }

    /// Waits for network-status, which on a busy machine the daemon may write after the ADD of a plain pod.
    pub fn status(&self) -> Value {
        serde_json::from_str(&wait_for("network-status", || self.status_text())).unwrap()
    }

    /// Each entry of network-status as `name@interface`, without the test's namespace.
    pub fn status_summary(&self) -> String {
        let text = |value: &Value| value.as_str().unwrap_or_default().replace(&format!("{}/", self.namespace), "");
        let entry = |entry: &Value| format!("{}@{}", text(&entry["name"]), text(&entry["interface"]));
        self.status().as_array().unwrap().iter().map(entry).collect::<Vec<_>>().join(" ")
    }

    pub fn annotate(&self, key: &str, value: &str) {
        API.must("PATCH", &self.path(), Some(&json!({"metadata": {"annotations": {key: value}}})));
    }

    /// Does the kubelet's part: says that the pod runs at `address`.
    pub fn report_running(&self, address: &str) {
        let status = json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}});
        API.must("PATCH", &format!("{}/status", self.path()), Some(&status));
    }

    /// ADD, and then the kubelet's report.
    pub fn start(&self) {
        let result = self.cni.add();
        self.report_running(result["ips"][0]["address"].as_str().unwrap().split('/').next().unwrap());
    }

    pub fn delete_object(&self) {
        API.must("DELETE", &format!("{}?gracePeriodSeconds=0", self.path()), None);
    }

    /// Each as `TYPE REASON: MESSAGE`.
    pub fn events(&self) -> Vec<String> {
        let (namespace, name) = (&self.namespace, &self.sandbox.name);
        let events =
            API.list(&format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name%3D{name}"));
        let line = |event: &Value| {
            let [kind, reason, message] = ["type", "reason", "message"].map(|key| event[key].as_str().unwrap());
            format!("{kind} {reason}: {message}")
        };
        events.iter().map(line).collect()
    }

    pub fn wait_for_event(&self, text: &str) -> String {
        wait_for(&format!("an event with {text:?}"), || self.events().into_iter().find(|event| event.contains(text)))
    }

    /// The kernel's default routes, IPv4 first, as `gateway dev`.
    pub fn default_routes(&self) -> Vec<String> {
        let routes = self.sandbox.sh("ip -4 route show default; ip -6 route show default");
        let words = |line: &str| line.split_whitespace().skip(2).step_by(2).take(2).collect::<Vec<_>>().join(" ");
        routes.lines().map(words).collect()
    }
}

pub fn create_namespace(name: &str) {
    API.must("POST", "/api/v1/namespaces", Some(&json!({"metadata": {"name": name}})));
}

fn exchange(mut stream: impl Read + Write, method: &str, path: &str, body: &str) -> Option<(u16, String)> {
    let head = format!("Host: dummy\r\nConnection: close\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    Some((reply.split(' ').nth(1)?.parse().ok()?, reply.split_once("\r\n\r\n")?.1.to_owned()))
}
