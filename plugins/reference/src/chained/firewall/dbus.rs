//! Just enough D-Bus to call a method with strings and read a boolean.
//!
//! A full client would bring an asynchronous runtime into every plugin, for the sake of three calls.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use braid_host::socket::Connection;

use crate::wait;

const DEFAULT_SOCKET: &str = "/var/run/dbus/system_bus_socket";
/// For one call, as in libdbus.
const TIMEOUT: Duration = Duration::from_secs(25);
const LARGEST_MESSAGE: usize = 1 << 20;
const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const NO_AUTO_START: u8 = 2;

pub(super) const DAEMON: Interface =
    Interface { service: "org.freedesktop.DBus", object: "/org/freedesktop/DBus", name: "org.freedesktop.DBus" };

pub(super) struct Interface {
    pub(super) service: &'static str,
    pub(super) object: &'static str,
    pub(super) name: &'static str,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BusError {
    #[error("{0} on the system bus")]
    Io(#[from] io::Error),
    /// The other side answered with an error.
    #[error("{0}")]
    Refused(String),
}

pub(super) struct Bus {
    stream: BufReader<Connection>,
    serial: u32,
}

/// The body of an answer.
pub(super) struct Reply(Vec<u8>);

impl Reply {
    pub(super) fn is_true(&self) -> bool {
        self.0.iter().any(|byte| *byte != 0)
    }
}

impl Bus {
    /// `None` if nothing listens there.
    pub(super) fn system() -> Result<Option<Self>, BusError> {
        let address = std::env::var("DBUS_SYSTEM_BUS_ADDRESS").unwrap_or_default();
        let path = address.strip_prefix("unix:path=").and_then(|rest| rest.split([',', ';']).next());
        let stream = match Connection::open(Path::new(path.unwrap_or(DEFAULT_SOCKET)), wait::timeout(TIMEOUT)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            connected => connected?,
        };
        let mut bus = Self { stream: BufReader::new(stream), serial: 0 };

        let user: String = nix::unistd::geteuid().to_string().bytes().map(|digit| format!("{digit:02x}")).collect();
        bus.send(format!("\0AUTH EXTERNAL {user}\r\n").as_bytes())?;
        let mut reply = String::new();
        bus.stream.by_ref().take(LARGEST_MESSAGE as u64).read_line(&mut reply)?;
        if !reply.starts_with("OK ") {
            return Err(BusError::Refused("the system bus does not accept this user".to_owned()));
        }
        bus.send(b"BEGIN\r\n")?;
        bus.call(&DAEMON, "Hello", &[])?;
        Ok(Some(bus))
    }

    /// Calls are made one at a time, so the next answer is this one's. Signals are skipped.
    pub(super) fn call(&mut self, target: &Interface, method: &str, arguments: &[&str]) -> Result<Reply, BusError> {
        self.serial += 1;
        self.stream.get_mut().restart_timeout(wait::timeout(TIMEOUT));
        self.send(&encode(self.serial, target, method, arguments))?;
        loop {
            match self.receive()? {
                (METHOD_RETURN, body) => return Ok(Reply(body)),
                (ERROR, body) => {
                    let text = body.get(4..).unwrap_or_default().split(|byte| *byte == 0).next().unwrap_or_default();
                    return Err(BusError::Refused(String::from_utf8_lossy(text).into_owned()));
                }
                _ => {}
            }
        }
    }

    fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.get_mut().write_all(bytes)
    }

    /// The type and the body of the next message.
    fn receive(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let mut header = [0; 16];
        self.stream.read_exact(&mut header)?;
        let length = |at: usize| {
            let bytes = [header[at], header[at + 1], header[at + 2], header[at + 3]];
            (if header[0] == b'B' { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }) as usize
        };
        let (fields, body) = (length(12).next_multiple_of(8), length(4));
        if fields + body > LARGEST_MESSAGE {
            return Err(io::Error::new(ErrorKind::InvalidData, "oversized message"));
        }
        let mut rest = vec![0; fields + body];
        self.stream.read_exact(&mut rest)?;
        Ok((header[1], rest.split_off(fields)))
    }
}

fn encode(serial: u32, target: &Interface, method: &str, arguments: &[&str]) -> Vec<u8> {
    let mut body = Vec::new();
    arguments.iter().for_each(|argument| push_string(&mut body, argument));

    // Each header field is a code and a variant, on a boundary of eight bytes.
    let mut fields = Vec::new();
    for (code, kind, text) in
        [(1, b'o', target.object), (2, b's', target.name), (3, b's', method), (6, b's', target.service)]
    {
        fields.extend([code, 1, kind, 0]);
        push_string(&mut fields, text);
        pad(&mut fields, 8);
    }
    fields.extend([8, 1, b'g', 0, arguments.len() as u8]);
    fields.extend(arguments.iter().map(|_| b's').chain([0]));

    let mut message = vec![b'l', METHOD_CALL, NO_AUTO_START, 1];
    message.extend([body.len() as u32, serial, fields.len() as u32].iter().flat_map(|number| number.to_le_bytes()));
    message.extend(fields);
    pad(&mut message, 8);
    message.extend(body);
    message
}

fn push_string(bytes: &mut Vec<u8>, text: &str) {
    pad(bytes, 4);
    bytes.extend((text.len() as u32).to_le_bytes());
    bytes.extend(text.bytes().chain([0]));
}

fn pad(bytes: &mut Vec<u8>, boundary: usize) {
    bytes.resize(bytes.len().next_multiple_of(boundary), 0);
}
