//! Which of the node's links each attachment stands on. This is the evidence that a missing interface went with its
//! parent, and was not removed on purpose.
//!
//! It is kept in the attachment's cached result, which the DEL of any release, and of upstream, removes.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use braid_cni::Result;
use braid_cni::runtime::Cache;
use braid_host::sandbox::SandboxIdentity;
use braid_netlink::{Link, LinkEvent};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::delegate::Delegate;

const KEY: &str = "parent";

/// One attachment's link and its parent. It is stored on disk: keys may be added, but never changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ParentRecord {
    #[serde(rename = "containerID")]
    pub(crate) container_id: String,
    pub(crate) ifname: String,
    /// The ID by which the node knows the pod's namespace. The kernel's notifications of its links carry it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) nsid: Option<i32>,
    /// The link's index in the pod.
    pub(crate) index: u32,
    pub(crate) mac: String,
    /// The kernel does not give the index of a deleted link to its successor.
    pub(crate) parent_index: u32,
    /// The name of the link that a repair waits for: the parent, or the one that carries it if `vlanId` made the parent.
    pub(crate) master: String,
    /// Whether its network has `nodeAccess`.
    #[serde(default)]
    pub(crate) node_access: bool,
    pub(crate) state: State,
    /// For a sandbox whose own record lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) sandbox: Option<SandboxIdentity>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum State {
    Attached,
    /// The link was renamed, or made a port of a bridge or a bond, as KubeVirt does.
    TakenOver,
    /// The link went with its parent.
    Broken,
    /// As `Broken`, and a link of its name in the pod is what an unfinished repair left.
    Repairing,
}

impl ParentRecord {
    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.state, State::Broken | State::Repairing)
    }

    /// Whether the event may mean that the record is out of date.
    pub(crate) fn is_affected_by(&self, event: &LinkEvent) -> bool {
        let is_own = |nsid: &Option<i32>, link: &Link| {
            link.index == self.index && self.nsid.is_none_or(|own| *nsid == Some(own))
        };
        match event {
            LinkEvent::Overflow => true,
            LinkEvent::Removed { nsid, link } => is_own(nsid, link),
            LinkEvent::Changed { nsid, link } => {
                let is_taken = link.name != self.ifname || link.controller.is_some();
                is_own(nsid, link) && is_taken != (self.state == State::TakenOver)
            }
        }
    }
}

pub(crate) fn get(cache: &Cache, delegate: &Delegate) -> Option<ParentRecord> {
    decode(&cache.extension(&delegate.network.name, &delegate.attachment))
}

pub(crate) fn set(cache: &Cache, delegate: &Delegate, parent: Option<&ParentRecord>) -> Result<()> {
    let extension = parent.map_or(Value::Null, |parent| json!({KEY: parent}));
    cache.set_extension(&delegate.network.name, &delegate.attachment, extension)
}

/// A damaged record is no evidence.
fn decode(extension: &Value) -> Option<ParentRecord> {
    ParentRecord::deserialize(extension.get(KEY)?).ok()
}

/// The records of the whole node, by file.
#[derive(Default)]
pub(crate) struct ParentIndex(HashMap<PathBuf, (FileVersion, Option<ParentRecord>)>);

/// The inode, the size and the time of the last change.
type FileVersion = (u64, u64, i64, i64);

impl ParentIndex {
    /// Reads the files that are new or have changed.
    pub(crate) fn refresh(&mut self, cache: &Cache) -> Result<()> {
        let files = cache.files()?;
        let mut earlier = std::mem::take(&mut self.0);
        for path in files {
            let Ok(file) = path.metadata() else { continue };
            let version = (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
            let unchanged = earlier.remove(&path).filter(|(known, _)| *known == version);
            let entry = unchanged.unwrap_or_else(|| (version, decode(&Cache::extension_in(&path))));
            self.0.insert(path, entry);
        }
        Ok(())
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &ParentRecord> {
        self.0.values().flat_map(|(_, parent)| parent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_format_stays_as_it_is() {
        for (text, state) in [
            ("attached", State::Attached),
            ("takenOver", State::TakenOver),
            ("broken", State::Broken),
            ("repairing", State::Repairing),
        ] {
            let stored = json!({"containerID": "c", "ifname": "net1", "nsid": 9, "index": 3, "mac": "02:00:00:00:00:01",
                "parentIndex": 7, "master": "eth1", "nodeAccess": true, "state": text});
            let record: ParentRecord = serde_json::from_value(stored.clone()).unwrap();
            assert_eq!((record.state, json!(record)), (state, stored));
        }
    }
}
