//! The reconciler's repairs.

use super::*;

#[test]
fn a_missing_record_is_written_and_is_removed_again_if_the_other_has_changed() {
    let (create, touch) =
        (|| written(Request::CreateBareReservation), || written(Request::TouchReservation(version(1))));
    let (ours, add) = (|| read(reserved(us(), Pool)), || swap(None, us()));
    let add_entry_for = |number| Repair::ReadReservation(version(number));
    for (repair, exchanges, is_repaired) in [
        (Repair::AddReservation, vec![create(), swap(us(), us())], true),
        (Repair::AddReservation, vec![create(), refused(swap(us(), us())), delete(2)], false),
        (Repair::AddReservation, vec![refused(create())], false),
        (add_entry_for(1), vec![ours(), add(), touch()], true),
        (add_entry_for(1), vec![ours(), add(), refused(touch()), swap(us(), None)], false),
        (add_entry_for(1), vec![ours(), refused(add())], false),
        (add_entry_for(0), vec![ours()], false),
    ] {
        assert_eq!(play(repair, &requester(Pool), &exchanges), Break(is_repaired), "{exchanges:?}");
    }
}
