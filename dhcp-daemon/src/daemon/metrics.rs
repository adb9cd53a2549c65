//! What the daemon exports to Prometheus.

use std::time::Duration;

use braid_service::metrics::Calls;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::client::machine::{Loss, Tenure};
use crate::client::reply::Verdict;
use crate::client::request::Kind;

type Label = [(&'static str, &'static str); 1];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Acquiring,
    Bound,
    Renewing,
    Rebinding,
    Unconfirmed,
    Lost,
}

impl Standing {
    const ALL: [Self; 6] =
        [Self::Acquiring, Self::Bound, Self::Renewing, Self::Rebinding, Self::Unconfirmed, Self::Lost];

    pub(super) fn of(tenure: Option<Tenure>, now: Duration) -> Self {
        match tenure {
            None => Self::Acquiring,
            Some(Tenure::Held(lease)) if now < lease.renew_at => Self::Bound,
            Some(Tenure::Held(lease)) if now < lease.rebind_at => Self::Renewing,
            Some(Tenure::Held(_)) => Self::Rebinding,
            Some(Tenure::Adopted) => Self::Unconfirmed,
            Some(Tenure::Lost) => Self::Lost,
        }
    }

    fn label(self) -> Label {
        let name = match self {
            Self::Acquiring => "acquiring",
            Self::Bound => "bound",
            Self::Renewing => "renewing",
            Self::Rebinding => "rebinding",
            Self::Unconfirmed => "unconfirmed",
            Self::Lost => "lost",
        };
        [("state", name)]
    }
}

pub(super) struct Metrics {
    pub(super) calls: Calls,
    leases: Family<Label, Gauge>,
    near_expiry: Gauge,
    sent: Family<Label, Counter>,
    received: Family<Label, Counter>,
    lost: Family<Label, Counter>,
}

impl Metrics {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let calls = Calls::register(registry, "braid_dhcp");
        let (leases, near_expiry, sent, received, lost) = Default::default();
        let metrics = Self { calls, leases, near_expiry, sent, received, lost };
        // An alert on an increase misses the first one unless the series starts at zero.
        Standing::ALL.iter().for_each(|standing| drop(metrics.leases.get_or_create(&standing.label())));
        [Loss::Expired, Loss::Refused].iter().for_each(|loss| drop(metrics.lost.get_or_create(&reason(*loss))));
        let registry = registry.sub_registry_with_prefix("braid_dhcp");
        registry.register("leases", "Leases by state", metrics.leases.clone());
        let help = "Leases past their rebinding time, or adopted and not yet confirmed";
        registry.register("leases_near_expiry", help, metrics.near_expiry.clone());
        registry.register("leases_lost", "Addresses taken off a running pod", metrics.lost.clone());
        registry.register("messages_sent", "DHCP messages sent", metrics.sent.clone());
        registry.register("messages_received", "DHCP replies to this node's pods", metrics.received.clone());
        metrics
    }

    pub(super) fn gauged(&self) -> Gauged {
        Gauged { leases: self.leases.clone(), near_expiry: self.near_expiry.clone(), standing: None }
    }

    pub(super) fn sent(&self, kind: Kind) {
        self.sent.get_or_create(&[("type", kind.name())]).inc();
    }

    pub(super) fn received(&self, verdict: Verdict) {
        let name = match verdict {
            Verdict::Offer => "offer",
            Verdict::Ack => "ack",
            Verdict::Nak => "nak",
        };
        self.received.get_or_create(&[("type", name)]).inc();
    }

    pub(super) fn lost(&self, loss: Loss) {
        self.lost.get_or_create(&reason(loss)).inc();
    }
}

fn reason(loss: Loss) -> Label {
    [("reason", if loss == Loss::Expired { "expired" } else { "refused" })]
}

/// One lease's share of the gauges, which ends when it is dropped.
pub(super) struct Gauged {
    leases: Family<Label, Gauge>,
    near_expiry: Gauge,
    standing: Option<Standing>,
}

impl Gauged {
    pub(super) fn set(&mut self, standing: Option<Standing>) {
        for (standing, step) in [(std::mem::replace(&mut self.standing, standing), -1), (standing, 1)] {
            let Some(standing) = standing else { continue };
            self.leases.get_or_create(&standing.label()).inc_by(step);
            if matches!(standing, Standing::Rebinding | Standing::Unconfirmed) {
                self.near_expiry.inc_by(step);
            }
        }
    }
}

impl Drop for Gauged {
    fn drop(&mut self) {
        self.set(None);
    }
}
