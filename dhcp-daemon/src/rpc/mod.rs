//! Upstream's socket protocol: Go's `net/rpc`, which is an HTTP CONNECT and then a gob stream each way.
//!
//! Either end may be upstream's. Braid adds only what Go ignores: a header in the HTTP answer, by which the plugin
//! knows that it may use two more methods, a timeout in the arguments, and an error code in the response.

mod gob;
mod schema;

use std::io;
use std::path::Path;
use std::time::Duration;

use braid_cni::{Call, CniResult, Code, Error, Verb};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use gob::{Decoder, Encoder, Value};

const CONNECT: &str = "CONNECT /_goRPC_ HTTP/1.0";
const CONNECTED: &str = "HTTP/1.0 200 Connected to Go RPC";
const BRAID_HEADER: &str = "Braid-Protocol: 1";
/// The daemon knows the keys that came after Braid's first release, whose plugin needs the other header as it is.
const REVISION_HEADER: &str = "Braid-Revision: 2";
const MAX_HEAD: usize = 4096;
const FULL_BACKLOG_PAUSE: Duration = Duration::from_millis(20);

/// The first two are upstream's.
const METHODS: [(Verb, &str); 4] = [
    (Verb::Add, "DHCP.Allocate"),
    (Verb::Del, "DHCP.Release"),
    (Verb::Check, "DHCP.Check"),
    (Verb::Gc, "DHCP.Collect"),
];

/// A conversation that ended before its answer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RpcError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("the peer does not speak Go's RPC protocol")]
    WrongProtocol,
    #[error(transparent)]
    Malformed(#[from] gob::Malformed),
}

struct Connection {
    stream: UnixStream,
    decoder: Decoder,
}

impl Connection {
    fn new(stream: UnixStream) -> Self {
        Self { stream, decoder: Decoder::default() }
    }

    /// The lines of an HTTP head. Go ends them with a bare LF.
    async fn head(&mut self) -> Result<Vec<String>, RpcError> {
        let mut bytes = Vec::new();
        while bytes.len() < MAX_HEAD {
            if self.stream.read_buf(&mut bytes).await? == 0 {
                return Err(RpcError::Closed);
            }
            let length = (0..=bytes.len()).find(|&n| bytes[..n].ends_with(b"\n\n") || bytes[..n].ends_with(b"\n\r\n"));
            if let Some(length) = length {
                self.decoder.feed(&bytes[length..]);
                return Ok(String::from_utf8_lossy(&bytes[..length]).lines().map(str::to_owned).collect());
            }
        }
        Err(RpcError::WrongProtocol)
    }

    async fn value(&mut self) -> Result<Value, RpcError> {
        loop {
            if let Some(value) = self.decoder.next()? {
                return Ok(value);
            }
            let mut bytes = Vec::with_capacity(4096);
            if self.stream.read_buf(&mut bytes).await? == 0 {
                return Err(RpcError::Closed);
            }
            self.decoder.feed(&bytes);
        }
    }

    async fn send(&mut self, header_and_body: [(&gob::Type, Value); 2]) -> Result<(), RpcError> {
        let mut encoder = Encoder::default();
        header_and_body.iter().for_each(|(kind, value)| encoder.push(kind, value));
        Ok(self.stream.write_all(&encoder.finish()).await?)
    }
}

/// The plugin's end, good for one call.
pub(crate) struct Client {
    connection: Connection,
    /// Whether the daemon is Braid's, and so knows CHECK, GC and the keys that Braid adds.
    pub(crate) is_braid: bool,
    /// Whether it also knows the keys that came after the first release.
    pub(crate) is_current: bool,
}

impl Client {
    /// Waits for as long as the daemon does not accept or greet, so the caller must set a limit.
    pub(crate) async fn connect(socket: &Path) -> Result<Self, RpcError> {
        let mut connection = loop {
            match UnixStream::connect(socket).await {
                // A full backlog: the daemon exists, and is busy or stuck.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tokio::time::sleep(FULL_BACKLOG_PAUSE).await,
                stream => break Connection::new(stream?),
            }
        };
        connection.stream.write_all(format!("{CONNECT}\n\n").as_bytes()).await?;
        let head = connection.head().await?;
        if head.first().is_none_or(|status| status != CONNECTED) {
            return Err(RpcError::WrongProtocol);
        }
        let has = |header| head.iter().any(|line| line == header);
        Ok(Self { connection, is_braid: has(BRAID_HEADER), is_current: has(REVISION_HEADER) })
    }

    /// Has the daemon do `verb`, and Braid's give up an ADD after `timeout`. DEL and GC give an empty result.
    pub(crate) async fn call(
        mut self,
        verb: Verb,
        call: &Call,
        timeout: Duration,
    ) -> Result<Result<CniResult, Error>, RpcError> {
        let method = METHODS.iter().find(|(known, _)| *known == verb).map_or("", |(_, name)| name);
        let header = Value::record([("ServiceMethod", method.into())]);
        self.connection
            .send([(&schema::REQUEST, header), (&schema::ARGUMENTS, schema::arguments(call, timeout))])
            .await?;
        let header = self.connection.value().await?;
        let body = self.connection.value().await?;
        let code = header.field("Code").uint().try_into().ok().filter(|code| *code != 0).map_or(Code::OTHER, Code);
        Ok(match header.field("Error").text() {
            message if message.is_empty() => schema::read_result(&body),
            message => Err(Error::new(code, message)),
        })
    }
}

/// The daemon's end of one call.
pub(crate) struct Request {
    connection: Connection,
    header: Value,
    /// How long the plugin gives the call, if it says.
    pub(crate) timeout: Option<Duration>,
}

impl Request {
    /// Greets a plugin and reads its call, which may be invalid and still deserves an answer.
    pub(crate) async fn receive(stream: UnixStream) -> Result<(Self, Result<Call, Error>), RpcError> {
        let mut connection = Connection::new(stream);
        if connection.head().await?.first().is_none_or(|line| line != CONNECT) {
            connection.stream.write_all(b"HTTP/1.0 405 Method Not Allowed\n\n").await?;
            return Err(RpcError::WrongProtocol);
        }
        connection.stream.write_all(format!("{CONNECTED}\n{BRAID_HEADER}\n{REVISION_HEADER}\n\n").as_bytes()).await?;
        let header = connection.value().await?;
        let arguments = connection.value().await?;
        let method = header.field("ServiceMethod").text();
        let call = match METHODS.iter().find(|(_, name)| *name == method) {
            Some(&(verb, _)) => schema::read_call(verb, &arguments),
            None => Err(Error::other(format!("the DHCP daemon has no method {}", braid_cni::quote(method)))),
        };
        // Nothing more is decoded, and an ADD may wait for minutes.
        connection.decoder = Decoder::default();
        Ok((Self { connection, header, timeout: schema::read_timeout(&arguments) }, call))
    }

    /// Ends when the plugin has gone, as it does when its runtime gives up.
    pub(crate) async fn abandoned(&mut self) {
        while self.connection.stream.read_u8().await.is_ok() {}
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
        self.connection.send([(&schema::RESPONSE, header), body]).await
    }
}
