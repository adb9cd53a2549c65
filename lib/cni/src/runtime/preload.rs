//! Starting each plugin of an ADD one turn early, so that it loads while the one before it works.
//!
//! A plugin gets its config only in its turn, so the order of the work stays as it is.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Attachment, Network, Runtime};
use crate::Verb;
use crate::exec::{self, Started};

/// A plugin's timeout runs from its start, so one that has waited longer is started anew.
const LONGEST_WAIT: Duration = Duration::from_millis(100);

/// The plugins that are about to be asked for an ADD. The default has none, and so starts nothing early.
/// Dropping it kills the one that waits.
#[derive(Debug, Default)]
pub struct Preloader {
    /// Each with its type, in order.
    upcoming: VecDeque<(String, Attachment)>,
    /// The first of them.
    started: Option<Started>,
}

impl Preloader {
    /// For networks that will be added in this order. It starts the first plugin.
    pub fn new<'a>(runtime: &Runtime, networks: impl IntoIterator<Item = (&'a Network, Attachment)>) -> Self {
        let mut preloader = Self::default();
        for (network, attachment) in networks {
            preloader.upcoming.extend(network.plugins.iter().map(|plugin| (plugin.kind.clone(), attachment.clone())));
        }
        preloader.start_next(runtime);
        preloader
    }

    /// The process for the plugin whose turn it is, if there is one.
    pub(super) fn take(&mut self, kind: &str, attachment: &Attachment) -> Option<Started> {
        let (expected, started) = (self.upcoming.pop_front()?, self.started.take()?);
        (expected.0 == kind && expected.1 == *attachment && started.age() <= LONGEST_WAIT).then_some(started)
    }

    /// It tries once, since the timeout of the plugin at work is running. A start that fails is repeated in its turn.
    pub(super) fn start_next(&mut self, runtime: &Runtime) {
        let next = self.upcoming.front().filter(|(kind, _)| exec::waits_for_config(kind));
        self.started =
            next.and_then(|(kind, attachment)| runtime.start(Verb::Add, kind, attachment, Duration::ZERO).ok());
    }
}
