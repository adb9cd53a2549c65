//! `host-device`: moves one of the node's links into the pod.

use std::path::{Path, PathBuf};

use braid_cni::{Call, Error, Interface, Mac, Result, Undo, names, quote};
use braid_host::file;
use braid_netconf::host_device::HostDevice;
use braid_netlink::{Link, Netlink, Setting};

use super::{Driver, node_link};
use crate::kubevirt;
use crate::owners::{ChangedMac, Owner, OwnerStore};
use crate::pod::Pod;

const OWNERS: OwnerStore = OwnerStore("host-device");
const USER_SPACE_DRIVERS: [&str; 3] = ["vfio-pci", "uio_pci_generic", "igb_uio"];
const SYSFS: &str = "/sys";

/// A device's directory in sysfs.
#[derive(Debug, PartialEq)]
enum BusDevice {
    Pci(PathBuf),
    Auxiliary(PathBuf),
}

impl Driver for HostDevice {
    const KIND: Option<&'static str> = None;
    const NEGOTIATES_CARRIER: bool = true;

    fn create<'a>(&self, pod: &'a Pod, undo: &mut Undo<'a>) -> Result<Vec<Interface>> {
        if !self.has_user_space_driver()? {
            node_link::move_to_pod(pod, &find_link(self, &pod.host)?, &pod.call.ifname, undo)?;
        }
        Ok(Vec::new())
    }

    fn save_mac(pod: &Pod, link: &Link, new: &Mac) -> Result<()> {
        let mut owner = OWNERS.owner(pod.call)?;
        owner.changed_mac = Some(ChangedMac { original: link.mac.to_string(), assigned: new.to_string() });
        OWNERS.write(&owner)
    }

    fn has_user_space_driver(&self) -> Result<bool> {
        in_user_space(self, Path::new(SYSFS))
    }

    /// A link whose alias is no link's name did not come from the node, and belongs to another network.
    fn remove(pod: &Pod) -> Result<()> {
        let (named, bridged) = (pod.find_link()?, kubevirt::bridged_link(pod)?);
        if let Some(dummy) = named.as_ref().filter(|_| bridged.is_some()) {
            pod.netlink.delete_link(dummy)?;
        }
        let Some(link) = bridged.or(named).filter(|link| names::check_interface(&link.alias).is_ok()) else {
            return Ok(());
        };
        if let Some(changed) = OWNERS.owner(pod.call)?.changed_mac {
            // A link that is up would announce the change.
            pod.netlink.set_down(&link)?;
            restore_mac(&pod.netlink, &link, &changed)?;
        }
        node_link::move_to_node(pod, &link, &link.alias)
    }

    fn clean_node(call: &Call) -> Result<()> {
        release(&OWNERS.owner(call)?)
    }

    fn gc(call: &Call) -> Result<()> {
        OWNERS.stale(call)?.iter().try_for_each(release)
    }
}

/// Removes the record. If the namespace ended before DEL, the kernel has returned the link with the pod's address, and
/// under another name.
fn release(owner: &Owner) -> Result<()> {
    let Some(changed) = &owner.changed_mac else { return Ok(()) };
    let host = Netlink::open()?;
    if let Some(link) = host.links()?.iter().find(|link| link.mac.to_string() == changed.assigned) {
        restore_mac(&host, link, changed)?;
    }
    OWNERS.remove(owner)
}

/// A driver that refuses the value will always refuse it, and the pod must still be able to go.
fn restore_mac(netlink: &Netlink, link: &Link, changed: &ChangedMac) -> Result<()> {
    if let Err(error) = netlink.set(link, &[Setting::Mac(&changed.original.parse()?)]) {
        crate::print_to_stderr(format_args!("warning: {error}"));
    }
    Ok(())
}

fn bus_device(config: &HostDevice, sysfs: &Path) -> Result<Option<BusDevice>> {
    let assigned = &config.runtime_config.device_id;
    let id = if assigned.is_empty() { &config.pci_bus_id } else { assigned };
    if id.is_empty() {
        return Ok(None);
    }
    let on = |bus| Some(sysfs.join("bus").join(bus).join("devices").join(id)).filter(|path| path.exists());
    let auxiliary = || on("auxiliary").filter(|_| !assigned.is_empty()).map(BusDevice::Auxiliary);
    let found = on("pci").map(BusDevice::Pci).or_else(auxiliary);
    found.map(Some).ok_or_else(|| Error::config(format!("device {} does not exist on this node", quote(id))))
}

