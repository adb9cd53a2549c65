//! Firewall rules, through the node's `iptables-restore` or `nft`.
//!
//! The node's own programs are used because only they know which of the kernel's two rule sets its `iptables`
//! writes to. Each call changes a rule set in one transaction.

pub(crate) mod iptables;
pub(crate) mod masquerade;
pub(crate) mod nft;
mod program;
pub(crate) mod spoof;

use braid_cni::{Code, Result};
use braid_netconf::netfilter::Backend;

/// Does `work` on the chosen back end. Without a choice that is iptables, unless only nftables works here.
/// The node is probed only after a failure, which spares the usual call a process.
pub(crate) fn with_backend(choice: Option<Backend>, work: impl Fn(Backend) -> Result<()>) -> Result<()> {
    match work(choice.unwrap_or(Backend::Iptables)) {
        // A timeout says that iptables is busy, not that it is missing.
        Err(error) if error.code == Code::TRY_AGAIN => Err(error),
        Err(_) if choice.is_none() && nft::is_installed() && iptables::Table::nat(false).works() == Ok(false) => {
            work(Backend::Nftables)
        }
        outcome => outcome,
    }
}

/// The start of `text`, at most `limit` bytes of it.
pub(crate) fn truncate(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
