//! Nodes without a ready daemon, and daemons on different versions. Upstream's count as well as Braid's.

use std::collections::{BTreeMap, BTreeSet};

use braid_cluster::{Node, NodeState};
use braid_multus::READY_LABEL;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

use super::view::View;
use super::{Check, Fault};
use crate::output::{Severity, listed};
use crate::pods::Pod;

const NOT_READY: &str = "node.kubernetes.io/not-ready";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Multus,
    Whereabouts,
    Dhcp,
}

/// A daemon's DaemonSet.
pub(super) struct Workload {
    role: Role,
    pub(super) namespace: String,
    name: String,
    image: String,
    /// The release of the chart that made it, if that is Braid's.
    chart: Option<String>,
    pub(super) stores_per_address: bool,
}

/// A pod of such a DaemonSet.
pub(super) struct DaemonPod {
    role: Role,
    namespace: String,
    name: String,
    owner: String,
    node: String,
    image: String,
    ready: bool,
    /// An image that the node lacks and cannot pull.
    missing_image: Option<String>,
}

impl Role {
    /// The charts and upstream's own manifests agree on little but how their containers' names end.
    pub(crate) fn in_spec(spec: &core::PodSpec) -> Option<(Self, &core::Container)> {
        let endings = [
            ("multus", Self::Multus),
            ("whereabouts", Self::Whereabouts),
            ("multus-dhcp", Self::Dhcp),
            ("dhcp-daemon", Self::Dhcp),
        ];
        spec.containers.iter().find_map(|container| {
            endings.iter().find(|(ending, _)| container.name.ends_with(ending)).map(|(_, role)| (*role, container))
        })
    }

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Multus => "Multus",
            Self::Whereabouts => "Whereabouts",
            Self::Dhcp => "DHCP",
        }
    }

    /// The `ipam.type` that needs it. Every network needs Multus.
    fn ipam(self) -> Option<&'static str> {
        match self {
            Self::Multus => None,
            Self::Whereabouts => Some("whereabouts"),
            Self::Dhcp => Some("dhcp"),
        }
    }

    fn is_needed_by(self, view: &View<'_>, pod: &Pod) -> bool {
        let definitions = pod.asked.iter().flatten().map(|asked| view.definitions.get(&asked.qualified_name()));
        self.ipam().map_or(pod.asks_for_networks(), |kind| definitions.flatten().any(|each| each.uses_ipam(kind)))
    }
}

impl Workload {
    pub(super) fn of(set: &DaemonSet) -> Option<Self> {
        let (role, container) = Role::in_spec(set.spec.as_ref()?.template.spec.as_ref()?)?;
        let label = |key: &str| set.labels().get(key);
        let is_braid = label("app.kubernetes.io/part-of").is_some_and(|name| name == "braid");
        let storage = container.env.iter().flatten().find(|variable| variable.name == "WHEREABOUTS_STORAGE");
        Some(Self {
            role,
            namespace: set.namespace()?,
            name: set.name_any(),
            image: container.image.clone()?,
            chart: label("app.kubernetes.io/version").filter(|_| is_braid).cloned(),
            stores_per_address: storage.is_some_and(|variable| variable.value.as_deref() == Some("per-address")),
        })
    }

