//! What a lease's task does on the pod's link: sends frames, and takes the address off or puts it back.

use std::ops::ControlFlow::{self, Continue};
use std::time::Duration;

use braid_cni::Error;

use super::{LeaseTask, REPAIR_POLL_INTERVAL, SYNC_INTERVAL, Stage};
use crate::client::{Frame, Protocol, Request, Sender};
use crate::daemon::conflict::{self, Claim};
use crate::interface::{InterfaceError, OpenInterface, run_blocking};
use crate::lease::LeaseState;
use crate::packet_socket::{self, PacketSocket};
use crate::store::Record;
use crate::sys;

/// `SOL_TIMEOUT` of RFC 8415: the time that a server has to answer a first Solicit.
const RAPID_COMMIT_WAIT: Duration = Duration::from_secs(1);

impl<P: Protocol> LeaseTask<P> {
    /// A failure is only logged: the machine sends again, as it does after a loss on the wire.
    pub(super) async fn send(&mut self, request: P::Request) -> ControlFlow<()> {
        if request.is_release() && self.owner().profile.outlives_sandbox {
            return Continue(());
        }
        if let Some(address) = request.selected_address() {
            conflict::refresh_current_owner(&self.leases, self.owner(), address).await;
        }
        let socket = self.take_socket().await?;
        let sent = async {
            let socket = socket?;
            socket.send(&request, &self.owner().profile).await?;
            Ok::<_, InterfaceError>(socket)
        };
        match sent.await {
            Ok(socket) => {
                tracing::debug!("sent {request:?}");
                self.settings().metrics.sent(request.name());
                (self.socket, self.last_sent) = (Some(socket), sys::now());
            }
            Err(error) => tracing::warn!("cannot send {}: {error}", request.name()),
        }
        Continue(())
    }

    pub(super) async fn announce(&mut self) -> ControlFlow<()> {
        match self.take_socket().await?.and_then(|socket| Ok(socket.announce().map(|()| socket)?)) {
            Ok(socket) => self.socket = Some(socket),
            Err(error) => tracing::warn!("cannot announce the address: {error}"),
        }
        Continue(())
    }

    /// The open socket, unless the interface has changed hands or lost its address since that was opened.
    async fn take_socket(&mut self) -> ControlFlow<(), Result<PacketSocket, InterfaceError>> {
        let (leased, open) = match (self.address(), self.socket.take()) {
            (None, Some(socket)) => return Continue(Ok(socket)),
            other => other,
        };
        let (mac, broadcast) = (self.owner().mac, self.settings().broadcast);
        self.with_interface(move |opened| {
            let sender = match leased {
                Some(leased) => Sender::for_lease(opened, leased, mac, broadcast)?,
                None => Sender::for_link(opened, P::FAMILY, None, broadcast)?,
            };
            open.filter(|socket| socket.sender == sender).map_or_else(|| PacketSocket::open(opened, sender), Ok)
        })
        .await
    }

