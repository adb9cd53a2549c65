//! What the probe and `kubectl braid` tell each other. They may be of different releases: add keys, and change none.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// How many echo requests a [`Measurement`] counts losses among.
pub const LOSS_SAMPLES: u8 = 10;

/// One line of the probe's output.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Message {
    Interface(Interface),
    /// One for each [`Target`].
    Measurements(Vec<Measurement>),
    /// The pod has no interface of that name.
    NoInterface,
    Error(String),
}

/// The pod's interface, as its kernel has it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Interface {
    pub mac: String,
    pub mtu: u32,
    pub carrier: bool,
    /// Those that can be used, link-local ones too.
    pub addresses: Vec<IpNet>,
    /// Those for which duplicate address detection found another holder.
    pub duplicates: Vec<IpAddr>,
    /// Of every table.
    pub routes: Vec<Route>,
    /// `nodeAccess` makes one for each address of the node's that the pod is to use.
    pub permanent_neighbours: Vec<IpAddr>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    pub gateway: Option<IpAddr>,
}

/// An address to send echo requests to, and the interface's address to send them from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    pub source: IpAddr,
    pub destination: IpAddr,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Measurement {
    pub target: Target,
    /// The MAC address that ARP or neighbour discovery found for the destination itself.
    pub neighbour: Option<String>,
    /// `None` if no request was answered.
    pub replies: Option<Replies>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replies {
    /// The shortest.
    pub round_trip_microseconds: u64,
    /// Of [`LOSS_SAMPLES`] small requests that followed the first reply.
    pub lost: u8,
    /// The largest IP packet that was answered, up to [`Interface::largest_packet`].
    pub largest_packet: u32,
}

impl Interface {
    /// The largest IP packet that it sends in one piece.
    pub fn largest_packet(&self) -> u32 {
        self.mtu.min(u16::MAX.into())
    }
}
