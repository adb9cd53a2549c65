//! The kinds of link, and their settings on the wire.

use netlink_packet_route::link::{
    InfoBond, InfoBridge, InfoData, InfoIpVlan, InfoKind, InfoMacVlan, InfoVlan, InfoVrf, LinkInfo,
};
pub use netlink_packet_route::link::{IpVlanMode, MacVlanMode};

use crate::attribute;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    /// Hardware, or the loopback link.
    #[default]
    Device,
    Veth,
    Dummy,
    Ifb,
    Tun,
    Bridge {
        vlan_filtering: bool,
    },
    Macvlan {
        mode: MacVlanMode,
        broadcast_queue_len: Option<u32>,
    },
    Ipvlan {
        mode: IpVlanMode,
    },
    Vlan {
        id: u16,
    },
    Vrf {
        table: u32,
    },
    Bond(Bond),
    Other(String),
}

/// A bond's options, by the kernel's numbers. `None` leaves the kernel's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bond {
    pub mode: u8,
    pub miimon_ms: u32,
    pub fail_over_mac: u8,
    pub all_ports_active: Option<bool>,
    pub tlb_dynamic_lb: Option<bool>,
    pub xmit_hash_policy: Option<u8>,
}

const IFLA_INFO_KIND: u16 = 1;
const IFLA_INFO_DATA: u16 = 2;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_MACVLAN_BC_QUEUE_LEN: u16 = 7;
const IFLA_BOND_MIIMON: u16 = 3;
const IFLA_BOND_FAIL_OVER_MAC: u16 = 13;
const IFLA_BOND_XMIT_HASH_POLICY: u16 = 14;
const IFLA_BOND_ALL_SLAVES_ACTIVE: u16 = 17;
const IFLA_BOND_TLB_DYNAMIC_LB: u16 = 27;
/// The mode of a macvlan, an ipvlan or a bond, the id of a VLAN and the table of a VRF all have this type.
const FIRST_DATA_ATTRIBUTE: u16 = 1;

impl LinkKind {
    /// The name that `ip link add type` uses.
    pub fn name(&self) -> &str {
        match self {
            Self::Device => "device",
            Self::Veth => "veth",
            Self::Dummy => "dummy",
            Self::Ifb => "ifb",
            Self::Tun => "tun",
            Self::Bridge { .. } => "bridge",
            Self::Macvlan { .. } => "macvlan",
            Self::Ipvlan { .. } => "ipvlan",
            Self::Vlan { .. } => "vlan",
            Self::Vrf { .. } => "vrf",
            Self::Bond(_) => "bond",
            Self::Other(name) => name,
        }
    }

    /// Reads only the attributes that are needed: every kernel adds some, and one that the typed parser rejects
    /// must not make a link unusable.
    pub(crate) fn parse(info: &[u8]) -> Self {
        let Some(name) = attribute::find(info, &[IFLA_INFO_KIND]).map(attribute::text) else { return Self::Device };
        let data = |kind| attribute::find(info, &[IFLA_INFO_DATA, kind]);
        let byte = |kind| data(kind)?.first().copied();
        let short = |kind| attribute::array(data(kind)?, 0).map(u16::from_ne_bytes);
        let word = |kind| attribute::array(data(kind)?, 0).map(u32::from_ne_bytes);
        match name.as_str() {
            "veth" => Self::Veth,
            "dummy" => Self::Dummy,
            "ifb" => Self::Ifb,
            "tun" => Self::Tun,
            "bridge" => Self::Bridge { vlan_filtering: byte(IFLA_BR_VLAN_FILTERING) == Some(1) },
            "macvlan" => Self::Macvlan {
                mode: word(FIRST_DATA_ATTRIBUTE).unwrap_or_default().into(),
                broadcast_queue_len: word(IFLA_MACVLAN_BC_QUEUE_LEN),
            },
            "ipvlan" => Self::Ipvlan { mode: short(FIRST_DATA_ATTRIBUTE).unwrap_or_default().into() },
            "vlan" => Self::Vlan { id: short(FIRST_DATA_ATTRIBUTE).unwrap_or_default() },
            "vrf" => Self::Vrf { table: word(FIRST_DATA_ATTRIBUTE).unwrap_or_default() },
            "bond" => Self::Bond(Bond {
                mode: byte(FIRST_DATA_ATTRIBUTE).unwrap_or_default(),
                miimon_ms: word(IFLA_BOND_MIIMON).unwrap_or_default(),
                fail_over_mac: byte(IFLA_BOND_FAIL_OVER_MAC).unwrap_or_default(),
                all_ports_active: byte(IFLA_BOND_ALL_SLAVES_ACTIVE).map(|value| value != 0),
                tlb_dynamic_lb: byte(IFLA_BOND_TLB_DYNAMIC_LB).map(|value| value != 0),
                xmit_hash_policy: byte(IFLA_BOND_XMIT_HASH_POLICY),
            }),
            _ => Self::Other(name),
        }
    }

    pub(crate) fn info(&self) -> Vec<LinkInfo> {
        let data = match self {
            // A kernel built without VLAN filtering rejects the attribute, even when it says "off".
            Self::Bridge { vlan_filtering: true } => Some(InfoData::Bridge(vec![InfoBridge::VlanFiltering(true)])),
            Self::Macvlan { mode, broadcast_queue_len } => Some(InfoData::MacVlan(
                [InfoMacVlan::Mode(*mode)]
                    .into_iter()
                    .chain(broadcast_queue_len.map(InfoMacVlan::BcQueueLen))
                    .collect(),
            )),
            Self::Ipvlan { mode } => Some(InfoData::IpVlan(vec![InfoIpVlan::Mode(*mode)])),
            Self::Vlan { id } => Some(InfoData::Vlan(vec![InfoVlan::Id(*id)])),
            Self::Vrf { table } => Some(InfoData::Vrf(vec![InfoVrf::TableId(*table)])),
            Self::Bond(bond) => Some(InfoData::Bond(bond.info())),
            _ => None,
        };
        [LinkInfo::Kind(InfoKind::Other(self.name().to_owned()))].into_iter().chain(data.map(LinkInfo::Data)).collect()
    }
}

impl Bond {
    fn info(&self) -> Vec<InfoBond> {
        let mut options = vec![
            InfoBond::Mode(self.mode.into()),
            InfoBond::MiiMon(self.miimon_ms),
            InfoBond::FailOverMac(self.fail_over_mac.into()),
        ];
        options.extend(self.all_ports_active.map(|on| InfoBond::AllPortsActive(u8::from(on).into())));
        options.extend(self.tlb_dynamic_lb.map(InfoBond::TlbDynamicLb));
        options.extend(self.xmit_hash_policy.map(|policy| InfoBond::XmitHashPolicy(policy.into())));
        options
    }
}
