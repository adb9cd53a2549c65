//! The probes' pods: making them, reading their reports, and removing them.
//!
//! A probe learns its targets from an annotation, through the downward API, and reports in its log. So the command needs
//! no exec and no port-forward, and the pod no token.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use braid_cluster::{NETWORK_STATUS, NetworkStatus, Node};
use braid_network_probe::Message;
use futures::{StreamExt, stream};
use ipnet::IpNet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, LogParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::plan::{Fault, Probe, Test};
use crate::error::{Error, Result, permitted};
use crate::failure::{Failure, SANDBOX_FAILED};
use crate::networks::Definition;
use crate::output::{Severity, remark};
use crate::session::Session;

const INTERFACE: &str = "check0";
const CONTAINER: &str = "probe";
const INSTANCE: &str = "app.kubernetes.io/instance";
const TARGETS: &str = "check.braid/targets";
/// The user and group `nobody`.
const ID: u32 = 65534;
const POLL: Duration = Duration::from_millis(500);
const REQUESTS_AT_ONCE: usize = 16;
/// How much longer than the command's timeout the pods may live, so that none ends under another's test.
const GRACE: Duration = Duration::from_secs(15);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_LOG_BYTES: i64 = 1 << 20;

/// What one node's pod needs.
pub(super) struct Placement {
    pub(super) node: String,
    /// `None` if the user may not read nodes.
    pub(super) object: Option<Node>,
    pub(super) image: String,
    /// From `--address`.
    pub(super) addresses: Vec<IpNet>,
}

/// The objects of one run of the command.
pub(super) struct Pods<'a> {
    session: &'a Session,
    api: Api<Pod>,
    jobs: Api<Job>,
    namespace: &'a str,
    /// The Job's name, and how the pods' names begin.
    name: String,
    /// How many pods may exist. A request that was cut short may still have made one.
    requested: Cell<usize>,
}

impl<'a> Pods<'a> {
    pub(super) fn new(session: &'a Session, namespace: &'a str) -> Self {
        let (api, jobs) =
            (Api::namespaced(session.client.clone(), namespace), Api::namespaced(session.client.clone(), namespace));
        let name = format!("braid-check-{:08x}", fastrand::u32(..));
        Self { session, api, jobs, namespace, name, requested: Cell::new(0) }
    }

    fn pod_name(&self, index: usize) -> String {
        format!("{}-{index}", self.name)
    }

    fn selector(&self) -> String {
        format!("{INSTANCE}={}", self.name)
    }

