//! `tuning`: sets the pod's network sysctls and its interface's attributes.

use std::path::{Path, PathBuf};

use braid_cni::{Call, CniResult, Error, Failures, Mac, Result, Undo, json, quote};
use braid_host::file;
use braid_netconf::tuning::{Attributes, Tuning, data_dir, sysctl_path};
use braid_netlink::{Link, Setting};
use serde::{Deserialize, Serialize};

use super::ChainedPlugin;
use crate::interface::node_access;
use crate::pod::{Pod, expect};
use crate::{announce, kubevirt, sysctl};

const ALLOW_LIST: &str = "/etc/cni/tuning/allowlist.conf";

/// The values that a link had before ADD. This is a stored format: upstream's backup file.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Backup {
    #[serde(deserialize_with = "Mac::optional", skip_serializing_if = "Option::is_none")]
    mac: Option<Mac>,
    #[serde(skip_serializing_if = "Option::is_none")]
    promisc: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allmulti: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tx_q_len: Option<u32>,
    /// Whose it is. GC needs that, and upstream ignores it.
    network: String,
}

impl Backup {
    /// Adds the link's present value of each attribute that is about to change and is not saved yet.
    fn extended(self, wanted: &Attributes, link: &Link, network: &str) -> Self {
        Self {
            mac: self.mac.or_else(|| wanted.mac.as_ref().map(|_| link.mac.clone())),
            promisc: self.promisc.or(wanted.promisc.map(|_| link.promiscuous)),
            mtu: self.mtu.or(wanted.mtu.map(|_| link.mtu)),
            allmulti: self.allmulti.or(wanted.allmulti.map(|_| link.all_multicast)),
            tx_q_len: self.tx_q_len.or(wanted.tx_q_len.map(|_| link.tx_queue_len)),
            network: network.to_owned(),
        }
    }
}

impl From<Backup> for Attributes {
    fn from(Backup { mac, promisc, mtu, allmulti, tx_q_len, network: _ }: Backup) -> Self {
        Self { mac, promisc, mtu, allmulti, tx_q_len }
    }
}

impl ChainedPlugin for Tuning {
    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()> {
        let (wanted, sysctls) = (self.attributes(call)?, self.sysctls());
        check_allowed(sysctls.keys().copied())?;
        let pod = Pod::open(call)?;
        // The plugin that made the link may not have. This comes before the sysctls, so that they have the last word.
        if wanted.mac.is_some() {
            announce::enable(&pod, &pod.link()?)?;
        }
        for (key, value) in sysctls {
            let path = sysctl_path(key, &call.ifname)?;
            // A few settings, such as route/flush, can only be written.
            let earlier = pod.inside(|| Ok((sysctl::read(&path).ok(), sysctl::write(&path, value)?).0))?;
            if let Some(earlier) = earlier {
                undo.push(move || Pod::open(call)?.inside(|| sysctl::write(&path, &earlier)));
            }
        }
        if settings(&wanted).is_empty() {
            return Ok(());
        }
        let link = pod.link()?;
        // After a repeated ADD, or a second `tuning` in the list, the first values are still the ones to restore.
        let backup = read_backup(&backup_path(call))?.unwrap_or_default().extended(&wanted, &link, &call.network);
        file::write_atomic(&backup_path(call), serde_json::json!(backup).to_string().as_bytes(), 0o600)?;
        undo.push(|| restore(call, |_, _| Ok(())));
        // The MAC address comes last, because it is announced, and any of the others may fail the ADD.
        settings(&wanted).iter().rev().try_for_each(|setting| pod.netlink.set(&link, &[*setting]))?;
        if wanted.mac.is_some() {
            node_access::set_neighbours(&pod)?;
        }

        let listed = result.interfaces.iter_mut().filter(|i| i.name == call.ifname && !i.sandbox.is_empty());
        for interface in listed {
            if let Some(mac) = &wanted.mac {
                interface.mac = mac.to_string();
            }
            if interface.mtu != 0 {
                interface.mtu = wanted.mtu.unwrap_or(interface.mtu);
            }
        }
        Ok(())
    }

