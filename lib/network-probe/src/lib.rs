//! `network-probe`, the program in the pods of `kubectl braid check`. It is part of the Multus executable.
//!
//! It describes its interface, waits for a file to name its targets, measures them, and then stays so that the other
//! pods can reach it. It judges nothing. Each [`Message`] is a line of JSON on stdout.

mod echo;
mod message;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use braid_netlink::{Link, Netlink};
use clap::Parser;
use nix::sys::signal::{SigSet, Signal};

use self::echo::Echo;
pub use self::message::{Interface, LOSS_SAMPLES, Measurement, Message, Replies, Route, Target};

/// The program's name, and its path in the Multus image but for the slash.
pub const NAME: &str = "network-probe";
const POLL: Duration = Duration::from_millis(100);
/// For the carrier, and for duplicate address detection.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Each has a thread and a socket.
const MAX_TARGETS: usize = 128;

/// Tests one interface of its pod for `kubectl braid check`.
#[derive(Parser)]
#[command(name = NAME)]
struct Options {
    /// The interface to test
    #[arg(long, value_name = "NAME")]
    interface: String,
    /// The file that will list the targets, as JSON
    #[arg(long, value_name = "FILE")]
    targets: PathBuf,
    /// When to exit, whatever has happened
    #[arg(long, value_name = "SECONDS")]
    lifetime: u32,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Netlink(#[from] braid_netlink::Error),
    #[error("cannot open a ping socket at {}: {cause}; net.ipv4.ping_group_range must include the pod's group", target.source)]
    Socket { target: Target, cause: io::Error },
    #[error("the targets are unreadable: {0}; use the kubectl braid of this image's release")]
    Targets(#[from] serde_json::Error),
    #[error("there are more than {MAX_TARGETS} targets")]
    TooManyTargets,
}

/// Runs `network-probe` with the process's arguments.
pub fn run() -> ExitCode {
    let options = Options::parse();
    exit_on_signal();
    let deadline = Instant::now() + Duration::from_secs(options.lifetime.into());
    if let Err(error) = probe(&options, deadline) {
        say(&Message::Error(error.to_string()));
        return ExitCode::FAILURE;
    }
    std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
    ExitCode::SUCCESS
}

/// The kernel drops a signal for a container's first process unless it is handled or blocked.
fn exit_on_signal() {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    if signals.thread_block().is_ok() {
        std::thread::spawn(move || signals.wait().map(|_| std::process::exit(0)));
    }
}

fn say(message: &Message) {
    let _ = writeln!(io::stdout(), "{}", serde_json::json!(message)); // nobody else could be told
}

fn probe(options: &Options, deadline: Instant) -> Result<(), Error> {
    let netlink = Netlink::open()?;
    let Some(link) = settled_link(&netlink, &options.interface)? else {
        say(&Message::NoInterface);
        return Ok(());
    };
    let interface = describe(&netlink, &link)?;
    let largest_packet = interface.largest_packet();
    say(&Message::Interface(interface));
    if let Some(targets) = wait_for_targets(&options.targets, deadline)? {
        say(&Message::Measurements(measure(&netlink, &link, &targets, largest_packet)?));
    }
    Ok(())
}

fn settled_link(netlink: &Netlink, name: &str) -> Result<Option<Link>, Error> {
    let started = Instant::now();
    loop {
        let Some(link) = netlink.find_link(name)? else { return Ok(None) };
        let addresses = netlink.addresses(&link)?;
        let is_ready = !addresses.is_empty() && addresses.iter().all(|each| !each.tentative || each.duplicate);
        if (link.running && is_ready) || started.elapsed() > SETTLE_TIMEOUT {
            return Ok(Some(link));
        }
        std::thread::sleep(POLL);
    }
}

fn describe(netlink: &Netlink, link: &Link) -> Result<Interface, Error> {
    let addresses = netlink.addresses(link)?;
    let routes = netlink.all_routes()?.into_iter().filter(|route| route.link == link.index);
    let neighbours = netlink.neighbours(link)?.into_iter();
    Ok(Interface {
        mac: link.mac.to_string(),
        mtu: link.mtu,
        carrier: link.running,
        addresses: addresses.iter().filter(|each| !each.tentative && !each.duplicate).map(|each| each.net).collect(),
        duplicates: addresses.iter().filter(|each| each.duplicate).map(|each| each.net.addr()).collect(),
        routes: routes.map(|route| Route { destination: route.destination, gateway: route.gateway }).collect(),
        permanent_neighbours: neighbours.filter(|each| each.permanent).map(|each| each.address).collect(),
    })
}

/// The kubelet replaces the file in one step, and it is empty until the pod has the annotation.
fn wait_for_targets(path: &Path, deadline: Instant) -> Result<Option<Vec<Target>>, Error> {
    while Instant::now() < deadline {
        if let Some(text) = std::fs::read(path).ok().filter(|text| !text.is_empty()) {
            let targets: Vec<_> = serde_json::from_slice(&text)?;
            return if targets.len() > MAX_TARGETS { Err(Error::TooManyTargets) } else { Ok(Some(targets)) };
        }
        std::thread::sleep(POLL);
    }
    Ok(None)
}

fn measure(netlink: &Netlink, link: &Link, targets: &[Target], largest_packet: u32) -> Result<Vec<Measurement>, Error> {
    let open = |&target: &Target| Echo::open(link, target).map_err(|cause| Error::Socket { target, cause });
    let sockets = targets.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    let mut all_replies = vec![None; targets.len()];
    std::thread::scope(|scope| {
        for (mut echo, replies) in sockets.into_iter().zip(&mut all_replies) {
            scope.spawn(move || *replies = echo.measure(largest_packet));
        }
    });
    let neighbours = netlink.neighbours(link)?;
    let measurement = |(&target, replies): (&Target, _)| {
        let found = neighbours.iter().find(|each| each.address == target.destination && each.resolved);
        Measurement { target, neighbour: found.map(|each| each.mac.to_string()), replies }
    };
    Ok(targets.iter().zip(all_replies).map(measurement).collect())
}
