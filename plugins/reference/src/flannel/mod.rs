//! `flannel`: completes another plugin's config from flanneld's subnet file, and hands each call on to that plugin.

mod store;

use braid_cni::exec::{Executor, Invocation};
use braid_cni::runtime::PluginConfig;
use braid_cni::{Call, CniResult, Code, Error, Failures, Plugin, Result, Undo, Verb, json, quote};
use braid_host::file;
use braid_netconf::config::Config;
use braid_netconf::flannel::{self, SubnetEnv, directory};
use serde_json::{Value, json};

use self::store::{Record, Store};
use crate::pod::Pod;
use crate::print_to_stderr;

const LARGEST_SUBNET_FILE: usize = 64 << 10;

pub(crate) struct Flannel;

impl Plugin for Flannel {
    fn add(&self, call: &Call) -> Result<CniResult> {
        let delegate = delegate_for_node(call)?;
        Executor::new(call.path.clone()).find(&delegate.kind)?;
        // The delegate would refuse too, but the DEL that undoes a failed ADD would then take the link away.
        Pod::open(call)?.refuse_existing_link()?;
        let mut store = Store::open(&directory(call), &call.container_id)?;
        // An ADD that was killed, and had no DEL.
        if let Some(index) = find_own(call, &store.records) {
            release(call, &mut store, index)?;
        }
        let added = Undo::on_failure(|undo| {
            let index = store.save(&call.ifname, &call.network, &delegate)?;
            // Even if the DEL fails: a config that the delegate refuses would otherwise fail every later DEL.
            let store = &mut store;
            undo.push(move || store.remove(index));
            undo.push(|| run(Verb::Del, call, delegate.clone()).map(drop));
            let what = format!("the result of plugin {}", quote(&delegate.kind));
            let result = json::parse(&run(Verb::Add, call, delegate.clone())?, &what)?;
            CniResult::from_json(&result, call.version, "").map_err(|error| error.within(what))
        });
        let closed = store.close();
        added.and_then(|result| closed.map(|()| result))
    }

    fn del(&self, call: &Call) -> Result<()> {
        let mut store = Store::open(&directory(call), &call.container_id)?;
        if let Some(index) = find(call, &store.records) {
            release(call, &mut store, index)?;
            return store.close();
        }
        // Upstream may have overwritten the record, or torn it. Far more often there is nothing to delete, and the
        // config may be one that ADD refused, so a failure here must not hold the pod back.
        if let Err(error) = delegate_for_cleanup(call).and_then(|delegate| run(Verb::Del, call, delegate)) {
            print_to_stderr(format_args!("warning: no config is saved for this attachment, and without one: {error}"));
        }
        // Upstream's record of another network is another attachment's, or this one's from before the network was renamed.
        if let Some(index) = store.records.iter().position(|record| record.ifname.is_none())
            && !has_other_links(call)?
        {
            release(call, &mut store, index)?;
        }
        store.close()
    }

    fn check(&self, call: &Call) -> Result<()> {
        let store = Store::open(&directory(call), &call.container_id)?;
        let saved = find(call, &store.records).map(|index| store.records[index].delegate.clone());
        let mut delegate = saved.map_or_else(|| delegate_for_node(call), Ok)?;
        // The network may have had a version without CHECK when the pod started.
        json::set(&mut delegate.config, "cniVersion", call.version.as_str());
        run(Verb::Check, call, delegate).map(drop)
    }

    fn gc(&self, call: &Call) -> Result<()> {
        let (directory, valid) = (directory(call), call.valid_attachments()?);
        let mut failures = Failures::default();
        let collected = delegate_for_cleanup(call).and_then(|mut delegate| {
            json::set(&mut delegate.config, "cni.dev/valid-attachments", json!(valid));
            run(Verb::Gc, call, delegate)
        });
        let is_collected = failures.note(collected).is_some();
        let is_stale = |record: &Record| {
            let mut of_container = valid.iter().filter(|id| id.container_id == record.container_id);
            record.network == call.network
                && !of_container.any(|id| record.ifname.as_ref().is_none_or(|ifname| *ifname == id.ifname))
        };
        for container_id in store::containers(&directory)? {
            let Some(mut store) = failures.note(Store::open(&directory, &container_id)) else { continue };
            let stale: Vec<_> =
                (0..store.records.len()).rev().filter(|index| is_stale(&store.records[*index])).collect();
            for index in stale.iter().copied() {
                // Many delegates collect nothing, so they also get a DEL. That needs the interface's name.
                if let Some(ifname) = store.records[index].ifname.clone() {
                    let lost =
                        Call { container_id: container_id.clone(), ifname, netns: String::new(), ..call.clone() };
                    failures.note(release(&lost, &mut store, index));
                } else if is_collected {
                    failures.note(store.remove(index));
                }
            }
            if !stale.is_empty() {
                failures.note(store.close());
            }
        }
        failures.finish()
    }

