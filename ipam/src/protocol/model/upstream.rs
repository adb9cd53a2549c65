//! A model of upstream's writer, which is the same code in v0.9.3 and v0.9.4: one request a step, with a Lease that is
//! never lost while in use.

use std::ops::ControlFlow::{self, Break, Continue};

use super::node::Life;
use super::server::Server;
use super::{Bug, Program, Scenario};
use crate::protocol::Holder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Upstream {
    AddReadPool { reserved: bool },
    AddReadReservation { reserved: bool },
    AddPatchPool { reserved: bool },
    AddCreateReservation,
    DelReadPool,
    DelPatchPool,
    DelDeleteReservation,
}

impl Upstream {
    /// Sends one request. A call that ends says what it has made of the sandbox.
    pub(super) fn next(self, scenario: &Scenario, server: &mut Server, who: usize) -> ControlFlow<Life, Self> {
        let (us, pool) = (&scenario.sandboxes[who].holder, scenario.sandboxes[who].pool);
        let is_refused = server.unchanged_pool.is_none() && !scenario.has(Bug::EntryUnguarded(Program::Upstream));
        let entry = server.store.pools[pool].entry.as_ref();
        Continue(match self {
            Self::AddReadPool { .. } if entry.is_some_and(|entry| !entry.is_namesake(us)) => {
                return Break(Life::Stopped);
            }
            Self::AddReadPool { reserved } => {
                (server.store.pools[pool].exists, server.unchanged_pool) = (true, Some(pool));
                Self::AddReadReservation { reserved }
            }
            Self::AddReadReservation { reserved } => match server.store.reserved_for() {
                Some(holder) if holder.podref != us.podref => return Break(Life::Stopped),
                holder => Self::AddPatchPool { reserved: reserved || holder.is_some() },
            },
            Self::AddPatchPool { reserved } if is_refused => Self::AddReadPool { reserved },
            Self::AddPatchPool { reserved } => {
                server.write_entry(pool, Some(us.clone()));
                if reserved {
                    return Break(Life::Live);
                }
                Self::AddCreateReservation
            }
            Self::AddCreateReservation if server.store.reservation.is_some() => return Break(Life::Stopped),
            Self::AddCreateReservation => {
                server.write_bare(who, Holder { id: String::new(), ..us.clone() }, None);
                return Break(Life::Live);
            }
            Self::DelReadPool if entry != Some(us) => return Break(Life::Deleted),
            Self::DelReadPool => {
                server.unchanged_pool = Some(pool);
                Self::DelPatchPool
            }
            Self::DelPatchPool if is_refused => Self::DelReadPool,
            Self::DelPatchPool => {
                server.write_entry(pool, None);
                Self::DelDeleteReservation
            }
            Self::DelDeleteReservation => {
                server.store.reservation = None;
                return Break(Life::Deleted);
            }
        })
    }
}
