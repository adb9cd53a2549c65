//! The benchmark: Braid beside upstream's executables and beside the floors, all in one run.

mod call;
mod controller;
mod dhcp;
mod floor;
mod multus;
mod plugins;
mod reclaim;
mod report;
mod services;
mod size;
mod times;
mod whereabouts;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use braid_testkit::Host;
use clap::Parser;

use crate::report::{Figure, Row, Target};

type Section = fn(&Bench);

const BIN: &str = "/opt/cni/bin";

const MULTUS: &str =
    "bridge dhcp host-local ip-control-loop macvlan multus-daemon multus-shim portmap static whereabouts";

/// Each with its name, and the executables that it needs of both sides. `whereabouts` selects every `whereabouts/PART`.
const SECTIONS: &[(&str, Section, &str)] = &[
    ("plugins", plugins::run, "bridge macvlan portmap static"),
    ("whereabouts/single", whereabouts::single::run, "whereabouts"),
    ("whereabouts/bursts", whereabouts::bursts::run, "whereabouts"),
    ("whereabouts/full-range", whereabouts::full_range::run, "whereabouts"),
    ("whereabouts/beside", whereabouts::beside::run, "whereabouts"),
    ("whereabouts/probes", whereabouts::probes::run, "macvlan whereabouts"),
    ("whereabouts/watches", whereabouts::watches::run, "whereabouts"),
    ("whereabouts/load", whereabouts::load::run, "whereabouts"),
    ("whereabouts/ipam-claims", whereabouts::ipam_claims::run, "whereabouts"),
    ("whereabouts/large", whereabouts::large::run, "whereabouts"),
    ("multus/single", multus::single::run, MULTUS),
    ("multus/bursts", multus::bursts::run, MULTUS),
    ("multus/many-networks", multus::many_networks::run, MULTUS),
    ("multus/dead-network", multus::dead_network::run, MULTUS),
    ("multus/cluster-routes", multus::cluster_routes::run, MULTUS),
    ("multus/repair", multus::repair::run, MULTUS),
    ("multus/beside", multus::beside::run, MULTUS),
    ("multus/kubelets", multus::kubelets::run, MULTUS),
    ("dhcp", dhcp::run, "dhcp"),
    ("reclaim", reclaim::run, "whereabouts"),
    ("services", services::run, "whereabouts"),
    ("size", size::run, "whereabouts"),
];

/// Measures Braid, and prints a Markdown table. It needs root and an otherwise idle machine.
#[derive(Parser)]
struct Bench {
    /// The folder of Braid's executables
    #[arg(long, value_name = "DIR", value_parser = folder)]
    bin: PathBuf,
    /// The folder of upstream's executables, to run the same work with
    #[arg(long, value_name = "DIR", value_parser = folder)]
    peer: Option<PathBuf>,
    /// Do little work: enough to see that the benchmark runs, and not to measure
    #[arg(long)]
    quick: bool,
    /// Run only these sections
    #[arg(value_parser = SECTIONS.iter().map(|(name, ..)| *name).chain(["multus", "whereabouts"]).collect::<Vec<_>>())]
    sections: Vec<String>,
}

/// Whose executables a measurement runs.
#[derive(Clone, Copy)]
struct Side<'a> {
    dir: &'a Path,
    is_braid: bool,
}

impl Side<'_> {
    /// Its own of what [`Bench::both`] gave.
    fn of<T>(self, (ours, peer): &(T, Option<T>)) -> &T {
        peer.as_ref().filter(|_| !self.is_braid).unwrap_or(ours)
    }

    /// Puts a plugin in the host's CNI folder. Braid's is behind a launcher, as its installers leave it.
    fn install(self, host: &Host, plugin: &str) {
        if !self.is_braid {
            return host.install(&self.dir.join(plugin));
        }
        let executable = self.dir.join(if plugin == "dhcp" { "cni-plugins" } else { plugin });
        let shared = format!("{BIN}/.braid/{plugin}");
        host.sh(&format!("mkdir -p {BIN}/.braid; ln -sf '{}' {shared}", executable.display()));
        host.write(&format!("{BIN}/{plugin}"), format!("#!{shared} --via\n"));
    }
}

impl Bench {
    fn braid(&self) -> Side<'_> {
        Side { dir: &self.bin, is_braid: true }
    }

    /// Takes one measurement with Braid and then, if there is a peer, with upstream.
    fn both<'a, T>(&'a self, mut measure: impl FnMut(Side<'a>) -> T) -> (T, Option<T>) {
        let ours = measure(self.braid());
        (ours, self.upstream().map(measure))
    }

    fn upstream(&self) -> Option<Side<'_>> {
        self.peer.as_deref().map(|dir| Side { dir, is_braid: false })
    }

    /// The medians of times that the sides take in alternation, so that a slow moment of the machine falls on both.
    fn alternating(&self, rounds: usize, mut measure: impl FnMut(Side<'_>) -> Duration) -> (Figure, Option<Figure>) {
        let (ours, peer): (Vec<_>, Vec<_>) = (0..rounds).map(|_| self.both(&mut measure)).unzip();
        (Figure::median(ours), peer.into_iter().collect::<Option<Vec<_>>>().map(Figure::median))
    }

    /// `full`, or a tenth of it in a quick run.
    fn scale(&self, full: usize) -> usize {
        if self.quick { full.div_ceil(10) } else { full }
    }
}

fn folder(text: &str) -> std::io::Result<PathBuf> {
    std::fs::canonicalize(text)
}

fn main() -> ExitCode {
    let bench = Bench::parse();
    let mut sections = SECTIONS.to_vec();
    let is_chosen =
        |name: &str| bench.sections.iter().any(|chosen| chosen == name || name.split('/').next() == Some(chosen));
    sections.retain(|(name, ..)| bench.sections.is_empty() || is_chosen(name));
    for dir in bench.peer.iter().chain([&bench.bin]) {
        let mut needed = sections.iter().flat_map(|(.., programs)| programs.split(' '));
        if let Some(missing) = needed.find(|program| !dir.join(program).is_file()) {
            eprintln!(
                "{} has no executable {missing}; add it, or name only the sections that do without",
                dir.display()
            );
            return ExitCode::FAILURE;
        }
    }
    Row::print_header();
    for (name, run, _) in sections {
        let started = Instant::now();
        run(&bench);
        eprintln!("{name} took {:.0?}", started.elapsed());
    }
    let failures = bench.both(|side| Figure::Count(call::failed(side) as f64));
    Row::new("Whereabouts and Multus calls that failed and were repeated", failures)
        .target(Target::AtMost(0.0))
        .print();
    ExitCode::SUCCESS
}
