//! The task of one lease: feeds its state machine with time and replies, and carries out what that decides.

mod link;
mod verify;

use std::collections::VecDeque;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use braid_cni::{Code, Error, Mac, Result};
use ipnet::IpNet;
use tokio::sync::{mpsc, oneshot};

use super::events::LeaseEvent;
use super::leases::{Leases, Settings};
use super::metrics::{LeaseGauges, StateLabel};
use crate::client::{Action, Actions, Checksum, Client, Failure, Frame, Protocol, Timing};
use crate::interface::{Interface, InterfaceError};
use crate::lease::{IpSettings, Lease, LeaseState};
use crate::packet_socket::PacketSocket;
use crate::store::{LeaseKey, Owner, Record};
use crate::sys;
use verify::{LATE_POLL_INTERVAL, OpenProbe};

/// How often a quiet lease checks whether its interface still exists. Timers stand still while a node is suspended,
/// so this is also how late a lease can be after that.
const SYNC_INTERVAL: Duration = Duration::from_secs(120);
/// The same, while the interface waits to be repaired.
const REPAIR_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Events last an hour by default, and `kubectl braid` knows of a lost lease only by them.
const LOSS_REMINDER_INTERVAL: Duration = Duration::from_secs(600);

/// A task whose interface is gone ends without answering.
pub(super) enum Command {
    Allocate(Box<Interface>, oneshot::Sender<Result<IpSettings>>),
    Check(oneshot::Sender<Result<IpSettings>>),
    Release(oneshot::Sender<Result<()>>),
    Probe(oneshot::Sender<()>),
    /// A server is giving this lease's address to another pod, and may have pointed its ARP table there.
    Defend(oneshot::Sender<()>),
}

#[expect(clippy::large_enum_variant, reason = "a task has the larger one for nearly all of its life")]
enum Stage {
    /// With the ADDs that wait for the outcome.
    Acquiring(Owner, Vec<oneshot::Sender<Result<IpSettings>>>),
    Leased(Record),
}

enum Event {
    Command(Command),
    Message(std::io::Result<(Vec<u8>, Checksum)>),
    Abandoned,
    Time,
}

pub(super) struct LeaseTask<P> {
    leases: Arc<Leases>,
    stage: Stage,
    machine: P,
    acquisition_timeout: Duration,
    socket: Option<PacketSocket>,
    last_sent: Duration,
    next_sync: Duration,
    gauges: LeaseGauges,
    /// The pod has been told of trouble, and not yet of its end.
    warned: bool,
    next_reminder: Duration,
    /// The interface went with its parent link, and no sync has seen its successor yet.
    awaiting_repair: bool,
    /// For a moment after the address is accepted.
    probe: Option<OpenProbe>,
    /// A host that answered for the address when the pod had it already.
    host_with_address: Option<Mac>,
}

impl<P: Protocol> LeaseTask<P> {
    pub(super) fn acquiring(
        leases: Arc<Leases>,
        owner: Owner,
        socket: PacketSocket,
        timeout: Duration,
        add: oneshot::Sender<Result<IpSettings>>,
    ) -> Self {
        let now = sys::now();
        let machine =
            P::acquire(Timing { acquisition_timeout: timeout, ..leases.settings.timing }, fastrand::u64(..), now);
        let task = Self::new(leases, Stage::Acquiring(owner, vec![add]), machine);
        Self { socket: Some(socket), next_sync: now + SYNC_INTERVAL, acquisition_timeout: timeout, ..task }
    }

    /// `None` if the record is not of this protocol.
    pub(super) fn resuming(leases: Arc<Leases>, record: Record) -> Option<Self> {
        let machine =
            P::resume(leases.settings.timing, fastrand::u64(..), sys::now(), &record.ip_settings, record.state)?;
        Some(Self { warned: record.state == LeaseState::Lost, ..Self::new(leases, Stage::Leased(record), machine) })
    }

    fn new(leases: Arc<Leases>, stage: Stage, machine: P) -> Self {
        let now = sys::now();
        Self {
            gauges: leases.settings.metrics.gauges(),
            leases,
            stage,
            machine,
            acquisition_timeout: Duration::ZERO,
            socket: None,
            last_sent: now,
            next_sync: now,
            warned: false,
            next_reminder: now,
            awaiting_repair: false,
            probe: None,
            host_with_address: None,
        }
    }

    pub(super) fn key(&self) -> LeaseKey {
        self.owner().key.lease(P::FAMILY)
    }

    pub(super) fn owner(&self) -> &Owner {
        match &self.stage {
            Stage::Acquiring(owner, _) | Stage::Leased(Record { owner, .. }) => owner,
        }
    }

    pub(super) async fn run(&mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut event = Event::Time;
        // Boxed, so that a lease at rest does not carry the room that its busiest moment needs.
        while Box::pin(self.handle(event)).await.is_continue() {
            event = self.next_event(&mut commands).await;
        }
    }

