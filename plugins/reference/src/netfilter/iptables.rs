//! Changing iptables rules: read the chains concerned, plan the difference, apply it in one `iptables-restore`.
//!
//! Rules are text as `iptables -S` prints it, which is how they are recognised. A whole table is never listed,
//! since kube-proxy may keep a hundred thousand rules in it.

use std::collections::{BTreeMap, BTreeSet};

use braid_cni::{Call, Result};
use braid_netlink::{NftFamily, NftRule, NftTable};

use super::program;
use crate::owners;

const LONGEST_COMMENT: usize = 255;
/// The exit status for a chain or rule that does not exist.
const ABSENT: i32 = 1;

#[derive(Clone, Copy)]
pub(crate) struct Table {
    ipv6: bool,
    name: &'static str,
}

/// The rules of the chains that were asked for and exist.
type Listing = BTreeMap<String, Vec<String>>;

/// A transaction being planned against a listing.
#[derive(Debug, Default)]
pub(crate) struct Edit {
    listing: Listing,
    commands: Vec<String>,
}

impl Table {
    pub(crate) fn nat(ipv6: bool) -> Self {
        Self { ipv6, name: "nat" }
    }

    pub(crate) fn filter(ipv6: bool) -> Self {
        Self { ipv6, name: "filter" }
    }

    pub(super) fn works(self) -> Result<bool> {
        Ok(program::find(self.program()).is_some() && self.list("OUTPUT")?.code == 0)
    }

    /// Without its program a table seems empty, and a DEL would report rules as removed that ADD, with another `PATH`,
    /// did put there. The kernel can say so itself, unless the node uses legacy iptables.
    pub(crate) fn require_program_for(self, is_ours: impl Fn(&NftRule) -> bool) -> Result<()> {
        let family = if self.ipv6 { NftFamily::Ip6 } else { NftFamily::Ip };
        if program::find(self.program()).is_none() && NftTable::read(family, self.name)?.rules.iter().any(is_ours) {
            return Err(program::not_installed(self.program(), "it is needed to remove the pod's rules"));
        }
        Ok(())
    }

    /// The rules of a chain, or `None` if it does not exist. None can where the table cannot be used at all.
    pub(crate) fn chain(self, chain: &str) -> Result<Option<Vec<String>>> {
        if program::find(self.program()).is_none() {
            return Ok(None);
        }
        let output = self.list(chain)?;
        if output.code == ABSENT || (output.code != 0 && !self.works()?) {
            return Ok(None);
        }
        Ok(parse(&output.success()?).remove(chain))
    }

    /// Reads `chains`, and applies what `plan` makes of them.
    pub(crate) fn edit(self, chains: &[&str], plan: impl FnOnce(&mut Edit)) -> Result<()> {
        // Without the lock, two first pods would both find a shared rule missing.
        let _lock = owners::lock(self.program())?;
        let mut edit = Edit { listing: self.read(chains)?, commands: Vec::new() };
        plan(&mut edit);
        if edit.commands.is_empty() { Ok(()) } else { self.restore(&edit.commands)?.success().map(drop) }
    }

    /// Removes a chain and the rules of `entry` that jump to it.
    pub(crate) fn remove_chain(self, chain: &str, entry: &str) -> Result<()> {
        self.require_program_for(|rule| rule.chain == chain)?;
        if self.chain(chain)?.is_none() {
            return Ok(());
        }
        self.edit(&[entry], |edit| {
            edit.reset_chain(chain, entry);
            edit.commands.push(format!("-X {chain}"));
        })
    }

    /// Whether each rule is in its chain. iptables compares them, so any spelling of a rule will do.
    pub(crate) fn has_all(self, rules: &[(&str, String)]) -> Result<bool> {
        let checks: Vec<_> = rules.iter().map(|(chain, rule)| format!("-C {chain} {rule}")).collect();
        Ok(self.restore(&checks)?.code == 0)
    }

    fn read(self, chains: &[&str]) -> Result<Listing> {
        // One process lists them all, unless a chain is missing or the program is too old for that.
        let lists: Vec<_> = chains.iter().map(|chain| format!("-S {chain}")).collect();
        let mut listing = self.restore(&lists)?.success().map(|text| parse(&text)).unwrap_or_default();
        for chain in chains {
            if !listing.contains_key(*chain) {
                listing.extend(self.chain(chain)?.map(|rules| ((*chain).to_owned(), rules)));
            }
        }
        Ok(listing)
    }

    fn list(self, chain: &str) -> Result<program::Output> {
        program::run(self.program(), &["-w", "-t", self.name, "-S", chain], "")
    }

    fn restore(self, commands: &[String]) -> Result<program::Output> {
        let input = format!("*{}\n{}\nCOMMIT\n", self.name, commands.join("\n"));
        program::run(&format!("{}-restore", self.program()), &["-w", "--noflush"], &input)
    }

