//! What goes wrong meanwhile. Faults of the nodes, faults of the control plane and edits run in lanes, and so overlap.

mod control_plane;
mod controller;
mod edit;
mod node;
mod restore;

use std::time::Duration;

use braid_testkit::NODES;

use crate::{Soak, lock, site};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillPlugins,
    KillDaemons,
    FillDisk,
    CutNode,
    Upgrade,
    RemakeParents,
    RebootNode,
    RestartApiServer,
    RestartEtcd,
    RestoreEtcd,
    RotateTokens,
    KillController,
    PauseController,
    ResizeSubnet,
    MoveRange,
    ExcludeAddresses,
    RenameNetwork,
}

impl Fault {
    /// Each lane's faults, with how often each comes in a round. Kills are cheap, and must hit many different moments.
    pub const LANES: [&[(Self, usize)]; 3] = [
        &[
            (Self::KillPlugins, 5),
            (Self::KillDaemons, 3),
            (Self::FillDisk, 1),
            (Self::CutNode, 1),
            (Self::RemakeParents, 2),
            (Self::RebootNode, 1),
        ],
        &[
            (Self::RestartApiServer, 1),
            (Self::RestartEtcd, 1),
            (Self::RestoreEtcd, 1),
            (Self::RotateTokens, 1),
            (Self::KillController, 2),
            (Self::PauseController, 1),
        ],
        &[(Self::ResizeSubnet, 1), (Self::MoveRange, 1), (Self::ExcludeAddresses, 1), (Self::RenameNetwork, 1)],
    ];

    fn is_survived_by_last_release(self) -> bool {
        use Fault::{CutNode, FillDisk, KillDaemons, KillPlugins, RebootNode, RestartApiServer, RestartEtcd};
        matches!(self, KillPlugins | KillDaemons | FillDisk | CutNode | RebootNode | RestartApiServer | RestartEtcd)
    }
}

/// The seed's choices for one fault.
struct Choices {
    node: &'static str,
    other_node: &'static str,
    /// How long things stay broken, at least.
    outage: Duration,
    random: fastrand::Rng,
}

impl Soak {
    /// Injects a lane's faults round after round, up to that many lifecycles. This build gets each once in any case.
    pub(crate) fn inject_faults(&self, lane: &[(Fault, usize)], lifecycles: usize, mut random: fastrand::Rng) {
        let lane = lane.iter().filter(|(fault, _)| self.is_current() || fault.is_survived_by_last_release());
        let full_round: Vec<_> = lane.clone().flat_map(|(fault, times)| std::iter::repeat_n(*fault, *times)).collect();
        let mut round: Vec<_> = lane.map(|(fault, _)| *fault).collect();
        // Pacing by pods and not by the clock gives a slow machine the same soak.
        let Some(pause) = self.plan.round.checked_div(full_round.len()) else { return };
        let mut due = 0;
        for number in 0.. {
            random.shuffle(&mut round);
            for fault in round {
                due += random.usize(pause / 2..=pause + pause / 2).max(1);
                if (number > 0 || !self.is_current()) && due.max(self.lifecycles()) > lifecycles {
                    return;
                }
                self.wait_for_lifecycles(due);
                if self.is_over() {
                    return;
                }
                self.inject(fault, random.fork());
            }
            round = full_round.clone();
        }
    }

    fn inject(&self, fault: Fault, mut random: fastrand::Rng) {
        let mut nodes = NODES;
        random.shuffle(&mut nodes);
        let outage = self.plan.outage.mul_f64(random.f64());
        let choices = Choices { node: nodes[0], other_node: nodes[1], outage, random };
        let is_local = Fault::LANES[0].iter().any(|(each, _)| *each == fault);
        let _node_fault = is_local.then(|| lock(&self.node_fault));
        self.say(format_args!("{fault:?}{}", if is_local { format!(" on {}", choices.node) } else { String::new() }));
        match fault {
            Fault::KillPlugins => self.losing_leases(fault, choices.node, || self.kill_plugins(choices)),
            Fault::KillDaemons => self.losing_leases(fault, choices.node, || self.kill_daemons(choices)),
            Fault::FillDisk => self.fill_disk(&choices),
            Fault::CutNode => self.cut_node(&choices),
            Fault::RebootNode => self.reboot_node(choices),
            Fault::RemakeParents => self.losing_leases(fault, choices.node, || self.remake_parents(choices)),
            Fault::RestartApiServer => self.restart("apiserver", &choices),
            Fault::RestartEtcd => self.restart("etcd", &choices),
            Fault::RotateTokens => self.rotate_tokens(),
            Fault::RestoreEtcd => self.restore_etcd(&choices),
            Fault::KillController => self.kill_controller(choices),
            Fault::PauseController => self.pause_controller(choices),
            Fault::ResizeSubnet => self.edit_network(|range| range.resizes += 1),
            Fault::MoveRange => self.edit_network(|range| range.moves += 1),
            Fault::ExcludeAddresses => self.edit_network(|range| range.exclusions += 1),
            Fault::RenameNetwork => self.rename_network(),
            Fault::Upgrade => self.losing_leases(fault, choices.node, || {
                self.losing_leases(fault, choices.other_node, || self.roll_out_this_build());
            }),
        }
        self.count(&format!("faults.{fault:?}"), 1);
    }

    pub(crate) fn upgrade(&self) {
        self.inject(Fault::Upgrade, fastrand::Rng::with_seed(self.plan.seed));
    }

    /// The DaemonSets roll as they would for an operator, while the pods come and go.
    fn roll_out_this_build(&self) {
        self.cluster.install(&site::values());
        self.accept_installed_files();
        self.say("  every node runs this build");
        self.put_counts_down_to_last_release();
        self.use_new_features();
    }

    fn lab(&self, args: &[&str]) {
        site::must(&mut self.cluster.lab(args));
    }
}