    fn status(&self, call: &Call) -> Result<()> {
        let is_installed =
            |delegate: PluginConfig| Executor::new(call.path.clone()).find(&delegate.kind).map(|_| delegate);
        let delegate = delegate_for_node(call).and_then(is_installed);
        run(Verb::Status, call, delegate.map_err(|error| Error { code: Code::NOT_AVAILABLE, ..error })?).map(drop)
    }
}

fn delegate_for_node(call: &Call) -> Result<PluginConfig> {
    let config = flannel::Flannel::read(call)?;
    config.delegate(&read_subnet_file(&config)?)
}

/// The subnet file is under `/run`, so after a reboot the old pods are deleted before flanneld has written it.
fn delegate_for_cleanup(call: &Call) -> Result<PluginConfig> {
    let config = flannel::Flannel::read(call)?;
    config.delegate(&read_subnet_file(&config).unwrap_or_default())
}

fn read_subnet_file(config: &flannel::Flannel) -> Result<SubnetEnv> {
    let path = config.subnet_file();
    let name = quote(path.to_string_lossy());
    // Opening a pipe would wait for ever.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Error::config(format!("subnetFile {name} is not a regular file; remove it, or name another")));
    }
    let content = file::read(path, LARGEST_SUBNET_FILE)?.ok_or_else(|| {
        let message = format!("flanneld has not written {name} on this node; see whether it runs there, and its log");
        Error::new(Code::TRY_AGAIN, message)
    })?;
    SubnetEnv::parse(&content).map_err(|error| error.within(name))
}

/// The record of the call's interface, or else one that upstream saved for the call's network.
fn find(call: &Call, records: &[Record]) -> Option<usize> {
    let is_upstreams = |record: &Record| record.ifname.is_none() && record.network == call.network;
    find_own(call, records).or_else(|| records.iter().position(is_upstreams))
}

fn find_own(call: &Call, records: &[Record]) -> Option<usize> {
    records.iter().position(|record| record.ifname.as_ref() == Some(&call.ifname))
}

/// The record stays until the delegate's DEL has succeeded, so that the next DEL can try again.
fn release(call: &Call, store: &mut Store, index: usize) -> Result<()> {
    let Record { delegate, path, .. } = &store.records[index];
    run(Verb::Del, call, delegate.clone()).map_err(|error| error.within(path.display()))?;
    store.remove(index)
}

fn has_other_links(call: &Call) -> Result<bool> {
    let Some(pod) = Pod::find(call)? else { return Ok(false) };
    Ok(pod.netlink.links()?.iter().any(|link| link.up && link.name != "lo" && link.name != call.ifname))
}

fn run(verb: Verb, call: &Call, delegate: PluginConfig) -> Result<Vec<u8>> {
    let PluginConfig { kind, mut config, .. } = delegate;
    // On ADD it is the result of other plugins, which upstream keeps from the delegate.
    if let Some(result) = call.member("prevResult").filter(|_| call.verb != Verb::Add)
        && json::get(&config, "cniVersion") == call.member("cniVersion")
    {
        json::set(&mut config, "prevResult", result.clone());
    }
    let Call { container_id, netns, ifname, raw_args, .. } = call;
    let config = Value::from(config).to_string();
    let invocation = Invocation { verb, container_id, netns, ifname, args: raw_args };
    let output = Executor::new(call.path.clone()).run(&kind, &invocation, config.as_bytes())?;
    if !output.stderr.is_empty() {
        print_to_stderr(output.stderr.trim_end());
    }
    Ok(output.stdout)
}
