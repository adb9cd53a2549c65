//! Finding, creating, changing and deleting links.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage::{DelLink, GetLink, NewLink as Create, SetLink};
use netlink_packet_route::link::{
    InfoData, InfoVeth, LinkAttribute, LinkExtentMask, LinkFlags, LinkHeader, LinkInfo, LinkMessage,
};
use nix::errno::Errno;
use nix::libc::{
    IF_OPER_UP, IFLA_ADDRESS, IFLA_BROADCAST, IFLA_GROUP, IFLA_IFALIAS, IFLA_IFNAME, IFLA_LINK, IFLA_LINK_NETNSID,
    IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU, IFLA_OPERSTATE, IFLA_TXQLEN, IFNAMSIZ,
};
use rtnetlink::{LinkMessageBuilder, LinkUnspec};

use crate::error::ignore_errors;
use crate::{Error, LinkKind, Mac, Namespace, Netlink, Result, attribute};

const HEADER_LEN: usize = 16;
const RTM_NEWLINKPROP: u16 = 108;
const IFLA_PROP_LIST: u16 = 52;
const IFLA_ALT_IFNAME: u16 = 53;
const ALTIFNAMSIZ: usize = 128;

/// The group ("brai" in ASCII) of the links on a node that Braid made for pods to share. Unlike an alias or an alternative
/// name, a group is set by the request that creates the link, so a killed process cannot leave one unmarked.
pub const SHARED_LINK_GROUP: u32 = 0x6272_6169;

/// A link as it was when it was read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    /// Bytes that are not UTF-8 are replaced.
    pub name: String,
    /// The name as the kernel has it, for paths.
    pub raw_name: OsString,
    pub kind: LinkKind,
    /// Empty on a layer 3 device.
    pub mac: Mac,
    /// The link-layer broadcast address.
    pub broadcast: Mac,
    pub mtu: u32,
    pub tx_queue_len: u32,
    pub alias: String,
    pub group: u32,
    /// Administratively up.
    pub up: bool,
    /// Operationally up: the kernel has seen the carrier and passes traffic.
    pub operational: bool,
    /// Like `operational`, but also true of a link that is up and whose driver reports no state.
    pub running: bool,
    pub promiscuous: bool,
    pub all_multicast: bool,
    /// The bridge, bond or VRF that this link is a port of.
    pub controller: Option<u32>,
    /// The lower link, or a veth's peer.
    pub parent: Option<u32>,
    /// Whether `parent` is an index in another namespace.
    pub parent_is_foreign: bool,
}

/// A link to create. What is left at its default is the kernel's choice.
#[derive(Clone, Debug, Default)]
pub struct NewLink<'a> {
    pub name: &'a str,
    pub kind: LinkKind,
    pub parent: Option<u32>,
    pub mtu: Option<u32>,
    pub mac: Option<Mac>,
    pub tx_queue_len: Option<u32>,
    pub group: Option<u32>,
    /// Where the link is born, if not in the socket's namespace.
    pub namespace: Option<&'a Namespace>,
}

