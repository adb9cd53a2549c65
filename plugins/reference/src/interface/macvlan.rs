//! `macvlan`: a link with its own MAC address on a parent's segment.

use braid_cni::{CniResult, Interface, Mac, Result, Undo};
use braid_netlink::{Link, LinkKind, MacVlanMode, NewLink};
use serde::Deserialize;

use super::Driver;
use super::master::Master;
use crate::config::{Config, MacRequest, choice, choose_mac, nonzero};
use crate::pod::{Pod, expect};

const MODES: [(&str, MacVlanMode); 4] = [
    ("bridge", MacVlanMode::Bridge),
    ("private", MacVlanMode::Private),
    ("vepa", MacVlanMode::Vepa),
    ("passthru", MacVlanMode::Passthrough),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Macvlan {
    master: Master,
    mode: String,
    mtu: u32,
    #[serde(deserialize_with = "Mac::optional")]
    mac: Option<Mac>,
    bcqueuelen: u32,
    link_in_container: bool,
    runtime_config: MacRequest,
}

impl Macvlan {
    fn mode(&self) -> Result<MacVlanMode> {
        choice("mode", &self.mode, &MODES)
    }
}

impl Config for Macvlan {
    fn validate(&self) -> Result<()> {
        self.mode().map(drop)
    }
}

impl Driver for Macvlan {
    const KIND: Option<&'static str> = Some("macvlan");

    fn create(&self, pod: &Pod, _undo: &mut Undo) -> Result<Vec<Interface>> {
        let child = NewLink {
            kind: LinkKind::Macvlan { mode: self.mode()?, broadcast_queue_len: nonzero(self.bcqueuelen) },
            mtu: nonzero(self.mtu),
            mac: choose_mac(pod.call, &self.mac, &[&self.runtime_config.mac])?,
            ..NewLink::default()
        };
        self.master.create_child(pod, self.link_in_container, child).map(|()| Vec::new())
    }

    fn verify(&self, _pod: &Pod, link: &Link, _result: &CniResult) -> Result<()> {
        let LinkKind::Macvlan { mode, .. } = link.kind else { return Ok(()) };
        expect(link, "the mode", format!("{mode:?}"), format!("{:?}", self.mode()?))
    }
}
