//! What the controller writes to a pool, and when it may tell nodes that the pool is mirrored.
//!
//! The controller's view of the reservations can be old, and it can die at any moment. So it marks its entries as copies,
//! which hold nothing, and it never changes an entry that somebody else wrote. Its write is guarded by the version of the
//! whole pool.

use super::{Entry, Holder, Mode};

/// The entry that an address should have, given the holder and the mode of its reservation.
pub fn wanted_entry(reservation: Option<(&Holder, Mode)>, entry: Option<&Entry>) -> Option<Entry> {
    match (reservation, entry) {
        (Some((holder, Mode::Mirrored)), _) if entry.is_none_or(|entry| entry.is_copy || entry.holder == *holder) => {
            Some(Entry { holder: holder.clone(), is_copy: true })
        }
        // A node that fell back has found the copy to be right, and counts on it.
        (Some((holder, _)), Some(entry)) if entry.holder.is(holder) => Some(entry.clone()),
        _ => entry.filter(|entry| !entry.is_copy).cloned(),
    }
}

/// Whether a node that looks only at the reservation would respect the entry. A pool is mirrored only while this holds
/// for all of its entries, and for those of the pools that overlap it.
///
/// A mirrored reservation covers only a copy, because its holder's DEL does not look for an heir's entry.
pub fn is_covered(reservation: Option<(&Holder, Mode)>, entry: &Entry) -> bool {
    entry.is_copy
        || reservation.is_some_and(|(holder, mode)| mode != Mode::Mirrored && holder.is_namesake(&entry.holder))
}