/// One change to a link.
#[derive(Clone, Copy, Debug)]
pub enum Setting<'a> {
    Up(bool),
    Name(&'a str),
    Alias(&'a str),
    Mac(&'a Mac),
    Mtu(u32),
    TxQueueLen(u32),
    Promiscuous(bool),
    AllMulticast(bool),
    /// Whether the link asks and answers by ARP and neighbour discovery.
    Arp(bool),
    Multicast(bool),
    Controller(Option<&'a Link>),
    Namespace(&'a Namespace),
}

impl Netlink {
    pub fn link(&self, name: &str) -> Result<Link> {
        self.find_link(name)?.ok_or_else(|| Error::NoSuchLink(name.to_owned()))
    }

    /// Looks a link up by its name or an alternative name.
    pub fn find_link(&self, name: &str) -> Result<Option<Link>> {
        // The kernel would stop reading at a NUL, and so find a different link.
        if name.is_empty() || name.len() >= ALTIFNAMSIZ || name.contains('\0') {
            return Ok(None);
        }
        let request = if name.len() < IFNAMSIZ {
            LinkUnspec::new_with_name(name)
        } else {
            let alternative = netlink_packet_core::DefaultNla::new(IFLA_ALT_IFNAME, format!("{name}\0").into_bytes());
            LinkMessageBuilder::<LinkUnspec>::new().append_extra_attribute(LinkAttribute::Other(alternative))
        };
        self.get_link(&format!("looking up link {name:?}"), request)
    }

    pub fn link_by_index(&self, index: u32) -> Result<Option<Link>> {
        self.get_link(&format!("looking up link number {index}"), LinkUnspec::new_with_index(index))
    }

    /// For a macvlan, ipvlan or VLAN in a pod: the index of the node's link that it stands on, directly or through
    /// others of these kinds. The kernel deletes it along with that link.
    pub fn parent_on_node(&self, link: &Link) -> Result<Option<u32>> {
        let is_child = matches!(link.kind, LinkKind::Macvlan { .. } | LinkKind::Ipvlan { .. } | LinkKind::Vlan { .. });
        match link.parent.filter(|_| is_child) {
            Some(index) if !link.parent_is_foreign => {
                self.link_by_index(index)?.map_or(Ok(None), |parent| self.parent_on_node(&parent))
            }
            on_node => Ok(on_node),
        }
    }

    pub fn links(&self) -> Result<Vec<Link>> {
        let operation = "listing links";
        let answers = self.dump(operation, &GetLink(without_statistics(LinkMessageBuilder::<LinkUnspec>::new())))?;
        answers.iter().map(|payload| Link::parse(operation, payload)).collect()
    }

    /// Fails with `EEXIST` if the name is taken. On older kernels that includes a name taken in the socket's
    /// namespace when the link is born in another.
    pub fn add_link(&self, link: &NewLink) -> Result<()> {
        let mut message = link.message();
        message.attributes.push(LinkAttribute::LinkInfo(link.kind.info()));
        let operation = format!("creating {} link {:?}", link.kind.name(), link.name);
        self.change(&operation, &Create(message), NLM_F_CREATE | NLM_F_EXCL)
            .map_err(|e| with_module_hint(e, &link.kind))
    }

    /// Creates both ends of a veth pair, each in its own namespace, in one step.
    pub fn add_veth(&self, link: &NewLink, peer: &NewLink) -> Result<()> {
        let mut info = LinkKind::Veth.info();
        info.push(LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer.message()))));
        let mut message = link.message();
        message.attributes.push(LinkAttribute::LinkInfo(info));
        let operation = format!("creating veth pair {:?} and {:?}", link.name, peer.name);
        self.change(&operation, &Create(message), NLM_F_CREATE | NLM_F_EXCL)
            .map_err(|e| with_module_hint(e, &LinkKind::Veth))
    }

    /// Applies changes in one request. The kernel orders them itself: namespace, MAC, MTU, name, alias, flags,
    /// controller, queue length.
    pub fn set(&self, link: &Link, settings: &[Setting]) -> Result<()> {
        let request = settings.iter().fold(LinkUnspec::new_with_index(link.index), |request, s| s.apply(request));
        let changes: Vec<_> = settings.iter().map(Setting::describe).collect();
        self.change(&format!("setting link {:?} {}", link.name, changes.join(", ")), &SetLink(request.build()), 0)
    }

    pub fn set_up(&self, link: &Link) -> Result<()> {
        self.set(link, &[Setting::Up(true)])
    }

    pub fn set_down(&self, link: &Link) -> Result<()> {
        self.set(link, &[Setting::Up(false)])
    }

    /// Gives the link a further name, of up to 127 bytes. Kernels before 5.5 refuse.
    pub fn add_alternative_name(&self, link: &Link, name: &str) -> Result<()> {
        let header = attribute::emit(&LinkHeader { index: link.index, ..LinkHeader::default() });
        let names = attribute::encode(IFLA_ALT_IFNAME, format!("{name}\0").as_bytes());
        let request = [header, attribute::encode(IFLA_PROP_LIST | NLA_F_NESTED, &names)].concat();
        let operation = format!("naming link {:?} {name:?} as well", link.name);
        self.socket().request(&operation, RTM_NEWLINKPROP, NLM_F_CREATE | NLM_F_EXCL, &request).map(drop)
    }

    /// Has the kernel send a gratuitous ARP for each IPv4 address of the link, if its `arp_notify` is set, and an
    /// unsolicited neighbour advertisement for each IPv6 address that is not tentative, if its `ndisc_notify` is.
    ///
    /// The kernel does that when a link-layer address is set, even to the value that it has. The broadcast address is
    /// the one that no driver has a say in. A packet socket would do too, but closing one waits for an RCU grace period.
    pub fn notify_neighbours(&self, link: &Link) -> Result<()> {
        if link.broadcast.as_bytes().is_empty() {
            return Ok(());
        }
        let unchanged = LinkAttribute::Broadcast(link.broadcast.as_bytes().to_vec());
        let request = LinkUnspec::new_with_index(link.index).append_extra_attribute(unchanged).build();
        self.change(&format!("announcing the addresses of link {:?}", link.name), &SetLink(request), 0)
    }

    /// Succeeds if the link is already gone.
    pub fn delete_link(&self, link: &Link) -> Result<()> {
        let request = DelLink(LinkUnspec::new_with_index(link.index).build());
        ignore_errors(self.change(&format!("deleting link {:?}", link.name), &request, 0), &[Errno::ENODEV])
    }

    fn get_link(&self, operation: &str, request: LinkMessageBuilder<LinkUnspec>) -> Result<Option<Link>> {
        match self.request(operation, &GetLink(without_statistics(request)), 0) {
            Ok(answers) => answers.first().map(|payload| Link::parse(operation, payload)).transpose(),
            Err(error) if error.errno() == Some(Errno::ENODEV) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn without_statistics(request: LinkMessageBuilder<LinkUnspec>) -> LinkMessage {
    request.append_extra_attribute(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])).build()
}

impl Link {
    pub(crate) fn parse(operation: &str, payload: &[u8]) -> Result<Self> {
        let header = LinkHeader::parse(payload).map_err(|e| Error::unreadable(operation, e))?;
        let field = |kind| attribute::find(payload.get(HEADER_LEN..)?, &[kind]);
        let word = |kind| attribute::array(field(kind)?, 0).map(u32::from_ne_bytes);
        let raw_name = field(IFLA_IFNAME).unwrap_or_default();
        Ok(Self {
            index: header.index,
            name: attribute::text(raw_name),
            raw_name: OsStr::from_bytes(raw_name.strip_suffix(&[0]).unwrap_or(raw_name)).to_owned(),
            kind: field(IFLA_LINKINFO).map(LinkKind::parse).unwrap_or_default(),
            mac: field(IFLA_ADDRESS).unwrap_or_default().to_vec().into(),
            broadcast: field(IFLA_BROADCAST).unwrap_or_default().to_vec().into(),
            mtu: word(IFLA_MTU).unwrap_or_default(),
            tx_queue_len: word(IFLA_TXQLEN).unwrap_or_default(),
            alias: field(IFLA_IFALIAS).map(attribute::text).unwrap_or_default(),
            group: word(IFLA_GROUP).unwrap_or_default(),
            up: header.flags.contains(LinkFlags::Up),
            operational: field(IFLA_OPERSTATE) == Some(&[IF_OPER_UP as u8]),
            running: header.flags.contains(LinkFlags::Running),
            promiscuous: header.flags.contains(LinkFlags::Promisc),
            all_multicast: header.flags.contains(LinkFlags::Allmulti),
            controller: word(IFLA_MASTER),
            parent: word(IFLA_LINK),
            parent_is_foreign: field(IFLA_LINK_NETNSID).is_some(),
        })
    }
}

impl NewLink<'_> {
    fn message(&self) -> LinkMessage {
        let mut request = LinkUnspec::new_with_name(self.name);
        if let Some(parent) = self.parent {
            request = request.link(parent);
        }
        if let Some(group) = self.group {
            request = request.link_group(group);
        }
        let settings = [
            self.mtu.map(Setting::Mtu),
            self.mac.as_ref().map(Setting::Mac),
            self.tx_queue_len.map(Setting::TxQueueLen),
            self.namespace.map(Setting::Namespace),
        ];
        settings.iter().flatten().fold(request, |request, setting| setting.apply(request)).build()
    }
}

impl Setting<'_> {
    fn apply(&self, request: LinkMessageBuilder<LinkUnspec>) -> LinkMessageBuilder<LinkUnspec> {
        match *self {
            Self::Up(true) => request.up(),
            Self::Up(false) => request.down(),
            Self::Name(name) => request.name(name),
            // Without the NUL that the builder appends, so that an empty alias removes it.
            Self::Alias(alias) => request.append_extra_attribute(LinkAttribute::Other(
                netlink_packet_core::DefaultNla::new(IFLA_IFALIAS, alias.as_bytes().to_vec()),
            )),
            Self::Mac(mac) => request.address(mac.as_bytes().to_vec()),
            Self::Mtu(mtu) => request.mtu(mtu),
            Self::TxQueueLen(length) => request.txqueuelen(length),
            Self::Promiscuous(on) => request.promiscuous(on),
            Self::AllMulticast(on) => request.allmulticast(on),
            Self::Arp(on) => request.arp(on),
            Self::Multicast(on) => request.multicast(on),
            Self::Controller(controller) => request.controller(controller.map_or(0, |link| link.index)),
            Self::Namespace(namespace) => request.setns_by_fd(namespace.as_fd().as_raw_fd()),
        }
    }

    fn describe(&self) -> String {
        let switch = |on| if on { "on" } else { "off" };
        match *self {
            Self::Up(up) => if up { "up" } else { "down" }.to_owned(),
            Self::Name(name) => format!("name {name:?}"),
            Self::Alias(alias) => format!("alias {alias:?}"),
            Self::Mac(mac) => format!("address {mac}"),
            Self::Mtu(mtu) => format!("mtu {mtu}"),
            Self::TxQueueLen(length) => format!("txqueuelen {length}"),
            Self::Promiscuous(on) => format!("promisc {}", switch(on)),
            Self::AllMulticast(on) => format!("allmulticast {}", switch(on)),
            Self::Arp(on) => format!("arp {}", switch(on)),
            Self::Multicast(on) => format!("multicast {}", switch(on)),
            Self::Controller(Some(controller)) => format!("master {:?}", controller.name),
            Self::Controller(None) => "nomaster".to_owned(),
            Self::Namespace(_) => "into another namespace".to_owned(),
        }
    }
}