    fn verify(&self, call: &Call, _result: &CniResult) -> Result<()> {
        let pod = Pod::open(call)?;
        // The link's name and attributes are KubeVirt's to choose from then on.
        if kubevirt::bridged_link(&pod)?.is_some() {
            return Ok(());
        }
        for (key, wanted) in self.sysctls() {
            let path = sysctl_path(key, &call.ifname)?;
            let found = pod.inside(|| sysctl::read(&path))?;
            if !found.split_whitespace().eq(wanted.split_whitespace()) {
                return Err(Error::other(format!("sysctl {} is {}, not {}", quote(key), quote(found), quote(wanted))));
            }
        }
        settings(&self.attributes(call)?).into_iter().try_for_each(|setting| {
            let link = &pod.link()?;
            match setting {
                Setting::Mac(mac) => expect(link, "the MAC address", &link.mac, mac),
                Setting::Promiscuous(on) => expect(link, "promiscuous mode", link.promiscuous, on),
                Setting::Mtu(mtu) => expect(link, "the MTU", link.mtu, mtu),
                Setting::AllMulticast(on) => expect(link, "all-multicast mode", link.all_multicast, on),
                Setting::TxQueueLen(length) => expect(link, "the queue length", link.tx_queue_len, length),
                _ => Ok(()),
            }
        })
    }

    /// The attributes matter to a link that returns to the node. Sysctls end with the pod.
    fn remove(call: &Call) -> Result<()> {
        restore(call, announce::disable)
    }

    fn gc(call: &Call) -> Result<()> {
        let valid = call.valid_attachments()?;
        let mut failures = Failures::default();
        for path in file::list(&data_dir(call))? {
            let lost = !valid.iter().any(|id| path.ends_with(backup_name(&id.container_id, &id.ifname)));
            if lost && read_backup(&path).is_ok_and(|backup| backup.is_some_and(|b| b.network == call.network)) {
                failures.note(file::remove(&path));
            }
        }
        failures.finish()
    }
}

/// Puts back what the backup holds, and removes it.
fn restore(call: &Call, before_mac_changes: impl Fn(&Pod, &Link) -> Result<()>) -> Result<()> {
    let path = backup_path(call);
    if let Some(backup) = read_backup(&path)?
        && let Some(pod) = Pod::find(call)?
        && let Some(link) = pod.find_link()?
    {
        if backup.mac.is_some() {
            before_mac_changes(&pod, &link)?;
        }
        // A driver that refuses a value will always refuse it, and the pod must still be able to go.
        for error in settings(&backup.into()).iter().filter_map(|setting| pod.netlink.set(&link, &[*setting]).err()) {
            crate::print_to_stderr(format_args!("warning: {error}"));
        }
    }
    Ok(file::remove(&path)?)
}

fn settings(attributes: &Attributes) -> Vec<Setting<'_>> {
    let settings = [
        attributes.mac.as_ref().map(Setting::Mac),
        attributes.promisc.map(Setting::Promiscuous),
        attributes.mtu.map(Setting::Mtu),
        attributes.allmulti.map(Setting::AllMulticast),
        attributes.tx_q_len.map(Setting::TxQueueLen),
    ];
    settings.into_iter().flatten().collect()
}

fn backup_name(container_id: &str, ifname: &str) -> String {
    format!("{container_id}_{ifname}.json")
}

fn backup_path(call: &Call) -> PathBuf {
    data_dir(call).join(backup_name(&call.container_id, &call.ifname))
}

/// A damaged backup has nothing to restore.
fn read_backup(path: &Path) -> Result<Option<Backup>> {
    Ok(file::read(path, json::MAX_INPUT)?.and_then(|content| serde_json::from_slice(&content).ok()))
}

fn check_allowed<'k>(mut keys: impl ExactSizeIterator<Item = &'k str>) -> Result<()> {
    let list = if keys.len() == 0 { None } else { file::read(Path::new(ALLOW_LIST), json::MAX_INPUT)? };
    let Some(list) = list else { return Ok(()) };
    let mut patterns = Vec::new();
    for line in String::from_utf8_lossy(&list).lines().map(str::trim).filter(|line| !line.is_empty()) {
        let invalid = |error| Error::config(format!("{error} (pattern {} in {ALLOW_LIST})", quote(line)));
        patterns.push(regex_lite::Regex::new(line).map_err(invalid)?);
    }
    match keys.find(|key| !patterns.iter().any(|pattern| pattern.is_match(key))) {
        Some(key) => Err(Error::config(format!("sysctl {} is not allowed by {ALLOW_LIST} on this node", quote(key)))),
        None => Ok(()),
    }
}