    /// `resource` is the device that the network needs.
    pub(super) async fn create(
        &self,
        network: &Definition,
        resource: Option<&str>,
        placements: &[Placement],
        timeout: Duration,
    ) -> Result<Vec<Probe>> {
        let lifetime = (timeout + GRACE).as_secs();
        let Some(first) = placements.first() else { return Ok(Vec::new()) };
        let owner = self.create_owner(&first.image, lifetime).await?;
        let mut probes = Vec::new();
        for (index, Placement { node, image, addresses, .. }) in placements.iter().enumerate() {
            let name = self.pod_name(index);
            let mut selection = json!({"namespace": network.namespace, "name": network.name, "interface": INTERFACE});
            if !addresses.is_empty() {
                selection["ips"] = json!(addresses);
            }
            let mut spec = pod_spec(image, resource, lifetime);
            // Past the scheduler, so a probe never preempts a pod.
            spec["nodeName"] = json!(node);
            let metadata = json!({
                "name": name,
                "ownerReferences": owner.as_slice(),
                "labels": {"app.kubernetes.io/name": "braid-check", INSTANCE: self.name, "sidecar.istio.io/inject": "false"},
                "annotations": {braid_multus::NETWORKS: json!([selection]).to_string(), "linkerd.io/inject": "disabled"},
            });
            let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).map_err(Error::Manifest)?;
            self.requested.set(index + 1);
            let action = format!("create a probe in namespace {}", self.namespace);
            self.session.request(action, self.api.create(&PostParams::default(), &pod)).await?;
            probes.push(Probe { node: node.clone(), pod: name, ..Probe::default() });
        }
        Ok(probes)
    }

    /// A Job that starts no pod. At its deadline it fails and is deleted, and the pods that it owns go with it.
    async fn create_owner(&self, image: &str, lifetime: u64) -> Result<Option<Value>> {
        let job = json!({
            "metadata": {"name": self.name, "labels": {"app.kubernetes.io/name": "braid-check", INSTANCE: self.name}},
            "spec": {"parallelism": 0, "activeDeadlineSeconds": lifetime, "ttlSecondsAfterFinished": 0,
                "template": {"spec": pod_spec(image, None, lifetime)}},
        });
        let job = serde_json::from_value(job).map_err(Error::Manifest)?;
        let created = self.session.request("create a Job", self.jobs.create(&PostParams::default(), &job)).await;
        let Some(job) = permitted(created)? else {
            remark(
                Severity::Warning,
                "you may not create a Job here, so if this command is killed its pods will end but stay listed",
            );
            return Ok(None);
        };
        Ok(Some(json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": job.uid()})))
    }

    /// Until each probe has described its interface or has a fault. The kubelet retries, so a fault may pass meanwhile.
    pub(super) async fn wait_for_interfaces(&self, probes: &mut [Probe], deadline: Instant) -> Result<()> {
        let waiting = probes.iter_mut().collect();
        self.wait(waiting, deadline, |probe| probe.interface.is_some()).await
    }

    pub(super) async fn measure(&self, probes: &mut [Probe], tests: &[Test], deadline: Instant) -> Result<()> {
        let mut waiting = Vec::new();
        for probe in probes {
            let targets: BTreeSet<_> =
                tests.iter().filter(|test| test.from == probe.node).filter_map(Test::target).collect();
            if !targets.is_empty() {
                let patch = Patch::Merge(json!({"metadata": {"annotations": {TARGETS: json!(targets).to_string()}}}));
                let action = format!("give pod {} its targets", probe.pod);
                self.session.request(action, self.api.patch(&probe.pod, &PatchParams::default(), &patch)).await?;
                waiting.push(probe);
            }
        }
        self.wait(waiting, deadline, |probe| probe.measurements.is_some()).await
    }

    async fn wait(&self, mut probes: Vec<&mut Probe>, deadline: Instant, is_done: fn(&Probe) -> bool) -> Result<()> {
        loop {
            tokio::time::sleep(POLL).await;
            let is_late = Instant::now() >= deadline;
            let pods = self.session.list_labelled(Some(self.namespace), &self.selector(), |pod: Pod| Some(pod)).await?;
            let failures = match probes.iter().any(|probe| probe.interface.is_none()) {
                true => self.sandbox_failures().await?,
                false => Vec::new(),
            };
            let updates = probes.iter_mut().map(|probe| {
                let pod = pods.iter().find(|pod| pod.metadata.name.as_ref() == Some(&probe.pod));
                self.update(probe, pod, &failures, is_done, is_late)
            });
            let outcomes: Vec<_> = stream::iter(updates).buffer_unordered(REQUESTS_AT_ONCE).collect().await;
            outcomes.into_iter().collect::<Result<()>>()?;
            if probes.iter().all(|probe| is_done(probe) || probe.fault.is_some()) {
                return Ok(());
            }
        }
    }

    /// Oldest first. Without the right to read events, a pod that is stuck is found only by the timeout.
    async fn sandbox_failures(&self) -> Result<Vec<Failure>> {
        let fields = format!("reason={SANDBOX_FAILED}");
        let mut failures =
            permitted(self.session.list(Some(self.namespace), &fields, Failure::of).await)?.unwrap_or_default();
        failures.sort_by_key(|failure| failure.time);
        Ok(failures)
    }

    async fn update(
        &self,
        probe: &mut Probe,
        pod: Option<&Pod>,
        failures: &[Failure],
        is_done: fn(&Probe) -> bool,
        is_late: bool,
    ) -> Result<()> {
        let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none()) else {
            probe.fault = Some(Fault::NotRun("its pod was deleted".to_owned()));
            return Ok(());
        };
        let status = pod.status.clone().unwrap_or_default();
        probe.node_addresses = status.host_ips.iter().flatten().filter_map(|host| host.ip.parse().ok()).collect();
        let entries = NetworkStatus::parse(pod.annotations().get(NETWORK_STATUS).map_or("", String::as_str));
        probe.issued =
            entries.into_iter().filter(|entry| entry.interface == INTERFACE).flat_map(|entry| entry.ips).collect();

        let container = status.container_statuses.into_iter().flatten().find(|container| container.name == CONTAINER);
        let state = container.and_then(|container| container.state).unwrap_or_default();
        let has_log = state.running.is_some() || state.terminated.is_some();
        let stopped = |reason: Option<String>, message: Option<String>| {
            Fault::NotRun(crate::output::listed(reason.into_iter().chain(message), ": "))
        };
        let waiting = state
            .waiting
            .filter(|waiting| !matches!(waiting.reason.as_deref(), Some("ContainerCreating" | "PodInitializing")));
        let sandbox = failures.iter().rfind(|failure| !has_log && Some(&failure.pod_uid) == pod.metadata.uid.as_ref());
        probe.fault = (status.reason.is_some().then(|| stopped(status.reason, status.message)))
            .or(state.terminated.map(|ended| stopped(ended.reason, ended.message)))
            .or(waiting.map(|waiting| stopped(waiting.reason, waiting.message)))
            .or(sandbox.map(|failure| Fault::NotAttached(failure.cause.clone())));

        let mut silence = if has_log { "it ran out of time" } else { "its pod did not start in time" }.to_owned();
        if has_log && !is_done(probe) {
            let options = LogParams {
                container: Some(CONTAINER.to_owned()),
                limit_bytes: Some(MAX_LOG_BYTES),
                ..LogParams::default()
            };
            let log = self
                .session
                .request(format!("read the log of pod {}", probe.pod), self.api.logs(&probe.pod, &options))
                .await;
            match log {
                Ok(log) => absorb(probe, &log),
                Err(error) if error.failure == braid_cluster::Failure::Forbidden => return Err(error.into()),
                // One kubelet that is out of reach must not end the whole check.
                Err(error) => silence = error.to_string(),
            }
        }
        if is_late && !is_done(probe) {
            probe.fault.get_or_insert(Fault::NotRun(silence));
        }
        Ok(())
    }

    /// Deletes them gracefully, so that their addresses are released, and waits for that.
    pub(super) async fn remove(&self) {
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        let removal = async {
            let deleted = self.delete().await;
            while deleted.is_ok() && self.requested.get() > 0 {
                if self
                    .session
                    .list_labelled(Some(self.namespace), &self.selector(), |_: Pod| Some(()))
                    .await?
                    .is_empty()
                {
                    break;
                }
                tokio::time::sleep(POLL).await;
            }
            deleted
        };
        let cause = match tokio::time::timeout_at(deadline.into(), removal).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "a node is slow to remove them".to_owned(),
        };
        let command = self.session.kubectl(&["get", "pods", "-n", self.namespace, "-l", &self.selector()]);
        remark(
            Severity::Warning,
            format_args!("probes may be left: {cause}; they end by themselves, and `{command}` lists them"),
        );
    }

    async fn delete(&self) -> Result<()> {
        let options = DeleteParams::background();
        let job =
            self.session.request(format!("delete Job {}", self.name), self.jobs.delete_opt(&self.name, &options)).await;
        let delete = async |index| {
            let name = self.pod_name(index);
            self.session.request(format!("delete pod {name}"), self.api.delete_opt(&name, &options)).await.map(drop)
        };
        let pods: Vec<_> =
            stream::iter(0..self.requested.get()).map(delete).buffer_unordered(REQUESTS_AT_ONCE).collect().await;
        // Whoever may not delete them may not have made them either. The listing shows what is left.
        pods.into_iter().chain([job.map(drop)]).try_for_each(|outcome| permitted(outcome).map(drop))
    }
}

