//! Address allocation. Each part has a real API server of its own, and each measurement a namespace there, with a
//! NetworkAttachmentDefinition and Braid's controller. A time runs from the plugin's start to its exit.

pub(crate) mod beside;
pub(crate) mod bursts;
pub(crate) mod full_range;
pub(crate) mod ipam_claims;
pub(crate) mod large;
pub(crate) mod load;
pub(crate) mod probes;
pub(crate) mod single;
mod site;
mod traffic;
pub(crate) mod watches;

pub(crate) use self::site::start_agent;
