//! The reservations that are marked as this node's.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::runtime::watcher::Event;

use crate::marks::{self, Marks};
use crate::names::reservation_readings;
use crate::protocol::Holder;
use crate::store::ReservationEvent;
use crate::{Allocator, Error};

pub(super) type Marked = (IpAddr, Marks);

/// As the agent's watch has shown them.
pub(super) struct Own {
    label: String,
    by_name: HashMap<String, Marked>,
    /// Those that have been deleted or given to another holder since they were last asked for.
    losses: Vec<Marked>,
}

impl Own {
    pub(super) fn of(node: &str) -> Self {
        Self { label: marks::digest(node), by_name: HashMap::new(), losses: Vec::new() }
    }

    /// Says whether the event is a loss.
    pub(super) fn observe(&mut self, event: &ReservationEvent) -> bool {
        let (metadata, exists) = match event {
            Event::Init => {
                self.by_name.clear();
                return false;
            }
            Event::InitDone => return false,
            Event::InitApply(object) | Event::Apply(object) => (&object.metadata, true),
            Event::Delete(object) => (&object.metadata, false),
        };
        let name = metadata.name.as_deref().unwrap_or_default();
        let is_ours = metadata.labels.as_ref().and_then(|labels| labels.get(marks::NODE)) == Some(&self.label);
        let now = if exists && is_ours { marked(metadata) } else { None };
        let lost =
            self.by_name.remove(name).filter(|(_, was)| now.as_ref().is_none_or(|(_, is)| is.holder != was.holder));
        self.by_name.extend(now.map(|now| (name.to_owned(), now)));
        lost.map(|lost| self.losses.push(lost)).is_some()
    }

    pub(super) fn reservations(&self) -> Vec<Marked> {
        self.by_name.values().cloned().collect()
    }

    /// For addresses that have been released. The watch may be slow to say so.
    pub(super) fn forget(&mut self, holder: &Holder, released: &[IpAddr]) {
        self.by_name.retain(|_, (address, marks)| marks.holder != *holder || !released.contains(address));
    }

    pub(super) fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    pub(super) fn take_losses(&mut self) -> Vec<Marked> {
        std::mem::take(&mut self.losses)
    }
}

/// As the API server has them now.
pub(super) async fn list(allocator: &Allocator) -> Result<Vec<Marked>, Error> {
    let (selector, mut own) = (format!("{}={}", marks::NODE, marks::digest(&allocator.node)), Vec::new());
    allocator.store.each_reservation(&selector, |metadata| own.extend(marked(&metadata))).await?;
    Ok(own)
}

fn marked(metadata: &ObjectMeta) -> Option<Marked> {
    let marks = Marks::of(metadata)?;
    let (_, address) =
        reservation_readings(metadata.name.as_ref()?).find(|(scope, _)| *scope == marks.pool.network_name)?;
    Some((address, marks))
}