    fn program(self) -> &'static str {
        if self.ipv6 { "ip6tables" } else { "iptables" }
    }
}

impl Edit {
    pub(crate) fn ensure_chain(&mut self, chain: &str) {
        if !self.listing.contains_key(chain) {
            self.listing.insert(chain.to_owned(), Vec::new());
            self.commands.push(format!("-N {chain}"));
        }
    }

    pub(crate) fn ensure_first(&mut self, chain: &str, rule: &str) {
        self.ensure("-I", chain, rule);
    }

    pub(crate) fn ensure_last(&mut self, chain: &str, rule: &str) {
        self.ensure("-A", chain, rule);
    }

    /// Makes a pod's own chain exist, empty, with nothing in `entry` jumping to it.
    pub(crate) fn reset_chain(&mut self, chain: &str, entry: &str) {
        self.commands.push(format!(":{chain} - [0:0]"));
        let jump = format!("-j {chain}");
        self.remove(entry, |rule| rule.ends_with(&jump));
    }

    pub(crate) fn remove(&mut self, chain: &str, unwanted: impl Fn(&str) -> bool) {
        if let Some(rules) = self.listing.get_mut(chain) {
            self.commands.extend(rules.extract_if(.., |rule| unwanted(rule)).map(|rule| format!("-D {chain} {rule}")));
        }
    }

    fn ensure(&mut self, command: &str, chain: &str, rule: &str) {
        let rules = self.listing.entry(chain.to_owned()).or_default();
        if !rules.iter().any(|present| present == rule) {
            rules.push(rule.to_owned());
            self.commands.push(format!("{command} {chain} {rule}"));
        }
    }
}

fn parse(text: &str) -> Listing {
    let mut listing = Listing::new();
    for line in text.lines() {
        let mut parts = line.splitn(3, ' ');
        match (parts.next(), parts.next()) {
            (Some("-N" | "-P"), Some(chain)) => drop(listing.entry(chain.to_owned()).or_default()),
            (Some("-A"), Some(chain)) => {
                listing.entry(chain.to_owned()).or_default().push(parts.next().unwrap_or_default().to_owned());
            }
            _ => {}
        }
    }
    listing
}

/// One argument, whatever it holds but a line break.
pub(crate) fn quote_argument(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

pub(crate) fn comment(text: &str) -> String {
    format!("-m comment --comment {}", quote_argument(super::truncate(text, LONGEST_COMMENT)))
}

/// The comment by which upstream names a pod on a network.
pub(crate) fn pod_comment(prefix: &str, owner: &owners::Owner) -> String {
    comment(&format!("{prefix}name: \"{}\" id: \"{}\"", owner.network, owner.container_id))
}

/// The containers that the NAT chain `entry` names on a GC call's network, and that are no longer valid.
/// This finds upstream's pods too, of which there is no record.
pub(crate) fn stale_owners(call: &Call, entry: &str) -> Result<Vec<owners::Owner>> {
    let valid = call.valid_attachments()?;
    let rules = [Table::nat(false).chain(entry)?, Table::nat(true).chain(entry)?].map(Option::unwrap_or_default);
    let mut containers = containers_in(&rules.concat(), &call.network);
    containers.retain(|container| valid.iter().all(|id| id.container_id != *container));
    Ok(containers.iter().map(|container| owners::Owner::unrecorded(&call.network, container)).collect())
}

fn containers_in(rules: &[String], network: &str) -> BTreeSet<String> {
    let marker = format!("name: \\\"{network}\\\" id: \\\"");
    rules.iter().filter_map(|rule| Some(rule.split_once(&marker)?.1.split_once("\\\"")?.0.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTED: &str = r#"-P POSTROUTING ACCEPT
-A POSTROUTING -s 10.0.0.2/32 -m comment --comment "name: \"blue\" id: \"one\"" -j CNI-1
-A POSTROUTING -s 10.0.0.3/32 -m comment --comment "name: \"blue2\" id: \"two\"" -j CNI-11
-N SHARED
-A SHARED -j RETURN
"#;

    #[test]
    fn only_the_difference_is_planned() {
        let mut edit = Edit { listing: parse(LISTED), commands: Vec::new() };
        edit.ensure_chain("SHARED");
        edit.ensure_last("SHARED", "-j RETURN");
        edit.ensure_chain("NEW");
        edit.ensure_first("SHARED", "-j NEW");
        edit.reset_chain("CNI-1", "POSTROUTING");
        let removal = r#"-D POSTROUTING -s 10.0.0.2/32 -m comment --comment "name: \"blue\" id: \"one\"" -j CNI-1"#;
        assert_eq!(edit.commands, ["-N NEW", "-I SHARED -j NEW", ":CNI-1 - [0:0]", removal]);
    }

    #[test]
    fn a_networks_containers_are_read_from_comments() {
        assert_eq!(Vec::from_iter(containers_in(&parse(LISTED)["POSTROUTING"], "blue")), ["one"]);
    }
}
