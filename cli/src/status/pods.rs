//! How the pods fare on their extra networks, by the rules of `pod` and `doctor`.

use std::collections::HashSet;

use crate::error::{Result, permitted};
use crate::interface_faults::{Kind, PodEvents};
use crate::networks::Definitions;
use crate::output::{Severity, abridged, remark};
use crate::pods::{Attachment, Pod, UNFINISHED};
use crate::session::Session;

pub(super) struct Pods {
    pub(super) all: Vec<Pod>,
    events: PodEvents,
}

impl Pods {
    /// `None` means all namespaces.
    pub(super) async fn load(session: &Session, namespace: Option<&str>) -> Result<Self> {
        let keep = |pod: braid_cluster::Pod| {
            Some(Pod::from(pod)).filter(|pod| pod.has_to_do_with_extra_networks() && !pod.is_terminating())
        };
        let (all, events) =
            tokio::join!(session.list(namespace, UNFINISHED, keep), PodEvents::load(session, namespace, None));
        let all = all?;
        let mut events = permitted(events)?.unwrap_or_else(|| {
            remark(Severity::Warning, "you may not list events, so a pod that has lost its address looks well");
            PodEvents::default()
        });
        events.forget_ended_duplicates(session).await?;
        Ok(Self { all, events })
    }

    /// Whether the pod runs, and this attachment is missing, broken or degraded.
    pub(super) fn is_faulty(&self, pod: &Pod, attachment: &Attachment<'_>, definitions: &Definitions) -> bool {
        let Some(got) = attachment.got else { return pod.lacks(attachment, definitions) };
        let faults = self.events.interface_faults(pod);
        faults.iter().any(|fault| fault.interface == got.interface && fault.kind != Kind::LeaseExpiring)
    }

    /// A pod that is merely starting is none.
    pub(super) fn problems(&self, definitions: &Definitions) -> Vec<String> {
        let failed = self.events.failures.iter().filter(|failure| failure.prevents_start());
        let failed: HashSet<_> = failed.map(|failure| failure.pod_uid.as_str()).collect();
        let is_stuck = |pod: &Pod| {
            !pod.has_sandbox()
                && (failed.contains(pod.uid()) || pod.static_uid().is_some_and(|uid| failed.contains(uid)))
        };
        let is_faulty = |pod: &Pod| pod.attachments().iter().any(|each| self.is_faulty(pod, each, definitions));
        let problem = |text: &str, applies: &dyn Fn(&Pod) -> bool| {
            let names: Vec<_> = self.all.iter().filter(|pod| applies(pod)).map(Pod::qualified_name).collect();
            (!names.is_empty()).then(|| format!("{text}: {}", abridged(names, ", ")))
        };
        let faulty = problem("pods with a network that is missing, broken or degraded", &is_faulty);
        faulty.into_iter().chain(problem("pods with extra networks that cannot start", &is_stuck)).collect()
    }
}
