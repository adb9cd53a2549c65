//! A two-node cluster with real kubelets, driven through `tests/lab/lab.sh`, whose header describes its networks.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use crate::process::{Daemon, try_run};
use crate::programs::{built, project, tool};
use crate::snapshot::EtcdSnapshot;

/// The nodes' names.
pub const NODES: [&str; 2] = ["node1", "node2"];

/// The release that [`Cluster::install`] makes in `kube-system`, named as RKE2 names it.
pub const RELEASE: &str = "rke2-multus";

/// Longer than other waits: a kubelet backs off between attempts, and takes a minute to be declared lost.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// A running cluster. It ends when this is dropped or the process dies.
pub struct Cluster {
    state: PathBuf,
    lab_process: Child,
}

impl Cluster {
    /// Starts a cluster of the caller's own, with a bridge as its primary CNI and nothing of Braid.
    pub fn start() -> Self {
        Self::start_shaped(["", ""])
    }

    /// Like [`Self::start`], with each node's shapes from `tests/lab/shapes.sh`, separated by spaces.
    pub fn start_shaped([node1, node2]: [&str; 2]) -> Self {
        let state = tempfile::Builder::new().prefix("braid-lab-").tempdir().expect("a folder for the lab").keep();
        let mut lab_process = lab(&state)
            .arg("serve")
            .envs([("NODE1_SHAPE", node1), ("NODE2_SHAPE", node2)])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Ctrl-C must not interrupt the teardown that it causes.
            .process_group(0)
            .spawn()
            .expect("lab.sh runs");
        let mut answer = String::new();
        let stdout = lab_process.stdout.take().expect("stdout is piped");
        BufReader::new(stdout).read_line(&mut answer).expect("lab.sh answers");
        let cluster = Self { state, lab_process };
        assert_eq!(answer.trim(), "ready", "the lab did not start; its message is above");
        cluster
    }

    /// The folder of Braid's chart.
    pub fn chart() -> PathBuf {
        project().join("charts/braid")
    }

    /// A folder for a test's files. It is visible on the fabric and goes with the cluster.
    pub fn scratch(&self) -> PathBuf {
        tempfile::tempdir_in(&self.state).expect("a scratch folder").keep()
    }

    /// `lab.sh ARGS`, for this cluster.
    pub fn lab(&self, args: &[&str]) -> Command {
        let mut command = lab(&self.state);
        command.args(args);
        command
    }

    /// The lab's folder. It has the logs, and `NAME.pid` for the fabric and each node.
    pub fn folder(&self) -> &Path {
        &self.state
    }

    /// Where the test sees `path` of a node's disk. `/run` is not on the disk: use [`Self::on_node`].
    pub fn node_path(&self, node: &str, path: &str) -> PathBuf {
        self.state.join(node).join(path.trim_start_matches('/'))
    }

    /// Builds Braid's images from the executables as they are now, and gives them to both nodes.
    pub fn import_braid(&self) {
        must(lab(&self.state).arg("import-braid").arg(built()));
    }

    /// Installs or upgrades Braid's chart, and waits until it has rolled out.
    pub fn install(&self, values: &Value) {
        self.try_upgrade(&Self::chart(), values, &[]).unwrap_or_else(|error| panic!("{error}"));
        self.wait_for_rollout();
    }

    /// Runs `helm upgrade --install` for [`RELEASE`] with just these values, without waiting. So that the time of day
    /// cannot change a test, the reconciler is never scheduled unless the values give it a schedule.
    pub fn try_upgrade(&self, chart: &Path, values: &Value, flags: &[&str]) -> Result<String, String> {
        let mut values = values.clone();
        let schedule = &mut values["rke2-whereabouts"]["reconciler"]["schedule"];
        if schedule.is_null() {
            *schedule = "0 0 30 2 *".into();
        }
        let mut helm = self.fabric_command(&["helm", "upgrade", "--install", "--reset-values", RELEASE]);
        helm.arg(chart).args(["--namespace=kube-system", "--values=-"]).args(flags);
        run(&mut helm, &values.to_string())
    }

