//! A lease's file. Keys may be added, but any other change needs a new [`VERSION`].
//!
//! These types mirror the daemon's own, so that those can change without changing what another release reads.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use braid_host::sandbox::SandboxIdentity;
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::client::{machine, reply, request};
use crate::{interface, store};

pub(super) const VERSION: u32 = 1;

/// What every version has.
#[derive(Deserialize)]
pub(super) struct Header {
    pub(super) version: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    version: u32,
    #[serde(rename = "holder")]
    owner: Owner,
    #[serde(rename = "grant")]
    ip_settings: IpSettings,
    #[serde(rename = "tenure")]
    state: LeaseState,
    #[serde(rename = "withdrawn")]
    removed_routes: Option<Vec<Route>>,
}

#[derive(Serialize, Deserialize)]
struct Owner {
    key: AttachmentKey,
    pod: String,
    #[serde(rename = "podUID")]
    pod_uid: String,
    interface: Interface,
    profile: ClientProfile,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mac: Option<[u8; 6]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parent: Option<u32>,
    #[serde(default, rename = "detectConflicts", skip_serializing_if = "std::ops::Not::not")]
    detect_conflicts: bool,
}

#[derive(Serialize, Deserialize)]
struct AttachmentKey {
    #[serde(rename = "containerID")]
    container_id: String,
    network: String,
    ifname: String,
}

#[derive(Serialize, Deserialize)]
struct Interface {
    sandbox: SandboxIdentity,
    index: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    parent: Option<Parent>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Parent {
    index: u32,
    child_name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientProfile {
    client_id: Vec<u8>,
    options: BTreeMap<u8, Vec<u8>>,
    #[serde(rename = "inherited")]
    outlives_sandbox: bool,
}

#[derive(Serialize, Deserialize)]
struct IpSettings {
    address: Ipv4Net,
    gateway: Option<Ipv4Addr>,
    routes: Vec<(Ipv4Net, Ipv4Addr)>,
    nameservers: Vec<Ipv4Addr>,
    domain: Option<String>,
    search: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum LeaseState {
    Held(Lease),
    Adopted,
    Lost,
}

/// The times count from the node's boot.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lease {
    server: Ipv4Addr,
    via: Ipv4Addr,
    renew_at: Duration,
    rebind_at: Duration,
    expires_at: Duration,
}

/// A route on the owner's interface.
#[derive(Serialize, Deserialize)]
struct Route {
    destination: IpNet,
    gateway: Option<IpAddr>,
    source: Option<IpAddr>,
    table: u32,
    priority: u32,
    scope: u8,
    protocol: u8,
    onlink: bool,
    mtu: Option<u32>,
    advmss: Option<u32>,
}

/// Converts both ways between a stored struct and the daemon's. A field that either lacks does not compile.
macro_rules! convert {
    ($stored:ident, $live:path, $($field:ident),+) => {
        impl From<$live> for $stored {
            fn from(live: $live) -> Self {
                Self { $($field: live.$field.into()),+ }
            }
        }

        impl From<$stored> for $live {
            fn from(stored: $stored) -> Self {
                Self { $($field: stored.$field.into()),+ }
            }
        }
    };
}

convert!(Owner, store::Owner, key, pod, pod_uid, interface, profile, mac, parent, detect_conflicts);
convert!(AttachmentKey, store::AttachmentKey, container_id, network, ifname);
convert!(Parent, interface::Parent, index, child_name);
convert!(ClientProfile, request::ClientProfile, client_id, options, outlives_sandbox);
convert!(IpSettings, reply::IpSettings, address, gateway, routes, nameservers, domain, search);
convert!(Lease, machine::Lease, server, via, renew_at, rebind_at, expires_at);

impl From<interface::Interface> for Interface {
    fn from(interface::Interface { sandbox, index, parent }: interface::Interface) -> Self {
        Self { sandbox, index, parent: parent.map(Into::into) }
    }
}

impl From<Interface> for interface::Interface {
    fn from(Interface { sandbox, index, parent }: Interface) -> Self {
        Self { sandbox, index, parent: parent.map(Into::into) }
    }
}

impl From<store::Record> for Record {
    fn from(store::Record { owner, ip_settings, state, removed_routes }: store::Record) -> Self {
        let state = match state {
            machine::LeaseState::Held(lease) => LeaseState::Held(lease.into()),
            machine::LeaseState::Adopted => LeaseState::Adopted,
            machine::LeaseState::Lost => LeaseState::Lost,
        };
        let removed_routes = removed_routes.map(|routes| routes.into_iter().map(Route::from).collect());
        Self { version: VERSION, owner: owner.into(), ip_settings: ip_settings.into(), state, removed_routes }
    }
}

impl From<Record> for store::Record {
    fn from(Record { version: _, owner, ip_settings, state, removed_routes }: Record) -> Self {
        let state = match state {
            LeaseState::Held(lease) => machine::LeaseState::Held(lease.into()),
            LeaseState::Adopted => machine::LeaseState::Adopted,
            LeaseState::Lost => machine::LeaseState::Lost,
        };
        let link = owner.interface.index;
        let removed_routes = removed_routes.map(|routes| routes.into_iter().map(|route| route.on(link)).collect());
        Self { owner: owner.into(), ip_settings: ip_settings.into(), state, removed_routes }
    }
}

impl From<braid_netlink::Route> for Route {
    fn from(route: braid_netlink::Route) -> Self {
        let braid_netlink::Route {
            destination, gateway, source, table, priority, protocol, onlink, mtu, advmss, ..
        } = route;
        Self { destination, gateway, source, table, priority, scope: route.scope.into(), protocol, onlink, mtu, advmss }
    }
}

impl Route {
    fn on(self, link: u32) -> braid_netlink::Route {
        let Self { destination, gateway, source, table, priority, scope, protocol, onlink, mtu, advmss } = self;
        let scope = scope.into();
        braid_netlink::Route {
            destination,
            link,
            gateway,
            source,
            table,
            priority,
            scope,
            protocol,
            onlink,
            mtu,
            advmss,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_keys_and_states_that_the_fixture_lacks_keep_their_spelling() {
        let mut file: Value = serde_json::from_str(include_str!("lease-v1.json")).unwrap();
        (file["holder"]["mac"], file["holder"]["parent"]) = (json!([2, 0, 0, 0, 0, 1]), json!(4));
        file["holder"]["detectConflicts"] = true.into();
        file["holder"]["interface"]["parent"] = json!({"index": 4, "childName": "net1"});
        let sandbox = &mut file["holder"]["interface"]["sandbox"];
        (sandbox["bootSource"], sandbox["cookie"]) = (json!("kernel"), json!(9));
        sandbox["nsid"] = json!({"id": 7, "host": {"cookie": 1}});
        for (text, state) in [("adopted", machine::LeaseState::Adopted), ("lost", machine::LeaseState::Lost)] {
            file["tenure"] = text.into();
            let record = store::Record::from(serde_json::from_value::<Record>(file.clone()).unwrap());
            assert_eq!((record.state, record.removed_routes.as_ref().unwrap()[0].link), (state, 3));
            assert_eq!(json!(Record::from(record)), file);
        }
    }
}
