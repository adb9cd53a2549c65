//! `macspoofchk`: a bridge port may send only from the pod's own MAC address.

use braid_cni::{Call, Error, Mac, Result, quote};
use braid_netlink::{Netlink, NftFamily, NftRule, NftTable};
use serde_json::{Value, json};

use super::nft;

const TABLE: &str = "nat";
const ENTRY: &str = "PREROUTING";
const COMMENT_PREFIX: &str = "macspoofchk-";

pub(crate) fn add(call: &Call, port: &str, mac: &Mac) -> Result<()> {
    let (id, table) = (id(call), read()?);
    let [port_chain, mac_chain] = chains(&id);
    let comment = format!("{COMMENT_PREFIX}{id}");
    let rule = |chain: &str, statements: Value| json!({"add": {"rule": in_table(json!({"chain": chain, "comment": comment, "expr": statements}))}});
    let equals = |left: Value, right: &str| json!({"match": {"op": "==", "left": left, "right": right}});
    let source = json!({"payload": {"protocol": "ether", "field": "saddr"}});

    let mut commands = removal(&table, &id);
    if !table.chains.iter().any(|chain| chain == ENTRY) {
        let hook = json!({"name": ENTRY, "type": "filter", "hook": "prerouting", "prio": -300, "policy": "accept"});
        commands.push(json!({"add": {"table": {"family": "bridge", "name": TABLE}}}));
        commands.push(json!({"add": {"chain": in_table(hook)}}));
    }
    commands.extend([
        json!({"add": {"chain": in_table(json!({"name": port_chain}))}}),
        json!({"add": {"chain": in_table(json!({"name": mac_chain}))}}),
        rule(ENTRY, json!([equals(json!({"meta": {"key": "iifname"}}), port), {"jump": {"target": port_chain}}])),
        rule(&port_chain, json!([{"jump": {"target": mac_chain}}])),
        rule(&mac_chain, json!([equals(source, &mac.to_string()), {"return": null}])),
        rule(&mac_chain, json!([{"drop": null}])),
    ]);
    nft::apply_json(&commands)
}

pub(crate) fn del(call: &Call) -> Result<()> {
    let table = read()?;
    nft::apply_json(&ids(call).iter().flat_map(|id| removal(&table, id)).collect::<Vec<_>>())
}

pub(crate) fn check(call: &Call) -> Result<()> {
    let ids = ids(call);
    if read()?.rules.iter().filter_map(entry_of).any(|found| ids.iter().any(|id| id == found)) {
        return Ok(());
    }
    Err(Error::other(format!("the spoof check of {} is missing", quote(&call.ifname))))
}

/// The rules do not name their network, but those of a port that no longer exists are nobody's.
pub(crate) fn gc() -> Result<()> {
    let (table, host) = (read()?, Netlink::open()?);
    let mut commands = Vec::new();
    for rule in &table.rules {
        let (Some(id), Some(port)) = (entry_of(rule), rule.constants.first()) else { continue };
        if host.find_link(String::from_utf8_lossy(port).trim_end_matches('\0'))?.is_none() {
            commands.extend(removal(&table, id).into_iter().filter(|new| !commands.contains(new)).collect::<Vec<_>>());
        }
    }
    nft::apply_json(&commands)
}

/// A pod's author names the interface. nft reads a final `*` as a wildcard, and lists a chain's name unquoted, where it
/// would be syntax to whoever restores the listing. So odd bytes are escaped with `/`, which no interface's name has.
fn id(call: &Call) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'_' | b'.' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        odd => format!("/{odd:02x}"),
    };
    format!("{}-{}", call.container_id, call.ifname.bytes().map(escape).collect::<String>())
}

/// The call's id, and upstream's if that differs.
fn ids(call: &Call) -> Vec<String> {
    let mut ids = vec![id(call), format!("{}-{}", call.container_id, call.ifname)];
    ids.dedup();
    ids
}

fn chains(id: &str) -> [String; 2] {
    [format!("cni-br-iface-{id}"), format!("cni-br-iface-{id}-mac")]
}

fn read() -> Result<NftTable> {
    Ok(NftTable::read(NftFamily::Bridge, TABLE)?)
}

/// The attachment whose chains a rule of the base chain jumps to.
fn entry_of(rule: &NftRule) -> Option<&str> {
    rule.comment.strip_prefix(COMMENT_PREFIX).filter(|_| rule.chain == ENTRY)
}

fn removal(table: &NftTable, id: &str) -> Vec<Value> {
    let jumps = table.rules.iter().filter(|rule| entry_of(rule) == Some(id));
    let mut commands: Vec<_> = jumps
        .map(|rule| json!({"delete": {"rule": in_table(json!({"chain": ENTRY, "handle": rule.handle}))}}))
        .collect();
    for chain in chains(id).iter().filter(|chain| table.chains.contains(chain)) {
        commands.extend(["flush", "delete"].map(|verb| json!({verb: {"chain": in_table(json!({"name": chain}))}})));
    }
    commands
}

fn in_table(mut object: Value) -> Value {
    object["family"] = "bridge".into();
    object["table"] = TABLE.into();
    object
}
