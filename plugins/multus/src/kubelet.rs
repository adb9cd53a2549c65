//! The kubelet's PodResources API, version 1.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::{Code, Error, Result};
use braid_host::root::HostRoot;
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::Endpoint;

use crate::deadline::Deadline;
use crate::device::{self, Device, DeviceAddress, KubeletDevices};
use crate::pod::PodId;

const SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE: usize = 16 << 20;

#[derive(prost::Message)]
struct Listing {
    #[prost(message, repeated, tag = "1")]
    pods: Vec<PodResources>,
}

#[derive(prost::Message)]
struct PodResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(prost::Message)]
struct ContainerResources {
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
    #[prost(message, repeated, tag = "5")]
    claims: Vec<DynamicResource>,
}

#[derive(prost::Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

#[derive(prost::Message)]
struct DynamicResource {
    #[prost(string, tag = "2")]
    claim_name: String,
    #[prost(message, repeated, tag = "4")]
    devices: Vec<ClaimResource>,
}

#[derive(prost::Message)]
struct ClaimResource {
    #[prost(message, repeated, tag = "1")]
    cdi_devices: Vec<CdiDevice>,
    #[prost(string, tag = "2")]
    driver: String,
    #[prost(string, tag = "3")]
    pool: String,
    #[prost(string, tag = "4")]
    device: String,
}

#[derive(prost::Message)]
struct CdiDevice {
    /// `VENDOR/CLASS=ID`.
    #[prost(string, tag = "1")]
    name: String,
}

/// The devices of all of a pod's containers.
pub(crate) async fn devices(host: &HostRoot, pod: &PodId, deadline: Deadline) -> Result<KubeletDevices> {
    let socket = host.locate(Path::new(SOCKET));
    if !socket.exists() {
        return Ok(KubeletDevices { of_plugins: device::from_checkpoint(host, &pod.uid)?, of_claims: Vec::new() });
    }
    // The pod's claims may do without the kubelet, and then need time of their own.
    let timeout = TIMEOUT.min(deadline.time_left() / 2);
    let listed = tokio::time::timeout(timeout, list(socket)).await.unwrap_or_else(|late| Err(late.into()));
    let listing = listed.map_err(|error| {
        Error::new(Code::TRY_AGAIN, format!("cannot get the pod's devices from the kubelet at {SOCKET}: {error}"))
    })?;
    let ours = listing.pods.into_iter().filter(|found| found.name == pod.name && found.namespace == pod.namespace);
    let mut devices = KubeletDevices::default();
    for container in ours.flat_map(|pod| pod.containers) {
        for ContainerDevices { resource, ids } in container.devices {
            devices.of_plugins.extend(ids.into_iter().map(|id| Device { resource: resource.clone(), id }));
        }
        devices.of_claims.extend(container.claims.into_iter().flat_map(devices_of_claim));
    }
    Ok(devices)
}

/// The kubelet repeats a device's CDI names for each later device of its driver, so a name belongs to the first.
fn devices_of_claim(claim: DynamicResource) -> Vec<(Device, DeviceAddress)> {
    let (mut devices, mut seen) = (Vec::new(), HashSet::new());
    for ClaimResource { cdi_devices, driver, pool, device } in claim.devices {
        let address = DeviceAddress { driver, pool, device };
        for CdiDevice { name } in cdi_devices.into_iter().filter(|each| seen.insert(each.name.clone())) {
            match name.split_once('=').filter(|(_, id)| !id.is_empty() && !id.contains('=')) {
                Some((_, id)) => {
                    devices.push((Device { resource: claim.claim_name.clone(), id: id.to_owned() }, address.clone()));
                }
                None => tracing::warn!(claim = claim.claim_name, name, "this is not the name of a CDI device"),
            }
        }
    }
    devices
}

async fn list(socket: PathBuf) -> Result<Listing, tower::BoxError> {
    let connect = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connect).await?;
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_RESPONSE);
    client.ready().await?;
    let method = PathAndQuery::from_static("/v1.PodResourcesLister/List");
    let codec = tonic_prost::ProstCodec::<(), Listing>::default();
    Ok(client.unary(tonic::Request::new(()), method, codec).await?.into_inner())
}