/// Adds the way out if the kernel lacks a kind of link. A driver that refuses a setting gives the same errno.
fn with_module_hint(error: Error, kind: &LinkKind) -> Error {
    match error {
        Error::Kernel { operation, errno: Errno::EOPNOTSUPP, detail }
            if detail.as_deref() == Some("Unknown device type") =>
        {
            let module = match kind {
                LinkKind::Vlan { .. } => "8021q",
                LinkKind::Bond(_) => "bonding",
                other => other.name(),
            };
            let operation = format!("{operation}; install and load the kernel module {module} on the node");
            Error::Kernel { operation, errno: Errno::EOPNOTSUPP, detail }
        }
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unknown_kind_of_link_names_its_module() {
        let message = |detail: &str, kind| {
            let error =
                Error::Kernel { operation: "creating".into(), errno: Errno::EOPNOTSUPP, detail: Some(detail.into()) };
            with_module_hint(error, &kind).to_string()
        };
        let bond = LinkKind::Bond(crate::kind::Bond::default());
        for (kind, module) in [(LinkKind::Vlan { id: 7 }, "8021q"), (bond, "bonding"), (LinkKind::Dummy, "dummy")] {
            let expected =
                format!("Unknown device type while creating; install and load the kernel module {module} on the node");
            assert_eq!(message("Unknown device type", kind), expected);
        }
        assert_eq!(message("VLANs not supported", LinkKind::Vlan { id: 7 }), "VLANs not supported while creating");
    }
}