    /// Ends the lease if its interface is gone, and otherwise has the address follow its state. A step that fails,
    /// or that a crash cuts short, is repeated by the next sync.
    pub(super) async fn sync_interface(&mut self) -> ControlFlow<()> {
        // Leases resumed together should not sync together for ever.
        self.next_sync = sys::now() + SYNC_INTERVAL.mul_f32(1.0 - fastrand::f32() / 2.0);
        let Stage::Leased(record) = &self.stage else {
            return self.with_interface(|_| Ok(())).await.map_continue(drop);
        };
        let (mut record, store) = (record.clone(), self.settings().store.clone());
        let was_removed = record.removed_routes.is_some();
        let synced = self.with_interface(move |opened| {
            let address = record.ip_settings.address;
            if record.state == LeaseState::Lost && opened.has(address)? {
                record.removed_routes = Some(opened.routes(address.addr())?);
                // A full disk is no reason to go on using the address.
                store.put(&record).unwrap_or_else(|error| tracing::error!("{error}"));
                opened.remove_address(address)?;
            } else if let Some(routes) = record.removed_routes.take_if(|_| record.state != LeaseState::Lost) {
                opened.restore(address, &routes)?;
                tracing::info!("{address} is back on the interface");
                store.put(&record).unwrap_or_else(|error| tracing::error!("{error}"));
            }
            opened.remove_ipv6_routes(record.removed_routes.as_deref().unwrap_or_default())?;
            // Nothing can take an address from a guest.
            let in_use = record.state != LeaseState::Lost || opened.is_bridged()?;
            // A repaired interface is on another parent than at ADD.
            record.owner.parent = record.owner.parent.and(opened.link.parent);
            Ok((in_use, record))
        });
        match synced.await? {
            Ok((in_use, record)) => {
                let claim = Claim { in_use, ..Claim::new(&record.owner, record.ip_settings.address.addr()) };
                self.leases.set_claim(&record.key(), claim);
                let restored = was_removed && record.removed_routes.is_none();
                self.stage = Stage::Leased(record);
                if std::mem::take(&mut self.awaiting_repair) {
                    tracing::info!("the interface is back");
                    self.machine.on_link_return(sys::now());
                }
                // Another host may have had the address meanwhile.
                if restored {
                    self.announce().await?;
                }
            }
            Err(InterfaceError::AwaitingRepair) => {
                if let Stage::Leased(Record { state: LeaseState::Lost, owner, ip_settings, .. }) = &self.stage {
                    let claim = Claim { in_use: false, ..Claim::new(owner, ip_settings.address.addr()) };
                    self.leases.set_claim(&self.key(), claim);
                }
            }
            Err(error) => tracing::warn!("cannot look after the interface: {error}"),
        }
        Continue(())
    }

    /// Does blocking work on the interface, or ends the lease if that is gone.
    pub(super) async fn with_interface<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&OpenInterface) -> Result<T, InterfaceError> + Send + 'static,
    ) -> ControlFlow<(), Result<T, InterfaceError>> {
        let (host, interface) = (self.settings().host.clone(), self.owner().interface.clone());
        match run_blocking(move || work(&interface.open(&host)?)).await {
            Err(InterfaceError::AwaitingRepair) if self.address().is_some() => {
                if !std::mem::replace(&mut self.awaiting_repair, true) {
                    tracing::warn!("the interface went with its parent link; its lease is kept for the repair");
                }
                self.next_sync = sys::now() + REPAIR_POLL_INTERVAL;
                Continue(Err(InterfaceError::AwaitingRepair))
            }
            Err(InterfaceError::Gone | InterfaceError::AwaitingRepair) => {
                tracing::info!("the interface is gone with no DEL, so its lease is left to expire");
                self.settings().store.remove(&self.key()).unwrap_or_else(|error| tracing::warn!("{error}"));
                self.fail(Error::from(InterfaceError::Gone).within(self.error_context()))
            }
            outcome => Continue(outcome),
        }
    }

    /// Lets the state machine learn what a server has committed, and acts on none of it.
    async fn hear_rapid_commit(&mut self) {
        while let Some(socket) = self.socket.as_ref().filter(|_| self.machine.awaits_rapid_commit()) {
            let Ok((bytes, checksum)) = socket.receive().await else { return };
            self.take_in(Frame { bytes: &bytes, checksum });
        }
    }

    pub(super) async fn release_lease(&mut self) {
        let _ = tokio::time::timeout(RAPID_COMMIT_WAIT, self.hear_rapid_commit()).await; // there may be no server
        let address = self.address();
        let release = self
            .machine
            .release()
            .map(|release| if self.ends_with_decline() { release.into_decline() } else { release });
        if address.is_none() && release.is_none() {
            return;
        }
        let sent =
            packet_socket::release_lease::<P>(&self.settings().host, self.owner(), address, release.as_ref()).await;
        match (sent, release) {
            (Ok(true), Some(release)) => {
                let verb = if release.is_release() { "released" } else { "declined" };
                tracing::info!(
                    "{verb} {}",
                    address.map_or_else(|| "the offer".to_owned(), |address| address.addr().to_string())
                );
                self.settings().metrics.sent(release.name());
            }
            (Ok(_), _) => tracing::info!("the lease is ended here, and left to expire on the server"),
            (Err(error), _) => tracing::warn!("the lease is not released, and is left to expire: {error}"),
        }
    }
}
