//! The DHCP client of RFC 2131.

pub(crate) mod frame;
pub(crate) mod machine;
pub(crate) mod reply;
pub(crate) mod request;
