//! Bridge ports and their VLANs.

use std::ops::RangeInclusive;

use netlink_packet_route::RouteNetlinkMessage::{DelLink, NewLink, SetLink};
use netlink_packet_route::link::{BridgeVlanInfoFlags as Flags, LinkAttribute, LinkMessage};
use rtnetlink::{LinkBridgePort, LinkBridgeVlan, LinkUnspec};

use crate::{Link, LinkKind, Netlink, Result};

/// A port's membership of VLANs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortVlan {
    /// The VLAN of the port's untagged frames, in both directions.
    Native(u16),
    Tagged(RangeInclusive<u16>),
}

impl Netlink {
    pub fn enable_vlan_filtering(&self, bridge: &Link) -> Result<()> {
        let info = LinkAttribute::LinkInfo(LinkKind::Bridge { vlan_filtering: true }.info());
        let request = LinkUnspec::new_with_index(bridge.index).append_extra_attribute(info).build();
        self.change(&format!("turning on VLAN filtering on bridge {:?}", bridge.name), &NewLink(request), 0)
    }

    pub fn set_bridge_port(&self, port: &Link, hairpin: bool, isolated: bool) -> Result<()> {
        let request = LinkBridgePort::new(port.index).hairpin(hairpin).isolated(isolated).build();
        self.change(&format!("setting the options of bridge port {:?}", port.name), &NewLink(request), 0)
    }

    /// Adds memberships in order; a later one for the same VLAN replaces an earlier one.
    pub fn add_port_vlans(&self, port: &Link, vlans: &[PortVlan]) -> Result<()> {
        self.change(&format!("adding VLANs to bridge port {:?}", port.name), &SetLink(membership(port, vlans)), 0)
    }

    pub fn clear_port_vlans(&self, port: &Link) -> Result<()> {
        // Within a range, the kernel skips the VLANs that the port is not in. It reports the outcome of the last.
        let request = DelLink(membership(port, &[PortVlan::Tagged(1..=4094)]));
        let cleared = self.change(&format!("removing the VLANs of bridge port {:?}", port.name), &request, 0);
        crate::error::ignore_errors(cleared, &[nix::errno::Errno::ENOENT])
    }
}

fn membership(port: &Link, vlans: &[PortVlan]) -> LinkMessage {
    let request = vlans.iter().fold(LinkBridgeVlan::new(port.index), |request, vlan| match vlan {
        PortVlan::Native(id) => request.vlan(*id, Flags::Pvid | Flags::Untagged),
        PortVlan::Tagged(ids) if ids.start() == ids.end() => request.vlan(*ids.start(), Flags::empty()),
        PortVlan::Tagged(ids) => {
            request.vlan_range_start(*ids.start(), Flags::empty()).vlan_range_end(*ids.end(), Flags::empty())
        }
    });
    request.build()
}
