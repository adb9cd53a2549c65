//! What a node believes to be free in one pool. It only steers the choice of an address: the guarded writes decide.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::Range;
use crate::address_set::{AddressSet, address};

/// How long after the last sign of it a node takes it that other nodes are choosing too.
const CONTENTION: Duration = Duration::from_secs(1);
/// Among how many of the lowest free addresses a node then chooses at random.
const SPREAD: u128 = 4096;
/// How long a claim or a release is laid over a hint or a listing that may not show it yet.
pub(super) const NOTE_LIFETIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct FreeSpace {
    /// By the last hint or listing, and what has happened here since.
    taken: AddressSet,
    /// By the pools' entries, when they were last read.
    entries: AddressSet,
    /// By this node's records. These are never offered, whatever the store says.
    pub(super) own: AddressSet,
    /// ADDs of this process are claiming these.
    picked: AddressSet,
    /// Recent claims, refusals and releases, and whether each left its address taken.
    notes: VecDeque<(Instant, IpAddr, bool)>,
    /// When this node was last in the way of others.
    contended: Option<Instant>,
}

impl FreeSpace {
    /// Starts again from a hint or a listing that may lack what happened from `since` on.
    pub(super) fn replace(&mut self, taken: AddressSet, since: Instant) {
        self.taken = taken;
        for &(_, address, is_taken) in self.notes.iter().filter(|(at, ..)| *at >= since) {
            if is_taken { self.taken.insert(address) } else { self.taken.remove(address) }
        }
    }

    /// An entry that has gone tells of another node's release.
    pub(super) fn replace_entries(&mut self, entries: AddressSet) {
        let mut gone = std::mem::replace(&mut self.entries, entries);
        gone.remove_all(&self.entries);
        self.taken.remove_all(&gone);
    }

    /// Chooses a free address that is not in `avoid`, and keeps other ADDs off it until [`Self::unpick`].
    ///
    /// It is the lowest, unless nodes are getting in each other's way. That lasts for as long as a burst does.
    pub(super) fn pick(&mut self, range: &Range, avoid: &[&AddressSet], in_burst: bool) -> Option<IpAddr> {
        let taken: Vec<_> =
            [&self.taken, &self.entries, &self.own, &self.picked].iter().chain(avoid).copied().collect();
        let is_contended = self.is_contended();
        if is_contended && in_burst {
            self.contended = Some(Instant::now());
        }
        let (mut room, mut runs) = (if is_contended { SPREAD } else { 1 }, Vec::new());
        for (first, last) in range.free_runs(&taken) {
            let length = (last - first).saturating_add(1).min(room);
            runs.push((first, length));
            room -= length;
            if room == 0 {
                break;
            }
        }
        let mut position = fastrand::u128(..runs.iter().map(|(_, length)| length).sum::<u128>().max(1));
        let chosen = runs.into_iter().find_map(|(first, length)| {
            let found = (position < length).then(|| address(first + position));
            position = position.saturating_sub(length);
            found
        })?;
        self.picked.insert(chosen);
        Some(chosen)
    }

    /// For an address that must be tried whatever is believed of it. False if this node has it, or is claiming it.
    pub(super) fn pick_exactly(&mut self, address: IpAddr) -> bool {
        let is_ours = self.own.contains(address) || self.picked.contains(address);
        if !is_ours {
            self.picked.insert(address);
        }
        !is_ours
    }

    pub(super) fn unpick(&mut self, address: IpAddr) {
        self.picked.remove(address);
    }

    pub(super) fn note_claim(&mut self, address: IpAddr, won: bool) {
        self.note(address, true);
        if won {
            self.own.insert(address);
        }
    }

    pub(super) fn note_contention(&mut self) {
        self.contended = Some(Instant::now());
    }

    /// A parked address, or one that has passed to another holder, is not `freed`.
    pub(super) fn note_release(&mut self, address: IpAddr, freed: bool) {
        self.own.remove(address);
        if freed {
            self.entries.remove(address);
            self.note(address, false);
        }
    }

    /// Whether a claim has been answered just now.
    pub(super) fn is_active(&self) -> bool {
        self.notes.back().is_some_and(|(at, ..)| at.elapsed() < CONTENTION)
    }

    /// How many of the range's addresses are believed to be held.
    pub(super) fn used(&self, range: &Range) -> u128 {
        range.count_held([&self.taken, &self.entries, &self.own])
    }

    fn note(&mut self, address: IpAddr, is_taken: bool) {
        if is_taken {
            self.taken.insert(address)
        } else {
            self.taken.remove(address)
        }
        let expired = self.notes.partition_point(|(at, ..)| at.elapsed() > NOTE_LIFETIME * 10);
        self.notes.drain(..expired);
        self.notes.push_back((Instant::now(), address, is_taken));
    }

    fn is_contended(&self) -> bool {
        self.contended.is_some_and(|at| at.elapsed() < CONTENTION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    fn range() -> Range {
        Range::whole("10.0.0.0/24".parse().unwrap()).unwrap()
    }

    #[test]
    fn a_hint_that_is_behind_neither_hides_a_release_nor_offers_an_address_of_this_node() {
        let (mut space, before) = (FreeSpace::default(), Instant::now());
        space.note_claim(at(1), true);
        space.note_release(at(3), true);
        space.replace([at(2), at(3)].into_iter().collect(), before);
        assert_eq!([(); 2].map(|()| space.pick(&range(), &[], true)), [Some(at(3)), Some(at(4))]);
        space.replace(AddressSet::default(), Instant::now());
        assert_eq!(space.pick(&range(), &[], true), Some(at(2)));
    }

    #[test]
    fn a_contended_node_spreads_its_choices_and_still_finds_every_free_address() {
        let mut space = FreeSpace::default();
        space.replace((1..=254).step_by(2).map(at).collect(), Instant::now());
        assert_eq!(space.pick(&range(), &[], false), Some(at(2)));
        space.note_contention();
        let mut picks = Vec::from_iter(std::iter::from_fn(|| space.pick(&range(), &[], true)));
        assert!(!picks.is_sorted());
        picks.sort();
        assert_eq!(picks, Vec::from_iter((4..=254).step_by(2).map(at)));
    }
}
