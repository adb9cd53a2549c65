//! `host-local`: allocates from ranges, and keeps its reservations in files on the node.

mod range;
mod store;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use braid_cni::{AttachmentId, Call, CniResult, Code, Dns, Error, Failures, IpConfig, Plugin, Result, Route, Undo};
use braid_cni::{ip, quote};
use braid_host::file;
use ipnet::IpNet;
use serde::Deserialize;

use self::range::{RangeKeys, RangeSet};
use self::store::{Holder, Store};
use super::Requests;
use crate::config::{Args, Config, lenient};

pub(crate) struct HostLocal;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HostLocalConfig {
    ipam: Section,
    #[serde(default)]
    args: Args<Requests>,
    #[serde(default)]
    runtime_config: RuntimeConfig,
    #[serde(default)]
    capabilities: Capabilities,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Section {
    ranges: Vec<Vec<RangeKeys>>,
    #[serde(deserialize_with = "ip::optional_cidr")]
    subnet: Option<IpNet>,
    #[serde(deserialize_with = "ip::optional_addr")]
    range_start: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    range_end: Option<IpAddr>,
    #[serde(deserialize_with = "ip::optional_addr")]
    gateway: Option<IpAddr>,
    routes: Vec<Route>,
    resolv_conf: String,
    /// Read by [`directory`]. It is here so that a wrong type or a misspelling is noticed.
    #[serde(rename = "dataDir")]
    _data_dir: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RuntimeConfig {
    ip_ranges: Vec<Vec<RangeKeys>>,
    ips: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Capabilities {
    ip_ranges: bool,
}

impl HostLocalConfig {
    /// The order fixes each set's index, which names its cursor file.
    fn sets(&self) -> Result<Vec<RangeSet>> {
        let Section { subnet, range_start, range_end, gateway, .. } = self.ipam;
        let direct = subnet.map(|subnet| vec![RangeKeys { subnet, range_start, range_end, gateway }]);
        RangeSet::all(&[&self.runtime_config.ip_ranges[..], direct.as_slice(), &self.ipam.ranges].concat())
    }

    pub(crate) fn issued(&self) -> Vec<RangeInclusive<IpAddr>> {
        self.sets().unwrap_or_default().iter().flat_map(RangeSet::runs).collect()
    }

    fn requests(&self, call: &Call) -> Result<Vec<IpAddr>> {
        let args = call.args(&["IP"])?;
        let listed = self.args.cni.ips.iter().chain(&self.runtime_config.ips).map(String::as_str);
        let parse = |text: &str| {
            if text.contains('/') { ip::parse_cidr(text).map(|net| net.addr()) } else { ip::parse_addr(text) }
        };
        let mut requests = Vec::new();
        for address in args.get("IP").into_iter().chain(listed).map(parse) {
            let address = address.map_err(|error| error.within("a requested address"))?;
            if !requests.contains(&address) {
                requests.push(address);
            }
        }
        Ok(requests)
    }
}

impl Config for HostLocalConfig {
    fn validate(&self) -> Result<()> {
        if self.sets()?.is_empty() && !self.capabilities.ip_ranges { Err(no_ranges()) } else { Ok(()) }
    }
}

impl Plugin for HostLocal {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let config = HostLocalConfig::read(call)?;
        let sets = config.sets()?;
        super::check_version(call.version, sets.iter().map(RangeSet::first))?;
        let wishes = assign_requests(&sets, config.requests(call)?)?;
        let dns = read_resolv_conf(&config.ipam.resolv_conf)?;

        let (store, id) = (Store::create(&directory(call))?, attachment(call));
        let mut ips = Vec::new();
        for (index, (set, wish)) in sets.iter().zip(wishes).enumerate() {
            ips.push(choose(set, wish, store.last_reserved(index), &store.held, &id)?);
        }
        Undo::on_failure(|undo| {
            for (index, address) in ips.iter().map(|ip| ip.address.addr()).enumerate() {
                let store = &store;
                undo.push(move || store.release(address));
                store.reserve(index, address, &id)?;
            }
            Ok(())
        })?;
        Ok(CniResult { interfaces: Vec::new(), ips, routes: config.ipam.routes, dns })
    }

    fn del(&self, call: &Call) -> Result<()> {
        let Some(store) = Store::open(&directory(call))? else { return Ok(()) };
        let id = attachment(call);
        // A record without an interface may be another of this container's, so it goes only if nothing else matches.
        let exact = store.held.values().any(|holder| holder.may_be(&id) && holder.ifname.is_some());
        release(&store, |holder| holder.may_be(&id) && holder.ifname.is_some() == exact)
    }

    fn check(&self, call: &Call) -> Result<()> {
        let id = attachment(call);
        if Store::open(&directory(call))?.is_some_and(|store| store.held.values().any(|holder| holder.may_be(&id))) {
            return Ok(());
        }
        Err(Error::other(format!(
            "no address is reserved for {} of container {}",
            quote(id.ifname),
            quote(id.container_id)
        )))
    }

    fn gc(&self, call: &Call) -> Result<()> {
        let valid = call.valid_attachments()?;
        let Some(store) = Store::open(&directory(call))? else { return Ok(()) };
        release(&store, |holder| !valid.iter().any(|id| holder.may_be(id)))
    }

    /// A full range is not reported: a runtime would mark the whole node as not ready.
    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}

fn no_ranges() -> Error {
    Error::config("there is no range to allocate from; set ipam.subnet or ipam.ranges")
}

fn attachment(call: &Call) -> AttachmentId {
    AttachmentId { container_id: call.container_id.clone(), ifname: call.ifname.clone() }
}

fn directory(call: &Call) -> PathBuf {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    struct Location {
        data_dir: String,
    }
    let Location { data_dir } = lenient(call, "ipam");
    Path::new(if data_dir.is_empty() { "/var/lib/cni/networks" } else { &data_dir }).join(&call.network)
}

/// Gives each set the request that lies in it.
fn assign_requests(sets: &[RangeSet], requests: Vec<IpAddr>) -> Result<Vec<Option<IpAddr>>> {
    if sets.is_empty() {
        return Err(no_ranges());
    }
    let mut wishes = vec![None; sets.len()];
    for address in requests {
        let fault = match sets.iter().position(|set| set.describe(address).is_some()) {
            None => "is in none of the network's ranges".to_owned(),
            Some(index) if sets[index].is_gateway(address) => "is the gateway".to_owned(),
            Some(index) => match wishes[index].replace(address) {
                Some(earlier) => format!("and {earlier} are in the same set of ranges, which gives one address"),
                None => continue,
            },
        };
        return Err(Error::config(format!("requested address {address} {fault}")));
    }
    Ok(wishes)
}

fn choose(
    set: &RangeSet,
    wish: Option<IpAddr>,
    last: Option<IpAddr>,
    held: &BTreeMap<IpAddr, Holder>,
    id: &AttachmentId,
) -> Result<IpConfig> {
    if let Some((address, holder)) = wish.and_then(|wish| held.get_key_value(&wish)) {
        let holder = quote(&holder.container_id);
        return Err(Error::other(format!("requested address {address} is held by container {holder}")));
    }
    let ours = held.iter().find(|(address, holder)| holder.may_be(id) && set.describe(**address).is_some());
    if let Some((address, _)) = ours.filter(|_| wish.is_none()) {
        let ifname = quote(&id.ifname);
        return Err(Error::other(format!(
            "{address} is already allocated to {ifname} of this container; DEL it first"
        )));
    }
    let address = wish.or_else(|| set.next_free(last, |address| held.contains_key(&address)));
    address
        .and_then(|address| set.describe(address))
        .ok_or_else(|| Error::other(format!("range {set} is full on this node; widen it or remove pods")))
}

fn release(store: &Store, unwanted: impl Fn(&Holder) -> bool) -> Result<()> {
    let mut failures = Failures::default();
    for (address, _) in store.held.iter().filter(|(_, holder)| unwanted(holder)) {
        failures.note(store.release(*address));
    }
    failures.finish()
}

fn read_resolv_conf(path: &str) -> Result<Dns> {
    if path.is_empty() {
        return Ok(Dns::default());
    }
    let absent = || Error::new(Code::IO, format!("resolvConf {} does not exist on this node", quote(path)));
    let content = file::read(Path::new(path), braid_cni::json::MAX_INPUT)?.ok_or_else(absent)?;
    let mut dns = Dns::default();
    for line in String::from_utf8_lossy(&content).lines() {
        let words: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
        match words.split_first().map(|(keyword, rest)| (keyword.as_str(), rest)) {
            Some(("nameserver", [server, ..])) => dns.nameservers.push(server.clone()),
            Some(("domain", [domain, ..])) => dns.domain = domain.clone(),
            Some(("search", domains)) => dns.search.extend_from_slice(domains),
            Some(("options", options)) => dns.options.extend_from_slice(options),
            _ => {}
        }
    }
    Ok(dns)
}
