//! A stand-in for the kubelet's PodResources socket.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Response};
use prost::encoding::bytes::encode;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

use crate::node::Node;

pub const SOCKET: &str = "/var/lib/kubelet/pod-resources/kubelet.sock";

/// It answers until it is dropped, and then leaves its socket behind.
pub struct Kubelet {
    namespace: String,
    listing: Arc<Mutex<Vec<u8>>>,
    _runtime: Runtime,
}

impl Kubelet {
    pub fn start(node: &Node) -> Self {
        node.host.sh(&format!("mkdir -p $(dirname {SOCKET})"));
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(async { UnixListener::bind(node.host.path(SOCKET)).unwrap() });
        let listing = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&listing);
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(answer(stream, shared.lock().unwrap().clone()));
            }
        });
        Self { namespace: node.name.clone(), listing, _runtime: runtime }
    }

    /// Adds a pod with two containers, both of which have the `holdings`.
    pub fn list(&self, pod: &str, holdings: &[Vec<u8>]) {
        let container = field(3, holdings.concat());
        let pod = [field(1, pod), field(2, &self.namespace), container.clone(), container].concat();
        self.listing.lock().unwrap().extend(field(1, pod));
    }
}

/// A container's devices from a device plugin.
pub fn of_plugin(resource: &str, ids: &[&str]) -> Vec<u8> {
    field(2, [field(1, resource), ids.iter().flat_map(|id| field(2, id)).collect()].concat())
}

/// A container's claim, whose devices have the CDI names `lab.test/net=cdi-DEVICE`. As from a real kubelet, each device
/// also has the names of those before it.
pub fn of_claim(claim: &str, driver: &str, pool: &str, devices: &[&str]) -> Vec<u8> {
    let (mut message, mut names) = (field(2, claim), Vec::new());
    for device in devices {
        names.extend(field(1, field(1, format!("lab.test/net=cdi-{device}"))));
        message.extend(field(4, [names.clone(), field(2, driver), field(3, pool), field(4, device)].concat()));
    }
    field(5, message)
}

/// A string or a message, under its number in the kubelet's api.proto.
fn field(number: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoded = Vec::new();
    encode(number, &content.as_ref().to_vec(), &mut encoded);
    encoded
}

async fn answer(stream: UnixStream, listing: Vec<u8>) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(stream).await?;
    // Dropping a request that is still arriving would reset its stream.
    let mut requests = Vec::new();
    while let Some((request, mut reply)) = connection.accept().await.transpose()? {
        assert_eq!(request.uri().path(), "/v1.PodResourcesLister/List");
        requests.push(request);
        let head = Response::builder().header("content-type", "application/grpc").body(()).unwrap();
        let (mut body, length) = (reply.send_response(head, false)?, u32::try_from(listing.len()).unwrap());
        body.send_data(Bytes::from([&[0][..], &length.to_be_bytes(), &listing].concat()), false)?;
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 0.into());
        body.send_trailers(trailers)?;
    }
    Ok(())
}
