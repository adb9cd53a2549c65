//! A small device plugin, for a real kubelet. It tells a container its devices in the variable `DEVICES`.

use std::collections::HashMap;
use std::path::Path;

use bytes::{BufMut, Bytes, BytesMut};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, Request, Response};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

const ENDPOINT: &str = "lab.sock";
/// A flag for compression, and a length.
const FRAME_HEAD: usize = 5;

#[derive(Message)]
struct Registration {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    endpoint: String,
    #[prost(string, tag = "3")]
    resource: String,
}

#[derive(Message)]
struct Devices {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

#[derive(Message)]
struct AllocateRequest {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Ids>,
}

#[derive(Message)]
struct Ids {
    #[prost(string, repeated, tag = "1")]
    ids: Vec<String>,
}

#[derive(Message)]
struct AllocateResponse {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<Environment>,
}

#[derive(Message)]
struct Environment {
    #[prost(map = "string, string", tag = "1")]
    variables: HashMap<String, String>,
}

/// It serves until it is dropped.
pub struct DevicePlugin {
    _runtime: Runtime,
}

impl DevicePlugin {
    /// Offers the devices `ids` as `resource` to the kubelet whose socket is in `dir`.
    pub fn register(dir: &Path, resource: &str, ids: &'static [&'static str]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        runtime.block_on(async {
            tokio::spawn(serve(UnixListener::bind(dir.join(ENDPOINT)).unwrap(), ids));
            let kubelet = UnixStream::connect(dir.join("kubelet.sock")).await.unwrap();
            let (mut client, connection) = h2::client::handshake(kubelet).await.unwrap();
            tokio::spawn(connection);
            let head = Request::post("http://localhost/v1beta1.Registration/Register");
            let head = head.header("content-type", "application/grpc").body(()).unwrap();
            let (reply, mut request) = client.send_request(head, false).unwrap();
            let message =
                Registration { version: "v1beta1".into(), endpoint: ENDPOINT.into(), resource: resource.into() };
            request.send_data(frame(&message), true).unwrap();
            let (head, mut body) = reply.await.unwrap().into_parts();
            read(&mut body).await;
            let outcome = body.trailers().await.unwrap().unwrap_or(head.headers);
            assert_eq!(outcome["grpc-status"], "0", "{outcome:?}");
        });
        Self { _runtime: runtime }
    }
}

async fn serve(listener: UnixListener, ids: &'static [&'static str]) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut connection = h2::server::handshake(stream).await.unwrap();
            while let Some(Ok((request, reply))) = connection.accept().await {
                tokio::spawn(answer(request, reply, ids));
            }
        });
    }
}

async fn answer(mut request: Request<RecvStream>, mut reply: SendResponse<Bytes>, ids: &[&str]) {
    let input = read(request.body_mut()).await;
    let head = Response::builder().header("content-type", "application/grpc").body(()).unwrap();
    let mut body = reply.send_response(head, false).unwrap();
    match request.uri().path().rsplit('/').next() {
        Some("ListAndWatch") => {
            let devices = ids.iter().map(|&id| Device { id: id.into(), health: "Healthy".into() }).collect();
            body.send_data(frame(&Devices { devices }), false).unwrap();
            // The kubelet withdraws the devices when this stream ends.
            std::future::pending().await
        }
        Some("Allocate") => {
            let asked = AllocateRequest::decode(&input[FRAME_HEAD..]).unwrap().containers.into_iter();
            let containers =
                asked.map(|Ids { ids }| Environment { variables: [("DEVICES".into(), ids.join(" "))].into() });
            finish(body, &AllocateResponse { containers: containers.collect() });
        }
        _ => finish(body, &()),
    }
}

fn finish(mut body: SendStream<Bytes>, message: &impl Message) {
    body.send_data(frame(message), false).unwrap();
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", 0.into());
    body.send_trailers(trailers).unwrap();
}

fn frame(message: &impl Message) -> Bytes {
    let mut framed = BytesMut::new();
    framed.put_u8(0);
    framed.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut framed).unwrap();
    framed.freeze()
}

async fn read(body: &mut RecvStream) -> Vec<u8> {
    let mut all = Vec::new();
    while let Some(Ok(chunk)) = body.data().await {
        all.extend_from_slice(&chunk);
    }
    all
}
