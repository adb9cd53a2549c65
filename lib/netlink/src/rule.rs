//! Policy routing rules that choose a table by source address.

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nix::errno::Errno;

use crate::error::ignore_errors;
use crate::route::{FAMILIES, family};
use crate::{Netlink, Result, attribute};

const FRA_SRC: u16 = 2;
const FRA_PRIORITY: u16 = 6;
const FRA_TABLE: u16 = 15;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// `None` if the rule selects by something else.
    pub source: Option<IpNet>,
    pub table: u32,
    pub priority: u32,
}

impl Rule {
    /// Reads a `struct fib_rule_hdr` and its attributes.
    fn parse(payload: &[u8]) -> Option<Self> {
        let (&[_, _, source_len, _, table, ..], attributes) = payload.split_first_chunk::<12>()?;
        let source = attribute::find(attributes, &[FRA_SRC]).and_then(attribute::ip);
        Some(Self {
            source: source.and_then(|ip| IpNet::new(ip, source_len).ok()),
            table: attribute::word(attributes, &[FRA_TABLE]).unwrap_or(table.into()),
            priority: attribute::word(attributes, &[FRA_PRIORITY]).unwrap_or_default(),
        })
    }
}

impl Netlink {
    pub fn rules(&self) -> Result<Vec<Rule>> {
        let operation = "listing routing rules";
        let mut rules = Vec::new();
        for family in FAMILIES {
            let mut request = RuleMessage::default();
            request.header.family = family;
            let answers = match self.dump(operation, &GetRule(request)) {
                Err(error) if error.errno() == Some(Errno::EAFNOSUPPORT) => continue,
                other => other?,
            };
            rules.extend(answers.iter().filter_map(|payload| Rule::parse(payload)));
        }
        Ok(rules)
    }

    /// The kernel gives the rule a priority just ahead of the rules that exist.
    pub fn add_rule(&self, source: IpNet, table: u32) -> Result<()> {
        let operation = format!("adding rule from {source} to table {table}");
        self.change(&operation, &NewRule(message(source, table)), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Rules are tried from the lowest priority up.
    pub fn add_rule_with_priority(&self, source: IpNet, table: u32, priority: u32) -> Result<()> {
        let mut rule = message(source, table);
        rule.attributes.push(RuleAttribute::Priority(priority));
        self.change(&format!("adding rule from {source} to table {table}"), &NewRule(rule), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Succeeds if the rule is already gone.
    pub fn delete_rule(&self, source: IpNet, table: u32) -> Result<()> {
        let operation = format!("deleting rule from {source} to table {table}");
        ignore_errors(self.change(&operation, &DelRule(message(source, table)), 0), &[Errno::ENOENT])
    }
}

fn message(source: IpNet, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family = family(source.addr());
    message.header.src_len = source.prefix_len();
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![RuleAttribute::Source(source.addr()), RuleAttribute::Table(table)];
    message
}
