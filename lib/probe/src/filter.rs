//! Classic BPF, which keeps a packet socket from being handed the pod's own traffic.

use nix::libc;
use socket2::SockFilter;

pub const LOAD_WORD: u16 = 0x20;
pub const LOAD_HALF: u16 = 0x28;
pub const LOAD_BYTE: u16 = 0x30;
/// Its operand is how many bytes of the frame to pass. With none, the frame is dropped.
pub const ACCEPT: u16 = 6;

pub fn op(code: u16, operand: u32) -> SockFilter {
    SockFilter::new(code, 0, 0, operand)
}

pub fn if_equal(value: u32, skip: u8, else_skip: u8) -> SockFilter {
    SockFilter::new(0x15, skip, else_skip, value)
}

/// Runs `program` on the frames that are on their way in, unless they belong to a VLAN on top of the link.
pub fn inbound_filter(program: impl IntoIterator<Item = SockFilter>) -> Vec<SockFilter> {
    let if_any_bit = |bits, skip, else_skip| SockFilter::new(0x45, skip, else_skip, bits);
    let ancillary = |field: i32| op(LOAD_WORD, (libc::SKF_AD_OFF + field).cast_unsigned());
    let checks = [
        ancillary(libc::SKF_AD_PKTTYPE),
        if_equal(libc::PACKET_OUTGOING.into(), 4, 0),
        ancillary(libc::SKF_AD_VLAN_TAG_PRESENT),
        if_equal(0, 3, 0),
        ancillary(libc::SKF_AD_VLAN_TAG),
        if_any_bit(0xfff, 0, 1),
        op(ACCEPT, 0),
    ];
    checks.into_iter().chain(program).collect()
}
