//! Changing nftables rules. They are read over netlink, as [`braid_netlink::NftTable`].

use std::path::Path;

use braid_cni::Result;
use braid_netlink::NftRule;
use serde_json::{Value, json};

use super::program;

const LONGEST_COMMENT: usize = 128;

pub(super) fn is_installed() -> bool {
    program::find("nft").is_some()
}

/// Runs commands as one transaction.
pub(crate) fn apply(commands: &[String]) -> Result<()> {
    if commands.is_empty() {
        return Ok(());
    }
    program::run("nft", &["-f", stdin_path()], &(commands.join("\n") + "\n"))?.success().map(drop)
}

/// The same in JSON, which unlike the text syntax can carry any name.
pub(super) fn apply_json(commands: &[Value]) -> Result<()> {
    if commands.is_empty() {
        return Ok(());
    }
    program::run("nft", &["-j", "-f", stdin_path()], &json!({"nftables": commands}).to_string())?.success().map(drop)
}

/// nft opens `/dev/stdin` even for `-`, and a node's `/dev` may lack it. Only under that name does it quote a faulty line.
fn stdin_path() -> &'static str {
    if Path::new("/dev/stdin").is_symlink() { "/dev/stdin" } else { "/proc/self/fd/0" }
}

/// `table` is a family and a name.
pub(crate) fn delete(table: &str, rule: &NftRule) -> String {
    format!("delete rule {table} {} handle {}", rule.chain, rule.handle)
}

/// Text as a comment can hold it. The syntax has no escape for a quote.
pub(crate) fn comment(text: &str) -> String {
    super::truncate(&text.replace('"', ""), LONGEST_COMMENT).to_owned()
}

/// The word for a family in rules and table names.
pub(crate) fn ip(ipv6: bool) -> &'static str {
    if ipv6 { "ip6" } else { "ip" }
}
