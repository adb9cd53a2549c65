//! The DHCP client of RFC 2131 as functions of plain data: nothing here reads a clock or touches a socket.

pub(crate) mod frame;
pub(crate) mod machine;
pub(crate) mod reply;
pub(crate) mod request;

/// The hardware address of an Ethernet interface.
pub(crate) type Mac = [u8; 6];
