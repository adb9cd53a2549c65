//! The plugin's end of the socket. It blocks, so that a plugin need not start an I/O runtime.

use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use braid_cni::{Call, CniResult, Code, Error, Verb};
use braid_host::socket::Connection;

use super::gob::{Decoder, Value};
use super::{
    BRAID_HEADER, CONNECT, CONNECTED, METHODS, READ_SIZE, REVISION_HEADER, RpcError, encode, schema, split_head,
};

/// A connection that is good for one call.
pub(crate) struct Client {
    stream: Connection,
    decoder: Decoder,
    /// Whether the daemon is Braid's, and so knows CHECK, GC and the keys that Braid adds.
    pub(crate) is_braid: bool,
    /// Whether it also knows the keys that came after the first release.
    pub(crate) is_current: bool,
}

impl Client {
    /// Waits up to `limit` for the daemon to accept and greet.
    pub(crate) fn connect(socket: &Path, limit: Duration) -> Result<Self, RpcError> {
        let (mut stream, mut decoder, mut received) =
            (Connection::open(socket, limit)?, Decoder::default(), Vec::new());
        stream.write_all(format!("{CONNECT}\n\n").as_bytes())?;
        let head = loop {
            received.extend(read_some(&mut stream)?);
            if let Some(head) = split_head(&received, &mut decoder)? {
                break head;
            }
        };
        if head.first().is_none_or(|status| status != CONNECTED) {
            return Err(RpcError::WrongProtocol);
        }
        let has = |header| head.iter().any(|line| line == header);
        Ok(Self { stream, decoder, is_braid: has(BRAID_HEADER), is_current: has(REVISION_HEADER) })
    }

    /// Has the daemon do `verb`, and waits up to `limit`. Braid's daemon gives up an ADD after `for_daemon`. DEL and GC
    /// give an empty result.
    pub(crate) fn call(
        mut self,
        verb: Verb,
        call: &Call,
        limit: Duration,
        for_daemon: Duration,
    ) -> Result<Result<CniResult, Error>, RpcError> {
        let method = METHODS.iter().find(|(known, _)| *known == verb).map_or("", |(_, name)| name);
        let header = Value::record([("ServiceMethod", method.into())]);
        let arguments = schema::arguments(call, for_daemon);
        self.stream.restart_timeout(limit);
        self.stream.write_all(&encode([(&schema::REQUEST, header), (&schema::ARGUMENTS, arguments)]))?;
        let (header, body) = (self.value()?, self.value()?);
        let code = header.field("Code").uint().try_into().ok().filter(|code| *code != 0).map_or(Code::OTHER, Code);
        Ok(match header.field("Error").text() {
            message if message.is_empty() => schema::read_result(&body),
            message => Err(Error::new(code, message)),
        })
    }

    fn value(&mut self) -> Result<Value, RpcError> {
        loop {
            match self.decoder.next()? {
                Some(value) => return Ok(value),
                None => self.decoder.feed(&read_some(&mut self.stream)?),
            }
        }
    }
}

fn read_some(stream: &mut Connection) -> Result<Vec<u8>, RpcError> {
    let mut bytes = [0; READ_SIZE];
    match stream.read(&mut bytes)? {
        0 => Err(RpcError::Closed),
        count => Ok(bytes[..count].to_vec()),
    }
}
