//! `host-local`: allocates from ranges, and keeps its reservations in files on the node.

mod owner_cache;
mod store;

use std::net::IpAddr;
use std::path::Path;

use braid_cni::{AttachmentId, Call, CniResult, Code, Dns, Error, Failures, IpConfig, Plugin, Result, Undo, quote};
use braid_host::file;
use braid_netconf::config::Config;
use braid_netconf::host_local::{HostLocalConfig, RangeSet, assign_requests, directory};

use self::store::{Owner, Store};

pub(crate) struct HostLocal;

impl Plugin for HostLocal {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let config = HostLocalConfig::read(call)?;
        let sets = config.sets()?;
        super::check_version(call.version, sets.iter().map(RangeSet::first))?;
        let by_set = assign_requests(&sets, config.requests(call)?)?;
        let dns = read_resolv_conf(&config.ipam.resolv_conf)?;

        let (store, id) = (Store::create(&directory(call), &call.container_id, &by_set)?, attachment(call));
        let mut ips = Vec::new();
        for (index, (set, request)) in sets.iter().zip(by_set).enumerate() {
            ips.push(choose(set, request, store.last_reserved(index), &store, &id)?);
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
        let exact = store.held.values().any(|owner| owner.may_be(&id) && owner.ifname.is_some());
        release(&store, |owner| owner.may_be(&id) && owner.ifname.is_some() == exact)
    }

    fn check(&self, call: &Call) -> Result<()> {
        let id = attachment(call);
        if Store::open(&directory(call))?.is_some_and(|store| store.held.values().any(|owner| owner.may_be(&id))) {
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
        release(&store, |owner| !valid.iter().any(|id| owner.may_be(id)))
    }

    /// A full range is not reported: a runtime would mark the whole node as not ready.
    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}

fn attachment(call: &Call) -> AttachmentId {
    AttachmentId { container_id: call.container_id.clone(), ifname: call.ifname.clone() }
}

fn choose(
    set: &RangeSet,
    request: Option<IpAddr>,
    last: Option<IpAddr>,
    store: &Store,
    id: &AttachmentId,
) -> Result<IpConfig> {
    if let Some((address, owner)) = request.and_then(|request| store.held.get_key_value(&request)) {
        let owner = quote(&owner.container_id);
        return Err(Error::other(format!("requested address {address} is held by container {owner}")));
    }
    let ours = store.held.iter().find(|(address, owner)| owner.may_be(id) && set.describe(**address).is_some());
    if let Some((address, _)) = ours.filter(|_| request.is_none()) {
        let ifname = quote(&id.ifname);
        return Err(Error::other(format!(
            "{address} is already allocated to {ifname} of this container; DEL it first"
        )));
    }
    let address = request.or_else(|| set.next_free(last, |address| store.is_taken(address)));
    address
        .and_then(|address| set.describe(address))
        .ok_or_else(|| Error::other(format!("range {set} is full on this node; widen it or remove pods")))
}

fn release(store: &Store, unwanted: impl Fn(&Owner) -> bool) -> Result<()> {
    let mut failures = Failures::default();
    for (address, _) in store.held.iter().filter(|(_, owner)| unwanted(owner)) {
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
