//! Links, addresses, routes and network namespaces, behind a blocking interface.
//!
//! Open one [`Netlink`] for each namespace and pass it around: a netlink socket stays bound to the namespace in
//! which it was made, whichever thread uses it.
//!
//! ```no_run
//! # fn main() -> braid_netlink::Result<()> {
//! let pod = braid_netlink::Namespace::open("/run/netns/pod")?.netlink()?;
//! let link = pod.link("net1")?;
//! pod.set_up(&link)?;
//! # Ok(())
//! # }
//! ```
//!
//! Messages come from rtnetlink's builders, but not through its asynchronous connection. The kernel answers a
//! routing request before `send` returns, so there is nothing to await, and a plugin that lives for milliseconds
//! should not start a runtime. Calls may still wait for the kernel's locks: use `spawn_blocking` under tokio.

mod address;
mod attribute;
mod bridge;
mod conntrack;
mod error;
mod kind;
mod link;
mod monitor;
mod namespace;
mod neighbour;
mod nftables;
mod route;
mod rule;
mod socket;
mod traffic;

pub use address::Address;
pub use braid_cni::Mac;
pub use bridge::PortVlan;
pub use conntrack::delete_udp_flows;
pub use error::{Error, Result};
pub use kind::{Bond, IpVlanMode, LinkKind, MacVlanMode};
pub use link::{Link, NewLink, SHARED_LINK_GROUP, Setting};
pub use monitor::{LinkEvent, LinkMonitor};
pub use namespace::Namespace;
pub use neighbour::Neighbour;
pub use nftables::{NftFamily, NftRule, NftTable};
pub use route::{MAIN_TABLE, Route, Scope};
pub use rule::Rule;
pub use socket::Netlink;
pub use traffic::TokenBucket;
