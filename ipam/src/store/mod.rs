//! The pools and reservations of one namespace: their formats, and the API calls that carry out the [protocol].
//!
//! [protocol]: crate::protocol

pub mod absence;
mod client;
pub mod digests;
pub mod hint;
pub(crate) mod ipam_claim;
pub mod ownership;
mod pool_cache;
mod pool_names;
mod pool_writer;
pub mod pools;
mod reservations;
pub mod sticky;
mod upstream_lease;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::client::ApiClient;
use self::ownership::Ownership;
pub use self::pool_names::PoolNames;
use crate::Error;
use crate::protocol::{
    Claim, Claimed, Collect, Detach, Disposal, Holder, Machine, NameSuccessor, Receipt, Release, Released, Repair,
    Reply, Request, Step, Version,
};

/// How long one address may keep a machine busy.
const MACHINE_TIMEOUT: Duration = Duration::from_secs(45);

/// A handle on one namespace's objects. Clones share what they know, and merge their writes to a pool.
#[derive(Clone)]
pub struct Store {
    pub api: Arc<ApiClient>,
    cache: Arc<pool_cache::PoolCache>,
    queues: Arc<pool_writer::Queues>,
    upstream_lease: Arc<upstream_lease::LastChange>,
}

impl Store {
    /// Makes no request.
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        let (cache, queues, upstream_lease) = Default::default();
        Self { api: Arc::new(ApiClient::new(client, namespace)), cache, queues, upstream_lease }
    }

    pub(crate) async fn claim(&self, claim: Claim, owner: &Ownership, address: IpAddr) -> Result<Claimed, Error> {
        self.run(claim, owner, address).await
    }

    /// Asks that the reservation of `other` be handed to `owner` when it is released. Says whether `other` still has it.
    pub(crate) async fn name_successor(
        &self,
        owner: &Ownership,
        address: IpAddr,
        other: Holder,
    ) -> Result<bool, Error> {
        self.run(NameSuccessor::Read(other), owner, address).await
    }

    /// Releases an address if `owner.holder` still has it, and never touches a newer holder's records. An IPAMClaim's
    /// address is freed only with its last attachment.
    ///
    /// It may be repeated, and killed at any point.
    pub async fn release(
        &self,
        owner: &Ownership,
        address: IpAddr,
        receipt: Option<&Receipt>,
        disposal: Disposal,
    ) -> Result<Released, Error> {
        if owner.ipam_claim().is_some() {
            return self.run(Detach::new(disposal), owner, address).await;
        }
        self.run(Release::new(&owner.requester(), receipt, disposal), owner, address).await
    }

    /// Removes the holder's entry if `entry`, and then the reservation at that version. Says whether they were unchanged.
    pub async fn collect(
        &self,
        owner: &Ownership,
        address: IpAddr,
        entry: bool,
        reservation: Option<Version>,
    ) -> Result<bool, Error> {
        self.run(Collect::new(entry, reservation), owner, address).await
    }

    /// Gives the holder's entry a reservation, and says whether it now has both.
    pub async fn add_reservation(&self, owner: &Ownership, address: IpAddr) -> Result<bool, Error> {
        self.run(Repair::AddReservation, owner, address).await
    }

    /// Gives the reservation at `version` an entry, and says whether the holder now has both.
    pub async fn add_entry(&self, owner: &Ownership, address: IpAddr, version: Version) -> Result<bool, Error> {
        self.run(Repair::ReadReservation(version), owner, address).await
    }

    async fn run<M: Machine>(&self, mut machine: M, owner: &Ownership, address: IpAddr) -> Result<M::Outcome, Error> {
        let (requester, pool, started) = (owner.requester(), &owner.pool, Instant::now());
        let (reservation, mut pool_version) = (self.reservation_of(&pool.network_name, address), None);
        let mut last_read = Default::default();
        loop {
            let request = match machine.step(&requester) {
                Step::Finish(outcome) => return Ok(outcome),
                Step::Send(_) if started.elapsed() > MACHINE_TIMEOUT => {
                    return Err(Error::Contended(address.to_string()));
                }
                Step::Send(request) => request,
            };
            let reply = match &request {
                Request::ReadReservation => {
                    let found = reservation.read().await?;
                    last_read = found.as_ref().map(|found| found.metadata.clone()).unwrap_or_default();
                    Reply::Reservation(found.map(ownership::state_of))
                }
                Request::Attach(mode) => reservation.attach(&owner.in_mode(*mode)).await?,
                Request::Detach(version) => reservation.detach(version, &last_read, &owner.holder).await?,
                Request::ReadIpamClaim => {
                    Reply::Found(self.is_listed(&owner.ipam_claim().unwrap_or_default(), address).await?)
                }
                Request::CreateReservation(mode) => reservation.create(&owner.in_mode(*mode)).await?,
                Request::CreateBareReservation => reservation.create_bare(&owner.holder).await?,
                Request::TakeReservation(version, mode) => {
                    let taken = reservation.take(version, &owner.in_mode(*mode)).await;
                    taken.map_err(|error| reservations::explain_refusal(error, &last_read, &owner.node))?
                }
                Request::NameSuccessor(version) => reservation.name_successor(version, owner).await?,
                Request::HandOver(version) => reservation.hand_over(version, &last_read).await?,
                Request::ParkReservation(version, mode) => {
                    reservation.take(version, &owner.in_mode(*mode).parked()).await?
                }
                Request::TouchReservation(version) => reservation.touch(version).await?,
                Request::LeaveReservation(version, heir) => reservation.leave(version, &owner.holder, heir).await?,
                Request::DeleteReservation(version) => reservation.delete(version).await?,
                Request::ReadEntry => Reply::Entry(self.entries(pool).await?.remove(&address)),
                Request::SwapEntry { from, to } => {
                    pool_version = self.swap_entry(pool, address, from.clone(), to.clone()).await?;
                    if pool_version.is_some() { Reply::Done } else { Reply::Refused }
                }
                Request::FindOverlap => {
                    let names = self.pool_names_since(pool_version.as_deref()).await?;
                    Reply::Found(names.overlapping(pool).any(|other| other.subnet.contains(&address)))
                }
                Request::FindEntry { own_pool } => {
                    Reply::Found(self.find_entry(pool, address, *own_pool, owner.mode).await?)
                }
                Request::ReadLease { waiting_for } => Reply::Lease(self.upstream_term(waiting_for.is_some()).await?),
            };
            tracing::debug!(%address, "{request:?}: {reply:?}");
            if reply == Reply::Refused {
                self.api.counters.conflicts.inc();
            }
            machine.absorb(&requester, request, reply);
        }
    }
}
