//! Damaged input for the parsers' property tests. Random text would never get past a parser's first check, so each case
//! is a valid sample with a few changes.
//!
//! The cases are the same every time. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose more, and others.

mod json;

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};

pub use crate::json::{json, json_bytes};

/// Gives `parse` each case. It asserts what must hold, and says whether the input was accepted.
///
/// A panic is reported with the smallest input that causes it. A run in which nothing is accepted, or nothing refused,
/// has not reached the parser's checks, and fails too.
#[track_caller]
pub fn check<S: Strategy>(cases: S, parse: impl Fn(S::Value) -> bool) {
    let config = Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let verdicts = [Cell::new(0), Cell::new(0)];
    let outcome = TestRunner::new(contextualize_config(config)).run(&cases, |case| {
        verdicts[usize::from(parse(case))].update(|count| count + 1);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
    let [refused, accepted] = verdicts.map(Cell::into_inner);
    assert!(refused > 0 && accepted > 0, "{accepted} cases were accepted and {refused} refused");
}

/// One of the samples, with bytes changed, added, repeated or cut off.
pub fn bytes(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..8_u8, 0xf7..=0xff_u8];
    damaged(select(samples), byte)
}

/// One of the samples, with characters changed, added, repeated or cut off.
pub fn text(samples: &[&str]) -> impl Strategy<Value = String> + use<> {
    let samples: Vec<Vec<_>> = samples.iter().map(|sample| sample.chars().collect()).collect();
    damaged(select(samples), character()).prop_map(String::from_iter)
}

/// Those that mean something in a number, an address, a path, `CNI_ARGS` or a rule.
fn character() -> impl Strategy<Value = char> {
    select("019afAZ.:/-+,;=@%$\"'\\ \n\0é\u{2028}".chars().collect::<Vec<_>>())
}

fn damaged<T: Clone + std::fmt::Debug>(
    sample: impl Strategy<Value = Vec<T>>,
    item: impl Strategy<Value = T>,
) -> impl Strategy<Value = Vec<T>> {
    (sample, prop::collection::vec((any::<(u8, Index)>(), item), 1..4)).prop_map(|(mut sample, changes)| {
        changes.into_iter().for_each(|((kind, place), item)| damage(&mut sample, kind, place, item));
        sample
    })
}

fn damage<T: Clone>(items: &mut Vec<T>, kind: u8, place: Index, item: T) {
    let at = place.index(items.len() + 1);
    let next = items.len().min(at + 1);
    match kind % 8 {
        0..3 => drop(items.splice(at..next, [item])),
        3 | 4 => items.insert(at, item),
        5 => drop(items.drain(at..next)),
        6 => items.extend_from_within(at..),
        _ => items.truncate(at),
    }
}
