//! `tap`: a persistent tap device for a program in the pod to open.

use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use braid_cni::{Error, Interface, Result, Undo, json, names, quote};
use braid_host::file::FileError;
use braid_netconf::config::{choose_mac, nonzero};
use braid_netconf::tap::Tap;
use braid_netlink::Setting;
use nix::libc::{IFF_MULTI_QUEUE, IFF_NO_PI, IFF_TAP, IFF_TUN_EXCL, IFF_VNET_HDR};
use serde::{Deserialize, Serialize};

use super::Driver;
use crate::pod::Pod;

/// The name under which this executable creates one device and exits.
pub(crate) const HELPER: &str = "tap-helper";

#[derive(Serialize, Deserialize)]
struct Device {
    name: String,
    flags: i32,
    owner: Option<u32>,
    group: Option<u32>,
}

impl Driver for Tap {
    const KIND: Option<&'static str> = Some("tun");

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let mac = choose_mac(pod.call, &self.mac, &[&self.runtime_config.mac])?;
        let bridge = pod.netlink.find_link(&self.bridge)?;
        if bridge.is_none() && !self.bridge.is_empty() {
            return Err(Error::config(format!("bridge {} does not exist in the pod", quote(&self.bridge))));
        }
        let device = Device { name: pod.call.ifname.clone(), flags: flags(self), owner: self.owner, group: self.group };
        pod.inside(|| match self.selinux_context.as_str() {
            "" => device.create(),
            context => device.create_in_context(context),
        })?;
        let settings = [
            Some(Setting::Up(true)),
            mac.as_ref().map(Setting::Mac),
            nonzero(self.mtu).map(Setting::Mtu),
            bridge.as_ref().map(|bridge| Setting::Controller(Some(bridge))),
        ];
        pod.netlink.set(&pod.link()?, &settings.into_iter().flatten().collect::<Vec<_>>())?;
        Ok(Vec::new())
    }
}

/// Upstream creates the device in two ways whose flags differ, and programs in pods have come to expect each.
fn flags(config: &Tap) -> i32 {
    let direct = config.owner.is_some() && config.group.is_some() && config.selinux_context.is_empty();
    let queues = if config.multi_queue { IFF_MULTI_QUEUE | IFF_NO_PI } else { 0 };
    IFF_TAP | IFF_TUN_EXCL | queues | if direct { IFF_VNET_HDR } else { IFF_NO_PI }
}

pub(crate) fn run_helper() -> Result<()> {
    let request = std::env::args_os().nth(1).unwrap_or_default();
    let device: Device = json::decode(&json::parse(request.as_encoded_bytes(), "the argument")?)?;
    names::check_interface(&device.name)?;
    device.create()
}

impl Device {
    /// SELinux labels a tap after the process that creates it, and a process gets a new label only when it starts.
    fn create_in_context(&self, context: &str) -> Result<()> {
        if Path::new("/sys/fs/selinux/enforce").exists() {
            // This applies to the calling thread alone, which ends with this work.
            let label = Path::new("/proc/thread-self/attr/exec");
            let set = std::fs::write(label, context).map_err(FileError::during("write", label));
            set.map_err(|error| Error::from(error).within(format_args!("selinuxContext {}", quote(context))))?;
        }
        let program = Path::new("/proc/self/exe");
        let request = serde_json::json!(self).to_string();
        let mut command = Command::new(program);
        let output = braid_cni::exec::confine(command.arg0(HELPER).arg(request), None).and_then(|()| command.output());
        let output = output.map_err(FileError::during("run", program))?;
        if output.status.success() {
            return Ok(());
        }
        let cause = format!("{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status);
        Err(Error::other(cause).within(format_args!("selinuxContext {}", quote(context))))
    }

    /// Creates the device in the calling thread's namespace. It persists only if every step succeeds.
    #[allow(unsafe_code)]
    fn create(&self) -> Result<()> {
        use nix::libc::{IFNAMSIZ, TUNSETGROUP, TUNSETIFF, TUNSETOWNER, TUNSETPERSIST, c_ulong, ifreq, ioctl};

        let path = Path::new("/dev/net/tun");
        let control = OpenOptions::new().read(true).write(true).open(path).map_err(FileError::during("open", path))?;
        let outcome = |status| {
            nix::errno::Errno::result(status)
                .map_err(|errno| Error::other(format!("{} while creating tap {}", errno.desc(), quote(&self.name))))
        };
        let mut request = [0; size_of::<ifreq>()];
        request.iter_mut().zip(self.name.bytes().take(IFNAMSIZ - 1)).for_each(|(slot, byte)| *slot = byte);
        request[IFNAMSIZ..IFNAMSIZ + 2].copy_from_slice(&(self.flags as u16).to_ne_bytes());
        // SAFETY: the descriptor is open, and the kernel reads and writes one `ifreq`, which is the buffer's size.
        outcome(unsafe { ioctl(control.as_raw_fd(), TUNSETIFF, request.as_mut_ptr()) })?;
        for (command, value) in [(TUNSETOWNER, self.owner), (TUNSETGROUP, self.group), (TUNSETPERSIST, Some(1))] {
            let Some(value) = value else { continue };
            // SAFETY: the descriptor is open, and these commands take a number, not a pointer.
            outcome(unsafe { ioctl(control.as_raw_fd(), command, c_ulong::from(value)) })?;
        }
        Ok(())
    }
}