    /// Waits until every DaemonSet and Deployment in `kube-system` has all its pods ready and of its newest template.
    pub fn wait_for_rollout(&self) {
        self.wait("the DaemonSets and Deployments to roll out", || {
            let workloads = self.get(&["daemonsets,deployments", "-n", "kube-system"]);
            let done = |workload: &Value| {
                let (wanted, reached) = if workload["kind"] == "DaemonSet" {
                    ("/status/desiredNumberScheduled", &["/status/updatedNumberScheduled", "/status/numberReady"][..])
                } else {
                    ("/spec/replicas", &["/status/replicas", "/status/updatedReplicas", "/status/readyReplicas"][..])
                };
                let count = |pointer: &str| workload.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
                workload["status"]["observedGeneration"] == workload["metadata"]["generation"]
                    && reached.iter().all(|pointer| count(pointer) == count(wanted))
            };
            workloads["items"].as_array()?.iter().all(done).then_some(())
        });
    }

    /// Runs the reconciler's CronJob once, as the Job `name`, which must succeed. Gives its log.
    pub fn reconcile(&self, name: &str) -> String {
        let from = format!("--from=cronjob/{RELEASE}-rke2-whereabouts-reconciler");
        self.kubectl(&["create", "job", "-n", "kube-system", name, &from]);
        let succeeded = self.wait("the reconciler's Job to end", || {
            let status = self.get(&["job", "-n", "kube-system", name])["status"].take();
            (status["succeeded"] == 1 || status["failed"] == 1).then(|| status["succeeded"] == 1)
        });
        let log = self.kubectl(&["logs", "-n", "kube-system", &format!("job/{name}")]);
        assert!(succeeded, "{log}");
        log
    }

    /// Runs helm in `kube-system`.
    pub fn helm(&self, args: &[&str]) -> String {
        must(self.fabric_command(&["helm", "--namespace=kube-system"]).args(args))
    }

    /// Runs kubectl as the administrator and returns its output. Panics if it fails.
    pub fn kubectl(&self, args: &[&str]) -> String {
        must(self.fabric_command(&["kubectl"]).args(args))
    }

    /// Like [`Self::kubectl`]; the error holds everything that kubectl printed.
    pub fn try_kubectl(&self, args: &[&str]) -> Result<String, String> {
        run(self.fabric_command(&["kubectl"]).args(args), "")
    }

    /// `kubectl get ARGS -o json`.
    pub fn get(&self, args: &[&str]) -> Value {
        let text = must(self.fabric_command(&["kubectl", "get", "-o", "json"]).args(args));
        serde_json::from_str(&text).expect("kubectl prints JSON")
    }

    /// `kubectl apply` of a `Value`, or of YAML text.
    pub fn apply(&self, manifest: &(impl ToString + ?Sized)) {
        let mut kubectl = self.fabric_command(&["kubectl", "apply", "--validate=false", "-f", "-"]);
        run(&mut kubectl, &manifest.to_string()).unwrap_or_else(|error| panic!("{error}"));
    }

    /// A command for the fabric, which sees the test's files and has `KUBECONFIG` set. Other variables
    /// go in through `env`. Whatever is spawned there ends with the cluster; see also [`Self::spawn_on_fabric`].
    pub fn fabric_command(&self, argv: &[&str]) -> Command {
        let mut command = lab(&self.state);
        command.arg("exec-on-fabric").args(argv);
        command
    }

    /// Runs a shell script on the fabric. Panics if it fails.
    pub fn on_fabric(&self, script: &str) -> String {
        must(&mut self.fabric_command(&["sh", "-ec", script]))
    }

    /// Starts a server on the fabric. It is killed when the result is dropped.
    pub fn spawn_on_fabric(&self, argv: &[&str]) -> FabricProcess {
        let mut command = self.fabric_command(argv);
        command.process_group(0);
        FabricProcess(Daemon::start(command))
    }

    /// Starts dnsmasq on the secondary network, for 192.168.50.100 to 199. It has its clients renew every few seconds.
    pub fn start_dhcp_server(&self) -> FabricProcess {
        self.spawn_on_fabric(&[
            &tool("dnsmasq").to_string_lossy(),
            "--no-daemon",
            "--conf-file=/dev/null",
            "--port=0",
            "--no-ping",
            "--interface=br-secondary",
            "--dhcp-range=192.168.50.100,192.168.50.199,1h",
            "--dhcp-option=option:T1,3",
            "--dhcp-option=option:T2,6",
            &format!("--dhcp-leasefile={}", self.scratch().join("leases").display()),
        ])
    }

