//! The client id and the options that an attachment sends to servers, from its config and `CNI_ARGS`.

use std::collections::BTreeMap;

use braid_cni::{Args, Error, Result, quote};
use braid_netconf::dhcp::{CLIENT_ID, ClientIdSource, Config, HOST_NAME, MAX_OPTION};

use crate::client::request::ClientProfile;
use crate::store::AttachmentKey;

const PARAMETER_LIST: u8 = 55;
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
