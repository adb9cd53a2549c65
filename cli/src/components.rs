//! The daemons and the controller: what each is to run, and what its pods do run. Upstream's daemons count too.

use std::collections::BTreeMap;

use braid_cluster::ApiError;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Serialize;

use crate::doctor::{Role, tag};
use crate::output::listed;
use crate::session::Session;

pub(crate) const MULTUS: &str = "Multus";
pub(crate) const WHEREABOUTS: &str = "Whereabouts";
pub(crate) const CONTROLLER: &str = "Controller";
/// In the order in which they are shown.
pub(crate) const NAMES: [&str; 4] = [MULTUS, WHEREABOUTS, "DHCP", CONTROLLER];

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Component {
    pub(crate) name: &'static str,
    pub(crate) namespace: String,
    /// Such as `daemonset/rke2-multus`.
    pub(crate) workload: String,
    #[serde(rename = "braid")]
    pub(crate) is_braid: bool,
    pub(crate) image: String,
    /// The image's tag, or its digest.
    pub(crate) version: String,
    pub(crate) desired: usize,
    pub(crate) pods: Vec<ComponentPod>,
    /// The chart's `whereabouts.storage`.
    #[serde(skip)]
    pub(crate) storage: Option<String>,
    #[serde(skip)]
    selector: String,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ComponentPod {
    pub(crate) name: String,
    /// Empty until it is scheduled.
    pub(crate) node: String,
    #[serde(rename = "braid")]
    pub(crate) is_braid: bool,
    pub(crate) image: String,
    pub(crate) version: String,
    pub(crate) ready: bool,
    /// `Ready`, or a word for why not, such as `CrashLoopBackOff`.
    pub(crate) state: String,
    pub(crate) restarts: i32,
}

pub(crate) async fn load(session: &Session) -> Result<Vec<Component>, ApiError> {
    let daemon = |set: DaemonSet| {
        let (spec, desired) = (set.spec?, set.status.map_or(0, |status| status.desired_number_scheduled));
        Component::of("daemonset", &set.metadata, spec.template.spec.as_ref()?, &spec.selector, desired)
    };
    let controller = |deployment: Deployment| {
        let spec = deployment.spec?;
        Component::of(
            "deployment",
            &deployment.metadata,
            spec.template.spec.as_ref()?,
            &spec.selector,
            spec.replicas.unwrap_or(1),
        )
    };
    let (mut all, controllers) = tokio::try_join!(
        session.list(None, "", daemon),
        session.list_labelled(
            None,
            "app.kubernetes.io/part-of=braid,app.kubernetes.io/component=controller",
            controller
        ),
    )?;
    all.extend(controllers);
    all.sort_by_key(|component| (NAMES.iter().position(|name| *name == component.name), !component.is_braid));
    for component in &mut all {
        let keep = |pod: Pod| ComponentPod::of(pod, component.name);
        component.pods = session.list_labelled(Some(&component.namespace), &component.selector, keep).await?;
        component.pods.sort_by(|one, other| one.node.cmp(&other.node));
    }
    Ok(all)
}

fn main_container(spec: &PodSpec) -> Option<(&'static str, &Container)> {
    let controller = spec.containers.iter().find(|container| container.name == "braid-controller");
    controller
        .map(|container| (CONTROLLER, container))
        .or_else(|| Role::in_spec(spec).map(|(role, container)| (role.title(), container)))
}

fn is_braid(metadata: &ObjectMeta) -> bool {
    metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get("app.kubernetes.io/part-of"))
        .is_some_and(|name| name == "braid")
}

/// A version for people. Upstream's numbers are its own.
pub(crate) fn release(version: &str, is_braid: bool) -> String {
    let brief: String = version.chars().take(if version.starts_with("sha256:") { 19 } else { usize::MAX }).collect();
    if is_braid { brief } else { format!("upstream {brief}") }
}

impl Component {
    fn of(kind: &str, metadata: &ObjectMeta, spec: &PodSpec, selector: &LabelSelector, desired: i32) -> Option<Self> {
        let (name, container) = main_container(spec)?;
        let image = container.image.clone()?;
        let storage = container.env.iter().flatten().find(|variable| variable.name == "WHEREABOUTS_STORAGE");
        Some(Self {
            name,
            namespace: metadata.namespace.clone()?,
            workload: format!("{kind}/{}", metadata.name.as_ref()?),
            is_braid: is_braid(metadata),
            version: tag(&image).to_owned(),
            image,
            desired: desired.try_into().unwrap_or_default(),
            pods: Vec::new(),
            storage: storage.and_then(|variable| variable.value.clone()),
            selector: listed(selector.match_labels.iter().flatten().map(|(key, value)| format!("{key}={value}")), ","),
        })
    }

    pub(crate) fn ready(&self) -> usize {
        self.pods.iter().filter(|pod| pod.ready).count()
    }

    /// How many pods run each release. With no pod, the release that they would run.
    pub(crate) fn releases(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for pod in &self.pods {
            *counts.entry(release(&pod.version, pod.is_braid)).or_default() += 1;
        }
        if counts.is_empty() {
            counts.insert(release(&self.version, self.is_braid), 0);
        }
        counts
    }

    /// `0.1.0`, or `0.1.0 (2), 0.2.0 (1)`.
    pub(crate) fn releases_in_words(&self) -> String {
        let releases = self.releases();
        let one = |(release, count): (&String, &usize)| {
            if releases.len() == 1 { release.clone() } else { format!("{release} ({count})") }
        };
        listed(releases.iter().map(one), ", ")
    }
}

impl ComponentPod {
    /// Upstream's DHCP and Multus pods have the same labels, so the container tells them apart.
    fn of(pod: Pod, component: &str) -> Option<Self> {
        let (spec, status) = (pod.spec?, pod.status.unwrap_or_default());
        let (_, container) = main_container(&spec).filter(|(name, _)| *name == component)?;
        if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let ready = !is_terminating
            && status.conditions.iter().flatten().any(|each| each.type_ == "Ready" && each.status == "True");
        let containers = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let waiting = containers().find_map(|each| each.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
        let state = match waiting {
            _ if ready => "Ready",
            _ if is_terminating => "Terminating",
            Some(reason) => reason,
            None if spec.node_name.is_none() => "Unscheduled",
            None => "NotReady",
        };
        let image = container.image.clone()?;
        Some(Self {
            is_braid: is_braid(&pod.metadata),
            name: pod.metadata.name?,
            node: spec.node_name.clone().unwrap_or_default(),
            version: tag(&image).to_owned(),
            image,
            ready,
            state: state.to_owned(),
            restarts: containers().map(|each| each.restart_count).fold(0, i32::saturating_add),
        })
    }
}
