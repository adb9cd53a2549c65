//! Notes of when the reconciler first found a record without its pod.
//!
//! A record that names no node is freed only after a grace period, and each pass is a new process. So the time is an
//! annotation on the pool, or on the reservation if there is no entry. Its key stands for the address and the holder,
//! so it never counts against a later holder. A node whose sandbox does have the address removes the note.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;

use super::ownership::digest;
use crate::protocol::Holder;

const PREFIX: &str = "absent.whereabouts.braid/";

/// The annotation's key.
pub fn key(address: IpAddr, holder: &Holder) -> String {
    format!("{PREFIX}{}", &digest(&format!("{address} {} {}", holder.id, holder.podref))[..16])
}

/// Whether an annotation with this key is a note.
pub fn is_note(key: &str) -> bool {
    key.starts_with(PREFIX)
}

/// The time in the holder's note, if there is one.
pub fn since(annotations: &BTreeMap<String, String>, address: IpAddr, holder: &Holder) -> Option<Timestamp> {
    annotations.keys().any(|key| is_note(key)).then(|| annotations.get(&key(address, holder))?.parse().ok())?
}
