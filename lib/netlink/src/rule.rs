//! Policy routing rules that choose a table by source address.

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, Parseable};
use netlink_packet_route::RouteNetlinkMessage::{DelRule, GetRule, NewRule};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use nix::errno::Errno;

use crate::error::tolerate;
use crate::route::{FAMILIES, family};
use crate::{Error, Netlink, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// `None` if the rule selects by something else.
    pub source: Option<IpNet>,
    pub table: u32,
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
            for payload in answers {
                let message = RuleMessage::parse(&payload).map_err(|e| Error::unreadable(operation, e))?;
                let mut rule = Rule { source: None, table: message.header.table.into() };
                for attribute in message.attributes {
                    match attribute {
                        RuleAttribute::Source(ip) => rule.source = IpNet::new(ip, message.header.src_len).ok(),
                        RuleAttribute::Table(table) => rule.table = table,
                        _ => {}
                    }
                }
                rules.push(rule);
            }
        }
        Ok(rules)
    }

    /// The kernel gives the rule a priority just ahead of the rules that exist.
    pub fn add_rule(&self, source: IpNet, table: u32) -> Result<()> {
        let operation = format!("adding rule from {source} to table {table}");
        self.change(&operation, &NewRule(message(source, table)), NLM_F_CREATE | NLM_F_EXCL)
    }

    /// Succeeds if the rule is already gone.
    pub fn delete_rule(&self, source: IpNet, table: u32) -> Result<()> {
        let operation = format!("deleting rule from {source} to table {table}");
        tolerate(self.change(&operation, &DelRule(message(source, table)), 0), &[Errno::ENOENT])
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
