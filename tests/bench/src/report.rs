//! Figures, targets and the table.

use std::fmt::{self, Display};
use std::time::Duration;

/// One measured quantity. Less is better.
#[derive(Clone, Copy)]
pub enum Figure {
    /// A time, with the 95th percentile if it is a median.
    Time(Duration, Option<Duration>),
    Mib(f64),
    Count(f64),
}

impl Figure {
    /// The median of some times, and their tail.
    pub fn median(times: impl IntoIterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort();
        Self::Time(times[times.len() / 2], Some(times[(times.len() * 95).div_ceil(100) - 1]))
    }

    pub fn largest(figures: impl IntoIterator<Item = Self>) -> Self {
        figures.into_iter().max_by(|one, other| one.value().total_cmp(&other.value())).expect("there is a figure")
    }

    /// A count, shared among `count` calls, pods or agents.
    pub fn each(total: usize, count: usize) -> Self {
        Self::Count(total as f64 / count as f64)
    }

    fn value(self) -> f64 {
        match self {
            Self::Time(time, _) => time.as_secs_f64(),
            Self::Mib(value) | Self::Count(value) => value,
        }
    }
}

impl From<Duration> for Figure {
    fn from(time: Duration) -> Self {
        Self::Time(time, None)
    }
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = |time: Duration| match time.as_secs_f64() {
            seconds @ 1.0.. => format!("{seconds:.2} s"),
            seconds => format!("{:.1} ms", seconds * 1e3),
        };
        match *self {
            Self::Time(median, Some(tail)) => write!(f, "{} (p95 {})", time(median), time(tail)),
            Self::Time(total, None) => f.write_str(&time(total)),
            Self::Mib(mib) => write!(f, "{mib:.1} MiB"),
            Self::Count(count) => write!(f, "{}", (count * 100.0).round() / 100.0),
        }
    }
}

/// What Braid's figure should be.
#[derive(Clone, Copy)]
pub enum Target {
    /// Upstream's is at least this many times ours.
    TimesBetter(f64),
    /// Ours is at most this many times the row's reference.
    WithinReference(f64),
    /// Ours is at most this much longer than the row's reference.
    AddsAtMost(Duration),
    /// Ours is at most this, in the figure's own unit. Not for times.
    AtMost(f64),
    /// Our time is at most this many milliseconds.
    AtMostMillis(f64),
}

/// One line of the table.
#[must_use]
pub struct Row {
    work: String,
    ours: Figure,
    peer: Option<Figure>,
    reference: Option<(&'static str, Figure)>,
    target: Option<Target>,
}

impl Row {
    /// A row from Braid's figure and upstream's, as `Bench::both` gives them.
    pub fn new(work: impl Display, (ours, peer): (impl Into<Figure>, Option<Figure>)) -> Self {
        Self { work: work.to_string(), ours: ours.into(), peer, reference: None, target: None }
    }

    /// Adds something else to compare with: a floor such as `ip -batch`, or Braid with less work.
    pub fn reference(self, name: &'static str, figure: impl Into<Figure>) -> Self {
        Self { reference: Some((name, figure.into())), ..self }
    }

    /// Adds the target.
    pub fn target(self, target: Target) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn print_header() {
        println!("| Work | Braid | Upstream | Upstream / Braid | Reference | Target |\n|---|---|---|---|---|---|");
    }

    /// A row that counts faults. Unlike a missed target, any of them ends the benchmark.
    pub fn print_check(work: &str, faults: usize) {
        Self::new(work, (Figure::Count(faults as f64), None)).target(Target::AtMost(0.0)).print();
        assert_eq!(faults, 0, "{work}");
    }

    pub fn print(self) {
        let ours = self.ours.value();
        let gain = self.peer.map(|peer| peer.value() / ours);
        let excess = self.reference.map(|(_, figure)| if ours == figure.value() { 1.0 } else { ours / figure.value() });
        let target = self.target.map(|target| {
            let (aim, met) = match target {
                Target::TimesBetter(times) => (format!("{times}× better"), gain.map(|gain| gain >= times)),
                Target::WithinReference(times) => (format!("within {times}×"), excess.map(|excess| excess <= times)),
                Target::AddsAtMost(limit) => (
                    format!("adds at most {}", Figure::from(limit)),
                    self.reference.map(|(_, figure)| ours - figure.value() <= limit.as_secs_f64()),
                ),
                Target::AtMost(limit) => {
                    let unit = if matches!(self.ours, Figure::Mib(_)) { " MiB" } else { "" };
                    (format!("at most {limit}{unit}"), Some(ours <= limit))
                }
                Target::AtMostMillis(limit) => (format!("at most {limit} ms"), Some(ours * 1e3 <= limit)),
            };
            format!("{aim}: {}", met.map_or("not compared", |met| if met { "met" } else { "**missed**" }))
        });
        let reference = self.reference.zip(excess);
        let cells = [
            self.peer.map(|peer| peer.to_string()),
            gain.filter(|gain| gain.is_finite()).map(|gain| format!("{gain:.1}×")),
            reference.map(|((name, figure), excess)| format!("{name}: {figure}; Braid is {excess:.2}×")),
            target,
        ];
        println!("| {} | {} | {} |", self.work, self.ours, cells.map(Option::unwrap_or_default).join(" | "));
    }
}
