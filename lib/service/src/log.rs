//! Logs through tracing, as text or JSON, to stderr and perhaps a file.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Mutex;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::log_file::LogFile;
pub use crate::log_file::Rotation;

/// Libraries log each failed request, which we report ourselves, and at debug level may log what a request held.
const SILENCED: [&str; 8] = ["h2", "hyper", "kube", "netlink", "rtnetlink", "rustls", "tonic", "tower"];

/// How a line is written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Where logs go, and how many.
#[derive(Debug, Clone)]
pub struct Options {
    /// `panic` (nothing), `error`, `warning`, `verbose` or `info`, or `debug`, in any case. Empty means `verbose`, and
    /// so, with a warning, does any other word.
    pub level: String,
    pub format: Format,
    pub to_stderr: bool,
    /// A file to append to. If it cannot be opened, that is only a warning.
    pub file: Option<PathBuf>,
    /// How to rotate that file, if at all.
    pub rotation: Option<Rotation>,
}

impl Default for Options {
    fn default() -> Self {
        Self { level: String::new(), format: Format::Text, to_stderr: true, file: None, rotation: None }
    }
}

/// The logging flags of a daemon, for `#[command(flatten)]`.
#[derive(Debug, Clone, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// How much to log: panic (nothing), error, warning, verbose or debug
    #[arg(long, value_name = "LEVEL", default_value = "verbose")]
    pub log_level: String,
    /// How to write a log line
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: Format,
}

impl From<&Flags> for Options {
    fn from(flags: &Flags) -> Self {
        Self { level: flags.log_level.clone(), format: flags.log_format, ..Self::default() }
    }
}

/// Starts logging. Only the first call in a process has an effect.
pub fn init(options: &Options) {
    let level = level_named(&options.level);
    let (file, file_error) = match options.file.as_ref().map(|path| LogFile::open(path, options.rotation)) {
        Some(Err(error)) => (None, Some(error)),
        opened => (opened.and_then(Result::ok), None),
    };
    let sink = Mutex::new(Sink { to_stderr: options.to_stderr || file_error.is_some(), file });
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false).with_writer(sink);
    let lines = match options.format {
        Format::Text => lines.boxed(),
        Format::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    let filter = Targets::new()
        .with_default(level.unwrap_or(LevelFilter::INFO))
        .with_targets(SILENCED.map(|library| (library, LevelFilter::OFF)));
    if tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(filter)).is_err() {
        return;
    }
    if level.is_none() {
        tracing::warn!("log level {:?} is unknown; use panic, error, warning, verbose or debug", options.level);
    }
    if let Some(error) = file_error {
        tracing::warn!("{error}");
    }
}

/// Logs a daemon's first line, and a second if the chart that started it belongs to another release.
pub fn announce(program: &str) {
    tracing::info!("{} is starting", braid_host::program::version_line(program));
    if let Some(mismatch) = braid_host::program::chart_mismatch() {
        tracing::error!("{mismatch}");
    }
}

fn level_named(name: &str) -> Option<LevelFilter> {
    match name.to_ascii_lowercase().as_str() {
        "panic" => Some(LevelFilter::OFF),
        "error" => Some(LevelFilter::ERROR),
        "warn" | "warning" => Some(LevelFilter::WARN),
        "" | "verbose" | "info" => Some(LevelFilter::INFO),
        "debug" => Some(LevelFilter::DEBUG),
        _ => None,
    }
}

struct Sink {
    to_stderr: bool,
    file: Option<LogFile>,
}

impl Write for Sink {
    /// tracing hands over one whole line at a time. A failure of one destination does not keep it from the other.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let shown = if self.to_stderr { io::stderr().write_all(line) } else { Ok(()) };
        let kept = self.file.as_mut().map_or(Ok(()), |file| file.append(line));
        shown.and(kept).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
