//! The client id and the options that an attachment sends to servers, from its config and `CNI_ARGS`.

use std::collections::BTreeMap;

use braid_cni::{Args, Error, Result, quote};
use braid_netconf::dhcp::{CLIENT_ID, ClientIdSource, Config, HOST_NAME, MAX_OPTION};
use sha2::{Digest, Sha256};

use crate::client::ClientProfile;
use crate::client::ipv6::request::option;
use crate::store::AttachmentKey;

const PARAMETER_LIST: u8 = 55;
const DUID_UUID: [u8; 2] = [0, 4];
/// What fits in an Ethernet frame beside the headers and the client's own options.
const MAX_OPTIONS: usize = 1200;

pub(crate) fn profile(config: &Config, key: &AttachmentKey, args: &Args) -> Result<ClientProfile> {
    let mut options = BTreeMap::new();
    if let Some(pod) = args.get("K8S_POD_NAME").filter(|_| config.send_hostname) {
        options.insert(HOST_NAME, host_name(pod));
    }
    for entry in &config.provided {
        let text = args.get(&entry.from_arg).unwrap_or(&entry.value);
        let value: Vec<u8> = entry.id_type.into_iter().chain(text.bytes()).collect();
        if value.len() > MAX_OPTION {
            let name = quote(&entry.from_arg);
            return Err(Error::config(format!("CNI_ARGS {name} is too long for a DHCP option; 255 bytes fit")));
        }
        if !text.is_empty() {
            options.insert(entry.code, value);
        }
    }
    if !config.requested.is_empty() {
        options.insert(PARAMETER_LIST, config.requested.clone());
    }
    // Mask, routers, domain and name servers: what upstream asks for when told to ask for nothing.
    options.entry(PARAMETER_LIST).or_insert_with(|| vec![1, 3, 15, 6]);
    let client_id = options.remove(&CLIENT_ID).map_or_else(|| derive_client_id(config.client_id, key, args), Ok)?;
    let size = options.values().chain([&client_id]).map(|value| value.len() + 2).sum::<usize>();
    if size > MAX_OPTIONS {
        return Err(Error::config(format!("ipam.provide makes {size} bytes of options; {MAX_OPTIONS} fit a packet")));
    }
    Ok(ClientProfile { client_id, options, outlives_sandbox: config.client_id != ClientIdSource::Sandbox })
}

/// The DUID follows from the IPv4 client id, so it is as stable and as distinct. One made from the MAC would be the same
/// for all ipvlans of a parent, and new for each macvlan.
pub(crate) fn ipv6_profile(config: &Config, key: &AttachmentKey, args: &Args) -> Result<ClientProfile> {
    let ipv4 = profile(config, key, args)?;
    // A long network name cuts the interface's off a sandbox's client id.
    let digest = Sha256::digest([&ipv4.client_id[..], b"/", key.ifname.as_bytes()].concat());
    let mut uuid = digest[..16].to_vec();
    // Version 8, which RFC 9562 leaves to its maker, and the variant.
    (uuid[6], uuid[8]) = ((uuid[6] & 0x0f) | 0x80, (uuid[8] & 0x3f) | 0x80);
    let (mut options, mut requested) = (BTreeMap::new(), vec![0, option::SOL_MAX_RT]);
    if config.use_dns {
        requested.extend([0, option::DNS_SERVERS, 0, option::DOMAIN_LIST]);
    }
    let label = args.get("K8S_POD_NAME").filter(|_| config.send_hostname).map(host_name);
    if let Some(label) = label.filter(|label| !label.is_empty()) {
        // Flag S asks the server to register the name, and with no final dot it adds its domain (RFC 4704).
        options.insert(option::CLIENT_FQDN, [&[1, label.len() as u8][..], &label].concat());
        requested.extend([0, option::CLIENT_FQDN]);
    }
    options.insert(option::OPTION_REQUEST, requested);
    Ok(ClientProfile { client_id: [&DUID_UUID[..], &uuid].concat(), options, ..ipv4 })
}

/// Type 0, then `OWNER/NETWORK/INTERFACE`.
fn derive_client_id(source: ClientIdSource, key: &AttachmentKey, args: &Args) -> Result<Vec<u8>> {
    let arg =
        |name| args.get(name).ok_or_else(|| Error::config(format!("ipam.clientID needs {name}, which CNI_ARGS lacks")));
    let container_id = match source {
        ClientIdSource::Sandbox => key.container_id.clone(),
        ClientIdSource::PodUid => arg("K8S_POD_UID")?.to_owned(),
        ClientIdSource::PodName => format!("{}/{}", arg("K8S_POD_NAMESPACE")?, arg("K8S_POD_NAME")?),
    };
    let owner = AttachmentKey { container_id, ..key.clone() };
    let mut id = format!("\0{owner}").into_bytes();
    // Cutting alone could make two pods one. A sandbox's id must stay as upstream makes it, or leases would move.
    if id.len() > MAX_OPTION && source != ClientIdSource::Sandbox {
        let digest = owner.digest();
        id.truncate(MAX_OPTION - digest.len());
        id.extend(digest.bytes());
    }
    id.truncate(MAX_OPTION);
    Ok(id)
}

/// One DNS label, which is what servers register.
fn host_name(pod: &str) -> Vec<u8> {
    let clean: String = pod.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(63).collect();
    clean.trim_matches('-').to_ascii_lowercase().into_bytes()
}

#[cfg(test)]
mod tests;
