//! The daemon's end of the socket.

use std::time::Duration;

use braid_cni::{Call, CniResult, Error};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::gob::{Decoder, Value};
use super::{
    BRAID_HEADER, CONNECT, CONNECTED, METHODS, READ_SIZE, REVISION_HEADER, RpcError, encode, schema, split_head,
};

/// One call.
pub(crate) struct Request {
    stream: UnixStream,
    header: Value,
    pub(crate) caller: Caller,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Caller {
    /// How long the plugin gives the call, if it says.
    pub(crate) timeout: Option<Duration>,
    /// Whether the plugin knows IPv6.
    pub(crate) is_current: bool,
}

impl Request {
    /// Greets a plugin and reads its call, which may be invalid and still deserves an answer.
    pub(crate) async fn receive(mut stream: UnixStream) -> Result<(Self, Result<Call, Error>), RpcError> {
        let (mut decoder, mut received) = (Decoder::default(), Vec::new());
        let head = loop {
            received.extend(read_some(&mut stream).await?);
            if let Some(head) = split_head(&received, &mut decoder)? {
                break head;
            }
        };
        if head.first().is_none_or(|line| line != CONNECT) {
            stream.write_all(b"HTTP/1.0 405 Method Not Allowed\n\n").await?;
            return Err(RpcError::WrongProtocol);
        }
        stream.write_all(format!("{CONNECTED}\n{BRAID_HEADER}\n{REVISION_HEADER}\n\n").as_bytes()).await?;
        let header = value(&mut stream, &mut decoder).await?;
        let arguments = value(&mut stream, &mut decoder).await?;
        let method = header.field("ServiceMethod").text();
        let call = match METHODS.iter().find(|(_, name)| *name == method) {
            Some(&(verb, _)) => schema::read_call(verb, &arguments),
            None => Err(Error::other(format!("the DHCP daemon has no method {}", braid_cni::quote(method)))),
        };
        let caller = Caller { timeout: schema::read_timeout(&arguments), is_current: schema::is_current(&arguments) };
        Ok((Self { stream, header, caller }, call))
    }

    /// Ends when the plugin has gone, as it does when its runtime gives up.
    pub(crate) async fn abandoned(&mut self) {
        while self.stream.read_u8().await.is_ok() {}
    }

    pub(crate) async fn answer(mut self, outcome: Result<Option<CniResult>, Error>) -> Result<(), RpcError> {
        let error = outcome.as_ref().err();
        let header = Value::record([
            ("ServiceMethod", self.header.field("ServiceMethod").clone()),
            ("Seq", self.header.field("Seq").clone()),
            ("Error", error.map_or(Value::Zero, |error| error.to_string().as_str().into())),
            ("Code", error.map_or(Value::Zero, |error| Value::Uint(error.code.0.into()))),
        ]);
        let body = match &outcome {
            Ok(Some(result)) => (&schema::RESULT, schema::result(result)),
            Ok(None) | Err(_) => (&schema::NOTHING, Value::Zero),
        };
        Ok(self.stream.write_all(&encode([(&schema::RESPONSE, header), body])).await?)
    }
}

async fn value(stream: &mut UnixStream, decoder: &mut Decoder) -> Result<Value, RpcError> {
    loop {
        match decoder.next()? {
            Some(value) => return Ok(value),
            None => decoder.feed(&read_some(stream).await?),
        }
    }
}

async fn read_some(stream: &mut UnixStream) -> Result<Vec<u8>, RpcError> {
    let mut bytes = Vec::with_capacity(READ_SIZE);
    if stream.read_buf(&mut bytes).await? == 0 { Err(RpcError::Closed) } else { Ok(bytes) }
}
