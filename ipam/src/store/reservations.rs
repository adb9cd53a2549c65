//! Requests on reservations.

use std::net::IpAddr;

use braid_cluster::{ApiError, Failure, Meta, Object, Query, Reservation, ReservationSpec};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::ipam_claim::attachment_key;
use super::ownership::{self, Ownership};
use super::{ApiClient, Store};
use crate::Error;
use crate::names::{reservation_name, reservation_readings};
use crate::protocol::{Holder, Reply, Version};

/// The annotation with the time of a repair. Writing it makes a new version, which a DEL in progress must read.
const REPAIRED: &str = "whereabouts.braid/repaired";

/// The requests on the reservation of one address.
pub(super) struct ReservationApi<'a> {
    api: &'a ApiClient,
    name: String,
}

impl Store {
    pub(super) fn reservation_of(&self, network_name: &str, address: IpAddr) -> ReservationApi<'_> {
        ReservationApi { api: &self.api, name: reservation_name(network_name, address) }
    }

    pub(super) fn small_objects(&self) -> Query<'_> {
        Query { small: true, ..Query::within(&self.api.namespace) }
    }

    /// Reads the reservation of an address.
    pub async fn reservation(&self, network_name: &str, address: IpAddr) -> Result<Option<Reservation>, Error> {
        self.reservation_of(network_name, address).read().await
    }

    /// Sets annotations of a reservation, or with `null` removes them, and says whether it was still at `version`.
    pub async fn annotate_reservation(
        &self,
        network_name: &str,
        address: IpAddr,
        version: &Version,
        changes: Value,
    ) -> Result<bool, Error> {
        let patch = json!({"metadata": {"annotations": changes}});
        Ok(self.reservation_of(network_name, address).patch(version, patch).await? != Reply::Refused)
    }

    /// Hands over the reservations that match a label selector, from one consistent listing.
    pub async fn each_reservation(
        &self,
        labels: Option<&str>,
        visit: impl FnMut(Object<ReservationSpec>),
    ) -> Result<(), Error> {
        match self.api.list::<Reservation, _>(Query { labels, ..self.small_objects() }, visit).await {
            Err(error) if error.failure == Failure::NotFound => Err(Error::NoCrds),
            listed => Ok(listed?),
        }
    }

    /// Braid's reservations that have a label with this value, under any `network_name`.
    ///
    /// To select by label the API server goes through every reservation. `from_cache` keeps that out of etcd.
    pub(crate) async fn owned(
        &self,
        label: &str,
        value: &str,
        from_cache: bool,
    ) -> Result<Vec<(IpAddr, Ownership, Meta)>, Error> {
        let (mut found, labels) = (Vec::new(), format!("{label}={value}"));
        let note = |Object { metadata, .. }: Object<IgnoredAny>| {
            let Some(owner) = Ownership::in_annotations(&metadata.annotations) else { return };
            let reading = reservation_readings(&metadata.name).find(|(scope, _)| *scope == owner.pool.network_name);
            found.extend(reading.map(|(_, address)| address).map(|address| (address, owner, metadata)));
        };
        self.api
            .list::<Reservation, _>(Query { labels: Some(&labels), from_cache, ..self.small_objects() }, note)
            .await?;
        Ok(found)
    }

    /// How many reservations the namespace has.
    pub(crate) async fn count_reservations(&self) -> Result<u64, Error> {
        let (api, one) = (self.api.of::<Reservation>(), ListParams::default().limit(1));
        let page = self.api.send("list reservations", api.list_metadata(&one)).await?;
        Ok(page.metadata.remaining_item_count.unwrap_or_default().unsigned_abs() + page.items.len() as u64)
    }
}

