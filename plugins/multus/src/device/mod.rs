//! A pod's devices, from device plugins and from Dynamic Resource Allocation, and the files that describe them.

mod choice;
mod claims;
mod resource_api;
mod slices;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use braid_cni::{Code, Error, Result, json, quote};
use braid_host::file;
use braid_host::root::HostRoot;
use serde_json::Value;

pub(crate) use self::choice::{AttachmentNames, Need, PodDevices};
pub(crate) use self::claims::Claims;
pub(crate) use self::resource_api::read_claims;
use crate::delegate::Delegate;

const INFO_DIR: &str = "/var/run/k8s.cni.cncf.io/devinfo";

/// The sections of the device information specification, and the keys of each.
const INFO_SECTIONS: [(&str, &[&str]); 4] = [
    ("pci", &["pci-address", "vhost-net", "rdma-device", "pf-pci-address", "representor-device"]),
    ("vdpa", &["parent-device", "driver", "path", "pci-address", "pf-pci-address", "representor-device"]),
    ("vhost-user", &["mode", "path"]),
    ("memif", &["role", "path", "mode"]),
];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Device {
    pub(crate) resource: String,
    pub(crate) id: String,
}

/// How Dynamic Resource Allocation knows a device.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct DeviceAddress {
    pub(crate) driver: String,
    pub(crate) pool: String,
    pub(crate) device: String,
}

/// What the kubelet says that a pod's containers have.
#[derive(Debug, Default)]
pub(crate) struct KubeletDevices {
    pub(crate) of_plugins: Vec<Device>,
    /// The resource is the claim's name, and the id is from a CDI device's name.
    pub(crate) of_claims: Vec<(Device, DeviceAddress)>,
}

/// Puts the resource ahead of the error of a plugin that was allowed to run without a device, and may have needed one.
pub(crate) fn explain_failure(delegate: &Delegate, error: Error) -> Error {
    let Some(resource) = delegate.missing_resource.as_ref().filter(|_| error.code != Code::TRY_AGAIN) else {
        return error;
    };
    let msg =
        format!("the pod has no device of resource {} for this interface. Without it: {}", quote(resource), error.msg);
    Error { msg, ..error }
}

/// Where on the host an attachment's plugins find, and may update, its device's description.
pub(crate) fn info_path(network: &str, container_id: &str, ifname: &str) -> PathBuf {
    Path::new(INFO_DIR).join("cni").join(format!("{network}-{container_id}_{ifname}").replace('/', "-"))
}

fn own_info(host: &HostRoot, delegate: &Delegate) -> PathBuf {
    host.locate(&info_path(&delegate.name, &delegate.attachment.container_id, delegate.ifname()))
}

/// Copies the device plugin's description, if it wrote one, to where the attachment's plugins look.
pub(crate) fn copy_info(host: &HostRoot, delegate: &Delegate) -> Result<()> {
    let Some(Device { resource, id }) = &delegate.device else { return Ok(()) };
    let source = Path::new(INFO_DIR).join("dp").join(format!("{resource}-{id}-device.json").replace('/', "-"));
    if let Some(info) = file::read(&host.locate(&source), json::MAX_INPUT)? {
        file::write_atomic(&own_info(host, delegate), &info, 0o444)?;
    }
    Ok(())
}

pub(crate) fn remove_info(host: &HostRoot, delegate: &Delegate) -> Result<()> {
    Ok(file::remove(&own_info(host, delegate))?)
}

/// The description for network-status. It is optional, so a damaged one is left out.
pub(crate) fn read_info(host: &HostRoot, delegate: &Delegate) -> Option<Value> {
    let text = file::read(&own_info(host, delegate), json::MAX_INPUT).ok()??;
    let info = json::parse(&text, "the device information").inspect_err(|error| tracing::warn!("{error}")).ok()?;
    let info = info.as_object()?;
    let strings = |object: &json::Object, keys: &[&str]| -> json::Object {
        let text = |key: &str| json::get(object, key)?.as_str().filter(|text| !text.is_empty());
        keys.iter().filter_map(|key| Some(((*key).to_owned(), text(key)?.into()))).collect()
    };
    let mut known = strings(info, &["type", "version"]);
    for (name, keys) in INFO_SECTIONS {
        if let Some(section) = json::get(info, name).and_then(Value::as_object) {
            known.insert(name.to_owned(), strings(section, keys).into());
        }
    }
    Some(known.into())
}

/// A pod's devices according to the kubelet's checkpoint, for kubelets that serve no PodResources.
pub(crate) fn from_checkpoint(host: &HostRoot, pod_uid: &str) -> Result<Vec<Device>> {
    #[derive(Default, serde::Deserialize)]
    #[serde(default, rename_all = "lowercase")]
    struct Entry {
        poduid: String,
        resourcename: String,
        /// By NUMA node.
        deviceids: BTreeMap<String, Vec<String>>,
    }
    let path = host.locate(Path::new("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"));
    let Some(text) = file::read(&path, json::MAX_INPUT)? else {
        let message = "the kubelet has neither a PodResources socket nor a device checkpoint in /var/lib/kubelet";
        return Err(Error::new(Code::TRY_AGAIN, message));
    };
    let checkpoint = json::parse(&text, "the kubelet's device checkpoint")?;
    let entries: Option<Vec<Entry>> = json::decode_at(&checkpoint["Data"]["PodDeviceEntries"], "PodDeviceEntries")?;
    let mut devices = Vec::new();
    for entry in entries.into_iter().flatten().filter(|entry| entry.poduid == pod_uid) {
        let ids = entry.deviceids.into_values().flatten();
        devices.extend(ids.map(|id| Device { resource: entry.resourcename.clone(), id }));
    }
    Ok(devices)
}
