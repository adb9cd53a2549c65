//! The kubelet's PodResources API, version 1.

use std::path::{Path, PathBuf};
use std::time::Duration;

use braid_cni::{Code, Error, Result};
use braid_host::root::HostRoot;
use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::Endpoint;

use crate::device::{self, Device};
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
}

#[derive(prost::Message)]
struct ContainerDevices {
    #[prost(string, tag = "1")]
    resource: String,
    #[prost(string, repeated, tag = "2")]
    ids: Vec<String>,
}

/// The devices of all of a pod's containers.
pub(crate) async fn devices(host: &HostRoot, pod: &PodId) -> Result<Vec<Device>> {
    let socket = host.locate(Path::new(SOCKET));
    if !socket.exists() {
        return device::from_checkpoint(host, &pod.uid);
    }
    let listed = tokio::time::timeout(TIMEOUT, list(socket)).await.unwrap_or_else(|late| Err(late.into()));
    let listing = listed.map_err(|error| {
        Error::new(Code::TRY_AGAIN, format!("cannot get the pod's devices from the kubelet at {SOCKET}: {error}"))
    })?;
    let ours = listing.pods.into_iter().filter(|found| found.name == pod.name && found.namespace == pod.namespace);
    let mut devices = Vec::new();
    for ContainerDevices { resource, ids } in ours.flat_map(|pod| pod.containers).flat_map(|each| each.devices) {
        devices.extend(ids.into_iter().map(|id| Device { resource: resource.clone(), id }));
    }
    Ok(devices)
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