fn absorb(probe: &mut Probe, log: &str) {
    for message in log.lines().filter_map(|line| serde_json::from_str(line).ok()) {
        match message {
            Message::Interface(interface) => probe.interface = Some(interface),
            Message::Measurements(measurements) => probe.measurements = Some(measurements),
            Message::NoInterface => probe.fault = Some(Fault::NoInterface),
            Message::Error(error) => probe.fault = Some(Fault::NotRun(error)),
        }
    }
}

/// It meets the `restricted` Pod Security Standard, which allows the one sysctl that ping sockets need.
fn pod_spec(image: &str, resource: Option<&str>, lifetime: u64) -> Value {
    let mut resources =
        json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "250m", "memory": "64Mi"}});
    if let Some(resource) = resource {
        resources["limits"][resource] = "1".into();
    }
    let targets = json!({"path": "targets", "fieldRef": {"fieldPath": format!("metadata.annotations['{TARGETS}']")}});
    json!({
        "restartPolicy": "Never",
        "activeDeadlineSeconds": lifetime,
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        // Nothing sets it, so a Service whose selector happens to fit, such as `!canary`, sends a probe no traffic.
        "readinessGates": [{"conditionType": "check.braid/never-ready"}],
        "tolerations": [{"operator": "Exists", "effect": "NoExecute"}],
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": ID, "runAsGroup": ID, "seccompProfile": {"type": "RuntimeDefault"},
            "sysctls": [{"name": "net.ipv4.ping_group_range", "value": format!("{ID} {ID}")}],
        },
        "containers": [{
            "name": CONTAINER,
            "image": image,
            "imagePullPolicy": "IfNotPresent",
            "command": [format!("/{}", braid_network_probe::NAME)],
            "args": [format!("--interface={INTERFACE}"), "--targets=/check/targets", format!("--lifetime={lifetime}")],
            "resources": resources,
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [{"name": "check", "mountPath": "/check", "readOnly": true}],
        }],
        "volumes": [{"name": "check", "downwardAPI": {"items": [targets]}}],
    })
}
