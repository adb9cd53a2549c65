//! What the daemon exports to Prometheus.

use std::time::Duration;

use braid_service::metrics::Calls;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::lease::{LeaseState, LossReason};

type Label = [(&'static str, &'static str); 1];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StateLabel {
    Acquiring,
    Bound,
    Renewing,
    Rebinding,
    Unconfirmed,
    Lost,
}

impl StateLabel {
    const ALL: [Self; 6] =
        [Self::Acquiring, Self::Bound, Self::Renewing, Self::Rebinding, Self::Unconfirmed, Self::Lost];

    pub(super) fn of(state: Option<LeaseState>, now: Duration) -> Self {
        match state {
            None => Self::Acquiring,
            Some(LeaseState::Held(lease)) if now < lease.renew_at => Self::Bound,
            Some(LeaseState::Held(lease)) if now < lease.rebind_at => Self::Renewing,
            Some(LeaseState::Held(_)) => Self::Rebinding,
            Some(LeaseState::Adopted) => Self::Unconfirmed,
            Some(LeaseState::Lost) => Self::Lost,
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
        StateLabel::ALL.iter().for_each(|state| drop(metrics.leases.get_or_create(&state.label())));
        [LossReason::Expired, LossReason::Refused]
            .iter()
            .for_each(|loss| drop(metrics.lost.get_or_create(&reason(*loss))));
        let registry = registry.sub_registry_with_prefix("braid_dhcp");
        registry.register("leases", "Leases by state", metrics.leases.clone());
        let help = "Leases past their rebinding time, or adopted and not yet confirmed";
        registry.register("leases_near_expiry", help, metrics.near_expiry.clone());
        registry.register("leases_lost", "Addresses taken off a running pod", metrics.lost.clone());
        registry.register("messages_sent", "DHCP messages sent", metrics.sent.clone());
        registry.register("messages_received", "DHCP replies to this node's pods", metrics.received.clone());
        metrics
    }

    pub(super) fn gauges(&self) -> LeaseGauges {
        LeaseGauges { leases: self.leases.clone(), near_expiry: self.near_expiry.clone(), state: None }
    }

    pub(super) fn sent(&self, name: &'static str) {
        self.sent.get_or_create(&[("type", name)]).inc();
    }

    pub(super) fn received(&self, name: &'static str) {
        self.received.get_or_create(&[("type", name)]).inc();
    }

    pub(super) fn lost(&self, loss: LossReason) {
        self.lost.get_or_create(&reason(loss)).inc();
    }
}

fn reason(loss: LossReason) -> Label {
    [("reason", if loss == LossReason::Expired { "expired" } else { "refused" })]
}

/// One lease's share of the gauges, which ends when it is dropped.
pub(super) struct LeaseGauges {
    leases: Family<Label, Gauge>,
    near_expiry: Gauge,
    state: Option<StateLabel>,
}

impl LeaseGauges {
    pub(super) fn set(&mut self, state: Option<StateLabel>) {
        for (state, step) in [(std::mem::replace(&mut self.state, state), -1), (state, 1)] {
            let Some(state) = state else { continue };
            self.leases.get_or_create(&state.label()).inc_by(step);
            if matches!(state, StateLabel::Rebinding | StateLabel::Unconfirmed) {
                self.near_expiry.inc_by(step);
            }
        }
    }
}

impl Drop for LeaseGauges {
    fn drop(&mut self) {
        self.set(None);
    }
}
