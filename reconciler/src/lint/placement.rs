//! What tells pods apart, beside their annotations.

use std::ops::Range;

/// KubeVirt's annotation with the name of a pod's virtual machine.
pub const MACHINE: &str = "kubevirt.io/domain";

#[derive(Default)]
pub struct Placement {
    pub replicas: Replicas,
    pub controller: Controller,
    /// Empty if it is not known.
    pub node: String,
    /// The virtual machine that it runs. While that migrates, two pods have its MAC.
    pub machine: Option<String>,
}

/// How many pods a pod or a template stands for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Replicas {
    #[default]
    One,
    OnEachNode,
    Several,
}

#[derive(Default)]
pub enum Controller {
    StatefulSet {
        name: String,
        ordinals: Range<u64>,
    },
    /// None, or one that makes no StatefulSet.
    Other,
    /// Somebody's custom resource, which may make a StatefulSet.
    #[default]
    Unknown,
}

impl Controller {
    /// That of the pod `name`, which `stateful_set` owns if any does.
    pub fn of_pod(name: &str, stateful_set: Option<&str>) -> Self {
        let ordinal = name.rsplit_once('-').and_then(|(_, number)| number.parse::<u32>().ok()).map(u64::from);
        match stateful_set.zip(ordinal) {
            Some((set, ordinal)) => Self::StatefulSet { name: set.to_owned(), ordinals: ordinal..ordinal + 1 },
            None => Self::Other,
        }
    }
}