impl ReservationApi<'_> {
    pub(super) async fn read(&self) -> Result<Option<Reservation>, Error> {
        Ok(self.api.send(format!("read reservation {}", self.name), self.api.of().get_opt(&self.name)).await?)
    }

    pub(super) async fn create(&self, owner: &Ownership) -> Result<Reply, Error> {
        let labels = Some(owner.labels().into_iter().map(|(key, value)| (key.to_owned(), value)).collect());
        let annotations = Some(owner.annotations());
        self.post(ObjectMeta { labels, annotations, ..ObjectMeta::default() }, &owner.recorded().holder).await
    }

    pub(super) async fn create_bare(&self, holder: &Holder) -> Result<Reply, Error> {
        self.post(ObjectMeta::default(), holder).await
    }

    pub(super) async fn take(&self, version: &Version, owner: &Ownership) -> Result<Reply, Error> {
        let labels = owner.labels();
        let labels: Value = ownership::LABELS.into_iter().map(|key| (key, labels.get(key).cloned())).collect();
        let mut annotations = Value::from_iter(owner.annotations());
        annotations[ownership::LEFT_BY] = Value::Null;
        annotations[ownership::SUCCESSOR] = Value::Null;
        let patch =
            json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec(&owner.recorded().holder)});
        self.patch(version, patch).await
    }

    /// The guard is the owner's annotation, which has the IPAMClaim's UID, the pool and the mode, and nothing of a pod.
    pub(super) async fn attach(&self, attachment: &Ownership) -> Result<Reply, Error> {
        let path = |field: &str, key: &str| format!("/metadata/{field}/{}", key.replace('/', "~1"));
        let node = ownership::digest(&attachment.node);
        let annotations = attachment.annotations().into_iter().map(|(key, value)| {
            json!({"op": if key == ownership::OWNER { "test" } else { "add" }, "path": path("annotations", &key), "value": value})
        });
        // A reservation with no attachment has no such label, and removing what is absent fails the patch.
        let label = path("labels", ownership::NODE);
        let has_another = attachment.joins_another.then(|| json!({"op": "remove", "path": label}));
        let no_successor = json!({"op": "test", "path": path("annotations", ownership::SUCCESSOR), "value": null});
        let patch = annotations
            .chain(has_another)
            .chain([no_successor, json!({"op": "add", "path": label, "value": node})])
            .collect();
        let (api, options) = (self.api.of::<Reservation>(), PatchParams::default());
        let call = async {
            let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
            api.patch_metadata(&self.name, &options, &patch).await
        };
        match self.api.send(format!("update reservation {}", self.name), call).await {
            Err(error) if error.failure == Failure::Invalid => Ok(Reply::Refused),
            written => guarded(written.map(|written| Reply::Written(ownership::version_of(&written.metadata)))),
        }
    }

    /// `read` is the reservation at that version. The node's label passes to an attachment that stays.
    pub(super) async fn detach(&self, version: &Version, read: &ObjectMeta, leaver: &Holder) -> Result<Reply, Error> {
        let owner = Ownership::of(read);
        let mut all = owner.iter().zip(&read.annotations).flat_map(|(owner, stored)| owner.attachments(stored));
        let node = all.find(|other| !other.holder.is(leaver)).map(|other| ownership::digest(&other.node));
        let metadata = json!({"labels": {ownership::NODE: node}, "annotations": {attachment_key(leaver): null}});
        self.patch(version, json!({"metadata": metadata})).await
    }

    pub(super) async fn name_successor(&self, version: &Version, successor: &Ownership) -> Result<Reply, Error> {
        let text = json!(successor).to_string();
        self.patch(version, json!({"metadata": {"annotations": {ownership::SUCCESSOR: text}}})).await
    }

    /// `read` is the reservation at that version, or before the detaching that made it.
    pub(super) async fn hand_over(&self, version: &Version, read: &ObjectMeta) -> Result<Reply, Error> {
        match Ownership::of(read).and_then(|owner| owner.successor) {
            Some(successor) => self.take(version, &successor).await,
            None => Ok(Reply::Refused),
        }
    }

    pub(super) async fn touch(&self, version: &Version) -> Result<Reply, Error> {
        self.patch(version, json!({"metadata": {"annotations": {REPAIRED: Timestamp::now()}}})).await
    }

    /// The sandbox's label stays, so that a repeated DEL can find the reservation if the heir has gone meanwhile.
    pub(super) async fn leave(&self, version: &Version, leaver: &Holder, heir: &Holder) -> Result<Reply, Error> {
        let labels = ownership::LABELS.into_iter().filter(|key| *key != ownership::SANDBOX);
        let labels: Value = labels.map(|key| (key, ())).collect();
        let annotations = json!({ownership::OWNER: null, ownership::CLAIMED: null, ownership::LEFT_BY: leaver.id});
        self.patch(version, json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec(heir)}))
            .await
    }

    pub(super) async fn delete(&self, Version { uid, resource_version }: &Version) -> Result<Reply, Error> {
        let guard = Preconditions { uid: Some(uid.clone()), resource_version: Some(resource_version.clone()) };
        let (api, options) = (self.api.of::<Reservation>(), DeleteParams::default().preconditions(guard));
        let deleted =
            self.api.send(format!("delete reservation {}", self.name), api.delete(&self.name, &options)).await;
        guarded(deleted.map(|_| Reply::Done))
    }

    async fn post(&self, metadata: ObjectMeta, holder: &Holder) -> Result<Reply, Error> {
        let object =
            Reservation { metadata: ObjectMeta { name: Some(self.name.clone()), ..metadata }, spec: spec(holder) };
        let (api, options) = (self.api.of(), PostParams::default());
        match self.api.send(format!("create reservation {}", self.name), api.create(&options, &object)).await {
            Err(error) if error.failure == Failure::AlreadyExists => Ok(Reply::Refused),
            Err(error) if error.failure == Failure::NotFound => Err(Error::NoCrds),
            created => Ok(Reply::Written(ownership::version_of(&created?.metadata))),
        }
    }

    /// The UID is part of the guard because a restore of etcd makes resource versions come round again.
    async fn patch(&self, version: &Version, mut patch: Value) -> Result<Reply, Error> {
        patch["metadata"]["resourceVersion"] = version.resource_version.as_str().into();
        patch["metadata"]["uid"] = version.uid.as_str().into();
        let (api, patch, options) = (self.api.of::<Reservation>(), Patch::Merge(patch), PatchParams::default());
        let call = api.patch_metadata(&self.name, &options, &patch);
        let written = self.api.send(format!("update reservation {}", self.name), call).await;
        guarded(written.map(|written| Reply::Written(ownership::version_of(&written.metadata))))
    }
}

fn spec(holder: &Holder) -> ReservationSpec {
    ReservationSpec { podref: holder.podref.clone(), ifname: holder.ifname.clone(), containerid: holder.id.clone() }
}

/// Tells a refusal to take the reservation that was `read` from other failures, if another node than `ours` has it.
pub(super) fn explain_refusal(error: Error, read: &ObjectMeta, ours: &str) -> Error {
    let users = Ownership::of(read).into_iter().zip(&read.annotations).flat_map(|(owner, all)| owner.users(all));
    match (error, users.map(|user| user.node).find(|node| !node.is_empty() && node != ours)) {
        (Error::Api(refusal), Some(node)) if refusal.failure == Failure::Forbidden => {
            Error::OfOtherNode { node, refusal }
        }
        (error, _) => error,
    }
}

fn guarded(answer: Result<Reply, ApiError>) -> Result<Reply, Error> {
    match answer {
        Err(error) if matches!(error.failure, Failure::Conflict | Failure::NotFound) => Ok(Reply::Refused),
        other => Ok(other?),
    }
}