    /// Runs a shell script as root on a node, which has the host's `/usr`. Panics if it fails.
    pub fn on_node(&self, node: &str, script: &str) -> String {
        self.try_on_node(node, script).unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`Self::on_node`]; the error holds everything that the script printed.
    pub fn try_on_node(&self, node: &str, script: &str) -> Result<String, String> {
        run(lab(&self.state).args(["exec-on-node", node, "sh", "-ec", script]), "")
    }

    /// Cuts a node's power. Its disk survives; `/run`, its pods and its namespaces do not.
    pub fn stop_node(&self, node: &str) {
        must(lab(&self.state).args(["stop-node", node]));
    }

    /// Boots a node unless it runs. Its boot ID stays the same, unless it has the shape `lxc`.
    pub fn start_node(&self, node: &str) {
        must(lab(&self.state).args(["start-node", node]));
    }

    /// Cuts a node off from the API server and the other node. Its pods stay on the secondary network.
    pub fn cut_node(&self, node: &str) {
        must(lab(&self.state).args(["cut-node", node]));
    }

    /// Undoes [`Self::cut_node`].
    pub fn join_node(&self, node: &str) {
        must(lab(&self.state).args(["join-node", node]));
    }

    /// Starts the API server unless it runs, and waits until it is ready.
    pub fn start_api_server(&self) {
        must(lab(&self.state).arg("start-apiserver"));
    }

    /// Takes a snapshot of etcd while the cluster runs.
    pub fn snapshot(&self) -> EtcdSnapshot {
        EtcdSnapshot::take(|file| drop(must(lab(&self.state).args(["snapshot-etcd", file]))))
    }

    /// Puts etcd back to `snapshot`, and restarts the control plane and the kubelets. Pods keep running.
    pub fn restore(&self, snapshot: &EtcdSnapshot) {
        must(lab(&self.state).arg("restore-etcd").arg(snapshot.file()));
    }

    /// Polls until `check` gives a value. Panics after five minutes.
    pub fn wait<T>(&self, what: &str, mut check: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(value) = check() {
                return value;
            }
            assert!(start.elapsed() < WAIT_TIMEOUT, "timed out waiting for {what}");
            // Most checks start a kubectl, so a long wait at a fixed pace would starve what it waits for.
            std::thread::sleep((start.elapsed() / 6).clamp(Duration::from_millis(400), Duration::from_secs(2)));
        }
    }

    /// Prints what is needed to understand a failed test.
    pub fn report(&self) {
        let script = "k='kubectl --request-timeout=10s'
            $k get nodes,pods -A -o wide
            $k get events -A --field-selector type=Warning --sort-by=.lastTimestamp | tail -n 20
            for pod in $($k get pods -n kube-system -o name); do
                $k logs -n kube-system $pod --all-containers --prefix --ignore-errors --tail=15
            done";
        let (Ok(text) | Err(text)) = run(&mut self.fabric_command(&["sh", "-c", script]), "");
        eprintln!("---- the cluster ----\n{text}");
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
        // `wait` closes lab.sh's stdin, which is its signal to take the lab down.
        let _ = self.lab_process.wait();
    }
}

/// A server on the fabric.
pub struct FabricProcess(Daemon);

impl FabricProcess {
    /// What it has printed so far.
    pub fn output(&self) -> String {
        self.0.log()
    }
}

impl Drop for FabricProcess {
    /// The server is a descendant of the process that was started, so the whole group must go.
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.0.id().cast_signed()), Signal::SIGKILL);
    }
}

fn lab(state: &Path) -> Command {
    let mut command = Command::new(project().join("tests/lab/lab.sh"));
    command.env("LAB_STATE", state);
    command
}

fn must(command: &mut Command) -> String {
    run(command, "").unwrap_or_else(|error| panic!("{error}"))
}

fn run(command: &mut Command, input: &str) -> Result<String, String> {
    try_run(command, input).map_err(|error| format!("{error}({:?})", command.get_args().collect::<Vec<_>>()))
}