    fn settings(&self) -> &Settings {
        &self.leases.settings
    }

    fn address(&self) -> Option<IpNet> {
        if let Stage::Leased(record) = &self.stage { Some(record.ip_settings.address) } else { None }
    }

    async fn next_event(&mut self, commands: &mut mpsc::UnboundedReceiver<Command>) -> Event {
        let now = sys::now();
        let state = if let Stage::Leased(record) = &self.stage { Some(record.state) } else { None };
        self.gauges.set(Some(StateLabel::of(state, now)));
        let listen_until = self.last_sent + self.settings().timing.reply_timeout;
        if !self.machine.expects_reply() || now >= listen_until {
            self.socket = None;
        }
        let wake = self.machine.deadline().min(self.next_sync);
        let wake = if self.socket.is_some() { wake.min(listen_until) } else { wake };
        let wake = if self.probe.is_some() { wake.min(now + LATE_POLL_INTERVAL) } else { wake };
        let abandoned = std::future::poll_fn(|context| {
            let Stage::Acquiring(_, adds) = &mut self.stage else { return Poll::Pending };
            adds.retain_mut(|add| add.poll_closed(context).is_pending());
            if adds.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            Some(command) = commands.recv() => Event::Command(command),
            Some(message) = async { Some(self.socket.as_ref()?.receive().await) } => Event::Message(message),
            () = abandoned => Event::Abandoned,
            () = tokio::time::sleep(wake.saturating_sub(now)) => Event::Time,
        }
    }

    async fn handle(&mut self, event: Event) -> ControlFlow<()> {
        match event {
            Event::Command(command) => self.handle_command(command).await?,
            Event::Message(Ok((bytes, checksum))) => {
                let actions = self.take_in(Frame { bytes: &bytes, checksum });
                self.perform(actions).await?;
            }
            Event::Message(Err(error)) => {
                tracing::debug!("cannot receive: {error}");
                self.socket = None;
            }
            Event::Abandoned => {
                self.release_lease().await;
                return Break(());
            }
            Event::Time => {}
        }
        self.check_late_answers().await?;
        if sys::now() >= self.next_sync {
            self.sync_interface().await?;
        }
        let actions = self.machine.on_time(sys::now());
        self.perform(actions).await?;
        if self.machine.is_expiring() && !self.warned {
            self.record_event(LeaseEvent::Expiring);
        }
        let is_lost = matches!(self.stage, Stage::Leased(Record { state: LeaseState::Lost, .. }));
        if is_lost && sys::now() >= self.next_reminder {
            self.record_event(LeaseEvent::StillLost);
        }
        Continue(())
    }

    /// Gives a frame to the state machine, and returns what that decides.
    fn take_in(&mut self, frame: Frame<'_>) -> Actions<P> {
        let (Stage::Acquiring(owner, _) | Stage::Leased(Record { owner, .. })) = &self.stage;
        let client = self.socket.as_ref().map(|socket| Client { profile: &owner.profile, sender: socket.sender });
        let Some((name, actions)) = client.and_then(|client| self.machine.on_frame(sys::now(), frame, client)) else {
            return Vec::new();
        };
        self.settings().metrics.received(name);
        actions
    }

    async fn handle_command(&mut self, command: Command) -> ControlFlow<()> {
        // An answer that cannot be sent has nobody waiting for it.
        match command {
            Command::Release(answer) => {
                self.release_lease().await;
                let _ = answer.send(self.settings().store.remove(&self.key()).map_err(Error::from));
                return self.fail(Error::other("a DEL cancelled the DHCP exchange").within(self.error_context()));
            }
            Command::Allocate(interface, answer) if *interface != self.owner().interface => {
                self.sync_interface().await?;
                let message = "this container id already has a lease on another live interface; DEL that first";
                let _ = answer.send(Err(Error::other(message).within(self.error_context())));
            }
            Command::Allocate(_, answer) => match &mut self.stage {
                Stage::Acquiring(_, adds) => adds.push(answer),
                Stage::Leased(_) => drop(answer.send(self.ip_settings())),
            },
            Command::Check(answer) => {
                let _ = answer.send(self.check().await?);
            }
            Command::Probe(answer) => {
                self.sync_interface().await?;
                let _ = answer.send(());
            }
            Command::Defend(answer) => {
                self.announce().await?;
                let actions = self.machine.extend_early(sys::now());
                self.perform(actions).await?;
                let _ = answer.send(());
            }
        }
        Continue(())
    }

    fn ip_settings(&self) -> Result<IpSettings> {
        let error = match &self.stage {
            Stage::Acquiring(..) => Error::new(Code::TRY_AGAIN, "the lease is still being acquired"),
            Stage::Leased(Record { state: LeaseState::Lost, ip_settings, .. }) => Error::other(format!(
                "the lease on {} expired or was refused; wait for the DHCP server to grant it again, or recreate the pod",
                ip_settings.address
            )),
            Stage::Leased(record) => return Ok(record.ip_settings.clone()),
        };
        Err(error.within(self.error_context()))
    }

    async fn check(&mut self) -> ControlFlow<(), Result<IpSettings>> {
        let Ok(IpSettings { address, .. }) = self.ip_settings() else { return Continue(self.ip_settings()) };
        // A repair asks whether the lease is still held before it puts the address on the link's successor.
        let original = self.owner().interface.index;
        Continue(
            match self.with_interface(move |opened| Ok(opened.link.index != original || opened.has(address)?)).await? {
                Ok(true) | Err(InterfaceError::AwaitingRepair) => self.ip_settings(),
                Ok(false) => {
                    Err(Error::other(format!("the leased address {address} is missing")).within(self.error_context()))
                }
                Err(error) => Err(error.into()),
            },
        )
    }

    async fn perform(&mut self, actions: Actions<P>) -> ControlFlow<()> {
        let mut actions = VecDeque::from(actions);
        while let Some(action) = actions.pop_front() {
            match action {
                Action::Send(request) => self.send(request).await?,
                Action::Verify(ack) => actions.extend(self.verify(ack).await?),
                Action::Acquired(ip_settings, lease) => self.acquired(ip_settings, lease).await?,
                Action::Failed(failure) => {
                    let error = self.explain(&failure).await?;
                    return self.fail(error);
                }
                Action::Extended(lease) => {
                    tracing::info!(server = %lease.server, "the lease is extended for {}s", lease.seconds_left(sys::now()));
                    self.set_state(LeaseState::Held(lease)).await?;
                    if self.warned {
                        self.record_event(LeaseEvent::Renewed);
                    }
                }
                Action::Stale(lease) => {
                    self.set_state(LeaseState::Held(lease)).await?;
                    if !self.warned || sys::now() >= self.next_reminder {
                        self.record_event(LeaseEvent::Stale);
                    }
                }
                Action::Lost(loss) => {
                    self.settings().metrics.lost(loss);
                    self.set_state(LeaseState::Lost).await?;
                    self.record_event(LeaseEvent::Lost(loss));
                }
            }
        }
        Continue(())
    }

    async fn acquired(&mut self, ip_settings: IpSettings, lease: Lease) -> ControlFlow<()> {
        let record = Record::new(self.owner().clone(), ip_settings, LeaseState::Held(lease));
        let address = record.ip_settings.address;
        if address.addr().is_ipv6() {
            let undone = self.with_interface(move |opened| opened.undo_autoconfiguration(address.addr())).await?;
            undone.unwrap_or_else(|error| tracing::warn!("{error}"));
        }
        if let Err(error) = self.settings().store.put(&record) {
            self.release_lease().await;
            return self.fail(error.into());
        }
        tracing::info!(server = %lease.server, "leased {address} for {}s", lease.seconds_left(sys::now()));
        if let Stage::Acquiring(_, adds) = std::mem::replace(&mut self.stage, Stage::Leased(record)) {
            adds.into_iter().for_each(|add| drop(add.send(self.ip_settings())));
        }
        Continue(())
    }

    async fn explain(&mut self, failure: &P::Failure) -> ControlFlow<(), Error> {
        let mac = self.with_interface(|opened| Ok(opened.link.mac.to_string())).await?;
        let (code, advice) = failure.advice(mac.as_deref().unwrap_or("the pod"), self.acquisition_timeout);
        Continue(Error::new(code, format!("{failure}{advice}")).within(self.error_context()))
    }

    async fn set_state(&mut self, state: LeaseState) -> ControlFlow<()> {
        let Stage::Leased(record) = &mut self.stage else { return Continue(()) };
        record.state = state;
        if let Err(error) = self.leases.settings.store.put(record) {
            tracing::error!("{error}");
        }
        if state == LeaseState::Lost || record.removed_routes.is_some() {
            self.sync_interface().await
        } else {
            Continue(())
        }
    }

    fn record_event(&mut self, event: LeaseEvent) {
        self.warned = !matches!(event, LeaseEvent::Renewed);
        self.next_reminder = sys::now() + LOSS_REMINDER_INTERVAL;
        if let Some(address) = self.address() {
            self.report(event, address);
        }
    }

    fn report(&self, event: LeaseEvent, address: IpNet) {
        let state = if let Stage::Leased(record) = &self.stage { Some(record.state) } else { None };
        self.settings().recorder.record(event, self.owner(), address.addr(), state);
    }

    /// Ends the task, with `error` for any ADD that waits.
    fn fail<T>(&mut self, error: Error) -> ControlFlow<(), T> {
        if let Stage::Acquiring(_, adds) = &mut self.stage {
            adds.drain(..).for_each(|add| drop(add.send(Err(error.clone()))));
        }
        Break(())
    }

    fn error_context(&self) -> String {
        let key = &self.owner().key;
        format!("interface {}, network {}", key.ifname, key.network)
    }
}
