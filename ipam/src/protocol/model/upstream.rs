//! A model of upstream's writer, which is the same code in v0.9.3 and v0.9.4: one request a step, with a Lease that is
//! never lost while in use.

use super::server::Server;
use super::{Phase, Sandbox};
use crate::protocol::Holder;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Upstream {
    AddReadPool { reserved: bool },
    AddReadReservation { version: u8, reserved: bool },
    AddPatchPool { version: u8, reserved: bool },
    AddCreateReservation,
    DelReadPool,
    DelPatchPool { version: u8 },
    DelDeleteReservation,
}

impl Upstream {
    pub(super) fn add(server: &mut Server, who: usize) -> Option<Self> {
        take_lease(server, (who, false)).then_some(Self::AddReadPool { reserved: false })
    }

    pub(super) fn del(server: &mut Server, who: usize) -> Option<Self> {
        take_lease(server, (who, true)).then_some(Self::DelReadPool)
    }

    pub(super) fn is_del(&self) -> bool {
        matches!(self, Self::DelReadPool | Self::DelPatchPool { .. } | Self::DelDeleteReservation)
    }

    pub(super) fn advance(self, server: &mut Server, sandbox: &Sandbox) -> Phase {
        let phase = self.next(server, sandbox);
        if !matches!(phase, Phase::Upstream(_)) {
            server.lease = None;
        }
        phase
    }

    fn next(self, server: &mut Server, sandbox: &Sandbox) -> Phase {
        let (us, pool) = (&sandbox.party.holder, &mut server.pools[sandbox.pool]);
        Phase::Upstream(match self {
            Self::AddReadPool { reserved } => {
                pool.exists = true;
                if pool.entry.as_ref().is_some_and(|entry| !entry.is_namesake(us)) {
                    return Phase::Dead(None);
                }
                Self::AddReadReservation { version: pool.version, reserved }
            }
            Self::AddReadReservation { version, reserved } => match &server.reservation {
                Some(seen) if seen.holder.podref != us.podref => return Phase::Dead(None),
                seen => Self::AddPatchPool { version, reserved: reserved || seen.is_some() },
            },
            Self::AddPatchPool { version, reserved } if version != pool.version => Self::AddReadPool { reserved },
            Self::AddPatchPool { reserved, .. } => {
                pool.write(Some(us.clone()));
                if reserved {
                    return Phase::Live(None);
                }
                Self::AddCreateReservation
            }
            Self::AddCreateReservation if server.reservation.is_some() => return Phase::Dead(None),
            Self::AddCreateReservation => {
                server.put(sandbox, Holder { id: String::new(), ..us.clone() }, None, None);
                return Phase::Live(None);
            }
            Self::DelReadPool if pool.entry.as_ref() != Some(us) => return Phase::Gone,
            Self::DelReadPool => Self::DelPatchPool { version: pool.version },
            Self::DelPatchPool { version } if version != pool.version => Self::DelReadPool,
            Self::DelPatchPool { .. } => {
                pool.write(None);
                Self::DelDeleteReservation
            }
            Self::DelDeleteReservation => {
                server.reservation = None;
                return Phase::Gone;
            }
        })
    }
}

fn take_lease(server: &mut Server, term: (usize, bool)) -> bool {
    let free = server.lease.is_none();
    server.lease.get_or_insert(term);
    free
}
