//! The controller's copies.

use super::*;
use crate::protocol::mirror::{is_covered, wanted_entry};

#[test]
fn the_controller_copies_mirrored_reservations_and_changes_no_entry_of_another_holders() {
    let holder = us();
    for (mode, found, expected) in [
        (Some(Mirrored), None, copy(us())),
        (Some(Mirrored), copy(stranger()), copy(us())),
        (Some(Mirrored), entry(us()), copy(us())),
        (Some(Mirrored), entry(namesake()), entry(namesake())),
        (Some(Pool), None, None),
        (Some(Pool), copy(us()), copy(us())),
        (Some(Pool), copy(namesake()), None),
        (None, copy(us()), None),
        (None, entry(us()), entry(us())),
    ] {
        assert_eq!(wanted_entry(mode.map(|mode| (&holder, mode)), found.as_ref()), expected, "{mode:?} {found:?}");
    }
}

#[test]
fn an_entry_is_covered_if_it_is_a_copy_or_has_a_namesakes_reservation_that_is_not_mirrored() {
    let holder = us();
    for (mode, found, expected) in [
        (None, copy(us()), true),
        (None, entry(us()), false),
        (Some(Pool), entry(namesake()), true),
        (Some(Pool), entry(stranger()), false),
        (Some(Mirrored), entry(us()), false),
    ] {
        assert_eq!(
            is_covered(mode.map(|mode| (&holder, mode)), found.as_ref().unwrap()),
            expected,
            "{mode:?} {found:?}"
        );
    }
}