    fn qualified_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl DaemonPod {
    pub(super) fn of(pod: &core::Pod) -> Option<Self> {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet")?;
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let (role, container) = Role::in_spec(spec)?;
        let ready = status.conditions.iter().flatten().any(|each| each.type_ == "Ready" && each.status == "True");
        let mut containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        Some(Self {
            role,
            missing_image: containers.find(|each| waits_for_image(each)).map(|each| each.image.clone()),
            namespace: pod.namespace()?,
            name: pod.name_any(),
            owner: owner.name.clone(),
            node: spec.node_name.clone()?,
            image: container.image.clone()?,
            ready: ready && pod.metadata.deletion_timestamp.is_none(),
        })
    }
}

fn waits_for_image(container: &core::ContainerStatus) -> bool {
    let reason = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
    matches!(reason, Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull"))
}

pub(super) fn check(view: &View<'_>) -> Vec<Fault> {
    let mut faults = Vec::new();
    for role in [Role::Multus, Role::Whereabouts, Role::Dhcp] {
        match view.workloads.iter().find(|workload| workload.role == role) {
            None => faults.extend(not_installed(view, role)),
            Some(workload) => faults.extend(view.nodes.iter().filter_map(|node| not_ready(view, workload, node))),
        }
    }
    faults.extend(view.nodes.iter().filter_map(|node| unreachable_node(view, node)));
    faults.extend(view.nodes.iter().filter_map(|node| node_awaiting_label(view, node)));
    faults.extend(view.workloads.iter().flat_map(|each| [pinned_image(each), half_rolled_out(view, each)]).flatten());
    faults.extend(mixed_releases(view));
    faults
}

fn no_daemon(subject: String, message: String, remedy: &str, commands: Vec<String>) -> Fault {
    Fault { check: Check::NoDaemon, severity: Severity::Error, subject, message, remedy: remedy.to_owned(), commands }
}

fn not_installed(view: &View<'_>, role: Role) -> Option<Fault> {
    let (title, needed_by) = (role.title(), |kind| view.definitions.values().find(|each| each.uses_ipam(kind)));
    let need = match role.ipam() {
        Some(kind) => format!(", which network {} needs", needed_by(kind)?.qualified_name()),
        None => String::new(),
    };
    let remedy = match role {
        Role::Multus => "Install Braid's chart.",
        Role::Whereabouts => "Set the chart's value rke2-whereabouts.enabled to true.",
        // A pod that has its lease shows that the daemon runs outside the cluster, as under systemd.
        Role::Dhcp if view.pods.iter().any(|pod| pod.is_settled() && role.is_needed_by(view, pod)) => return None,
        Role::Dhcp => "Set the chart's value manifests.dhcpDaemonSet to true.",
    };
    Some(no_daemon(title.to_owned(), format!("no DaemonSet runs the {title} daemon{need}"), remedy, Vec::new()))
}

fn not_ready(view: &View<'_>, workload: &Workload, (name, node): (&String, &Node)) -> Option<Fault> {
    let (role, title) = (workload.role, workload.role.title());
    let pods: Vec<_> = view.daemons.iter().filter(|pod| pod.role == role && pod.node == *name).collect();
    if node.state() != NodeState::Reporting || pods.iter().any(|pod| pod.ready) {
        return None;
    }
    let (subject, kubectl) = (format!("{title} on {name}"), |words: &[&str]| view.session.kubectl(words));
    if let Some(DaemonPod { namespace, name: pod, missing_image, .. }) = pods.first() {
        let message = format!("the {title} daemon on {name} is not ready (pod {namespace}/{pod})");
        let events = kubectl(&["events", "-n", namespace, &format!("--for=pod/{pod}")]);
        if let Some(image) = missing_image {
            let message = format!("{message}: the node lacks the image {image}");
            let remedy = "Load the images on the node, or let it pull them from a registry. This shows why it cannot:";
            return Some(no_daemon(subject, message, remedy, vec![events]));
        }
        let commands = vec![events, kubectl(&["logs", "-n", namespace, pod, "--all-containers", "--tail=20"])];
        return Some(no_daemon(subject, message, "Remove the cause that its events or its log give:", commands));
    }
    // Leaving out a node that no such pod can reach, such as a dedicated server, is a choice.
    (is_schedulable(node) || view.pods.iter().any(|pod| pod.node() == *name && role.is_needed_by(view, pod))).then(
        || {
            let message = format!("DaemonSet {} has no pod on {name}", workload.qualified_name());
            let remedy =
                "Make the node's labels and taints fit the chart's nodeSelector and tolerations, which this shows:";
            no_daemon(
                subject,
                message,
                remedy,
                vec![kubectl(&["describe", "daemonset", "-n", &workload.namespace, &workload.name])],
            )
        },
    )
}

/// Whether a pod with no tolerations could be scheduled there, once it is ready. It may be unready for want of a daemon.
pub(super) fn is_schedulable(node: &Node) -> bool {
    node.taints().iter().all(|taint| taint.effect == "PreferNoSchedule" || taint.key == NOT_READY)
}

/// One finding for all the daemons of a node that does not report.
fn unreachable_node(view: &View<'_>, (name, node): (&String, &Node)) -> Option<Fault> {
    matches!(node.state(), NodeState::UnreachableSince(_)).then(|| {
        let message = format!("no daemon on {name} is known to be ready, because the node is unreachable");
        let remedy = "Bring the node back, or delete it if it is gone for good. This shows when it last reported:";
        no_daemon(name.clone(), message, remedy, vec![view.session.kubectl(&["describe", "node", name])])
    })
}

/// A node that is new and Ready, and that the chart's policy keeps pods off until Multus labels it.
fn node_awaiting_label(view: &View<'_>, (name, node): (&String, &Node)) -> Option<Fault> {
    // Only the taint that a node is created with has no time.
    let is_new = node.taints().iter().any(|t| t.key == NOT_READY && t.effect == "NoSchedule" && t.time_added.is_none());
    (is_new && node.is_ready() && node.label(READY_LABEL).is_none()).then(|| {
        let message = format!("new node {name} takes no pods until Multus is ready there and labels it {READY_LABEL}");
        let remedy = "Make its Multus pod ready, on this release's image; if it is, read its log. \
                      Or let pods start there without their extra networks:";
        let label = view.session.kubectl(&["label", "node", name, &format!("{READY_LABEL}=false")]);
        no_daemon(format!("new node {name}"), message, remedy, vec![label])
    })
}

fn version_skew(subject: String, message: String, remedy: &str, commands: Vec<String>) -> Fault {
    Fault { check: Check::VersionSkew, severity: Severity::Warning, subject, message, remedy: remedy.into(), commands }
}

/// An image's tag, or its digest. A registry's mirror may rewrite the rest of the name in each pod.
pub(crate) fn tag(image: &str) -> &str {
    let last = image.rsplit('/').next().unwrap_or(image);
    let (named, digest) = last.split_once('@').unwrap_or((last, "latest"));
    named.split_once(':').map_or(digest, |(_, tag)| tag)
}

/// A tag that is no release's number, such as a digest or a build's name, says nothing.
fn pinned_image(workload: &Workload) -> Option<Fault> {
    let chart = workload.chart.as_ref()?;
    let release = tag(&workload.image).trim_start_matches('v').split(['-', '_']).next()?;
    let is_number = release.split('.').count() == 3 && release.split('.').all(|part| part.parse::<u32>().is_ok());
    (is_number && Some(release) != chart.trim_start_matches('v').split(['-', '+']).next()).then(|| {
        let name = workload.qualified_name();
        let message = format!("DaemonSet {name} has the image of Braid {release}, and its chart is for {chart}");
        version_skew(
            format!("image of {name}"),
            message,
            "Remove that image's tag from the chart's values, and upgrade.",
            Vec::new(),
        )
    })
}

fn half_rolled_out(view: &View<'_>, workload: &Workload) -> Option<Fault> {
    let own = view.daemons.iter().filter(|pod| pod.namespace == workload.namespace && pod.owner == workload.name);
    // An unreachable node's pod cannot be replaced, and has a finding of its own.
    let is_reachable =
        |pod: &DaemonPod| view.nodes.get(&pod.node).is_some_and(|node| node.unreachable_since().is_none());
    let behind: Vec<_> = own.filter(|pod| is_reachable(pod) && tag(&pod.image) != tag(&workload.image)).collect();
    let (name, wanted) = (workload.qualified_name(), tag(&workload.image));
    let nodes = listed(behind.iter().map(|pod| format!("{} runs {}", pod.node, tag(&pod.image))), ", ");
    (!behind.is_empty()).then(|| {
        let message = format!("DaemonSet {name} is at {wanted}, but {nodes}");
        let remedy = "If the rollout is not moving and the new version works, replace those pods, one node at a time:";
        version_skew(
            name,
            message,
            remedy,
            behind.iter().map(|pod| view.delete_pod(&pod.namespace, &pod.name)).collect(),
        )
    })
}

/// Upstream's daemons have version numbers of their own, so they count as one release.
fn mixed_releases(view: &View<'_>) -> Option<Fault> {
    let mut releases = BTreeMap::<_, BTreeSet<_>>::new();
    for workload in &view.workloads {
        let release = workload.chart.as_ref().map_or("upstream".to_owned(), |version| format!("Braid {version}"));
        releases.entry(release).or_default().insert(workload.qualified_name());
    }
    (releases.len() > 1).then(|| {
        let each = releases.iter().map(|(release, names)| format!("{release} ({})", listed(names, ", ")));
        let message = format!("the daemons come from different releases: {}", listed(each, " and "));
        version_skew(
            "releases".to_owned(),
            message,
            "Run them all from one release of the chart, and remove the others.",
            Vec::new(),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_releases_number_counts_as_a_pinned_image() {
        for (image, expected) in [
            ("mirror.test:5000/braid/multus:0.1.0", false),
            ("braid/multus:v0.1.0-arm64", false),
            ("braid/multus:nightly", false),
            ("mirror.test:5000/braid/multus", false),
            ("braid/multus@sha256:0123", false),
            ("braid/multus:0.0.9@sha256:0123", true),
            ("braid/multus:v0.2.0", true),
        ] {
            let (namespace, name, chart) = (String::new(), String::new(), Some("0.1.0".to_owned()));
            let workload =
                Workload { role: Role::Multus, namespace, name, image: image.into(), chart, stores_per_address: false };
            assert_eq!(pinned_image(&workload).is_some(), expected, "{image}");
        }
    }
}