fn in_user_space(config: &HostDevice, sysfs: &Path) -> Result<bool> {
    let Some(BusDevice::Pci(device)) = bus_device(config, sysfs)? else { return Ok(config.dpdk_mode) };
    let driver = std::fs::read_link(device.join("driver")).unwrap_or_default();
    Ok(USER_SPACE_DRIVERS.iter().any(|name| driver.ends_with(name)))
}

/// The first selector that is set decides.
fn find_link(config: &HostDevice, host: &Netlink) -> Result<Link> {
    let (found, sought) = match &config.hwaddr {
        Some(mac) if config.device.is_empty() => {
            (host.links()?.into_iter().find(|link| link.mac == *mac), format!("with address {mac}"))
        }
        _ => {
            let name = link_name(config, Path::new(SYSFS))?;
            (host.find_link(&name)?, quote(name))
        }
    };
    found.ok_or_else(|| Error::config(format!("there is no link {sought} on this node; another pod may have it")))
}

fn link_name(config: &HostDevice, sysfs: &Path) -> Result<String> {
    if !config.device.is_empty() {
        return Ok(config.device.clone());
    }
    let device = match bus_device(config, sysfs)? {
        _ if !config.kernelpath.is_empty() => PathBuf::from(&config.kernelpath),
        Some(BusDevice::Pci(path) | BusDevice::Auxiliary(path)) => path,
        None => return Err(Error::config("no device is chosen; set device, hwaddr, kernelpath or pciBusID")),
    };
    let is_virtio = |path: &PathBuf| path.file_name().is_some_and(|n| n.as_encoded_bytes().starts_with(b"virtio"));
    for directory in [device.clone()].into_iter().chain(file::list(&device)?.into_iter().filter(is_virtio)) {
        if let Some(name) = file::list(&directory.join("net"))?.first().and_then(|path| path.file_name()) {
            return Ok(name.to_string_lossy().into_owned());
        }
    }
    let device = quote(device.to_string_lossy());
    Err(Error::config(format!("device {device} has no link on this node; another pod may have it")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A stand-in for sysfs, since tests have no PCI devices to spare.
    fn sysfs() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for directory in [
            "bus/pci/devices/0000:03:00.1/net/ens3f1",
            "bus/pci/devices/0000:00:04.0/virtio2/net/ens4",
            "bus/pci/devices/0000:03:02.0",
            "bus/auxiliary/devices/mlx5_core.sf.4/net/enp3s0f0s4",
        ] {
            std::fs::create_dir_all(root.path().join(directory)).unwrap();
        }
        let driver = root.path().join("bus/pci/devices/0000:03:02.0/driver");
        std::os::unix::fs::symlink("../../drivers/vfio-pci", driver).unwrap();
        root
    }

    fn config(value: Value) -> HostDevice {
        braid_cni::json::decode(&value).unwrap()
    }

    #[test]
    fn pci_virtio_and_auxiliary_devices_lead_to_their_links() {
        let sysfs = sysfs();
        for (value, name) in [
            (json!({"pciBusID": "0000:03:00.1"}), "ens3f1"),
            (json!({"pciBusID": "0000:03:00.1", "runtimeConfig": {"deviceID": "0000:00:04.0"}}), "ens4"),
            (json!({"pciBusID": "0000:03:00.1", "runtimeConfig": {"deviceID": "mlx5_core.sf.4"}}), "enp3s0f0s4"),
            (json!({"device": "eth7", "pciBusID": "0000:03:00.1"}), "eth7"),
        ] {
            assert_eq!(link_name(&config(value), sysfs.path()).unwrap(), name);
        }
        assert!(link_name(&config(json!({"pciBusID": "mlx5_core.sf.4"})), sysfs.path()).is_err());
    }

    #[test]
    fn a_pci_devices_driver_outranks_the_dpdk_key() {
        let sysfs = sysfs();
        let in_user_space = |value| in_user_space(&config(value), sysfs.path()).unwrap();
        assert!(in_user_space(json!({"pciBusID": "0000:03:02.0"})));
        assert!(!in_user_space(json!({"pciBusID": "0000:03:00.1", "dpdkmode": true})));
        assert!(in_user_space(json!({"device": "eth7", "dpdkmode": true})));
    }
}
