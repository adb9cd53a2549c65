//! What goes wrong meanwhile. Faults of the nodes and of the control plane run in two lanes, and so overlap.

mod control_plane;
mod controller;
mod node;
mod restore;

use std::time::Duration;

use braid_testkit::{NODES, try_run};

use crate::{Soak, lock};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillPlugins,
    KillDaemons,
    FillDisk,
    CutNode,
    RebootNode,
    RestartApiServer,
    RestartEtcd,
    RestoreEtcd,
    RotateTokens,
    KillController,
    PauseController,
}

impl Fault {
    /// Each lane's faults, with how often each comes in a round. Kills are cheap, and must hit many different moments.
    pub const LANES: [&[(Self, usize)]; 2] = [
        &[
            (Self::KillPlugins, 3),
            (Self::KillDaemons, 2),
            (Self::FillDisk, 1),
            (Self::CutNode, 1),
            (Self::RebootNode, 1),
        ],
        &[
            (Self::RestartApiServer, 1),
            (Self::RestartEtcd, 1),
            (Self::RestoreEtcd, 1),
            (Self::RotateTokens, 1),
            (Self::KillController, 1),
            (Self::PauseController, 1),
        ],
    ];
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
    /// Injects every fault of a lane once, and then round after round until the soak is over.
    pub(crate) fn inject_faults(&self, lane: &[(Fault, usize)], mut random: fastrand::Rng) {
        let full_round: Vec<_> = lane.iter().flat_map(|(fault, times)| std::iter::repeat_n(*fault, *times)).collect();
        let mut round: Vec<_> = lane.iter().map(|(fault, _)| *fault).collect();
        // Pacing by pods and not by the clock gives a slow machine the same soak.
        let pause = self.plan.round / full_round.len();
        let mut due = 0;
        for number in 0.. {
            random.shuffle(&mut round);
            for fault in round {
                due += random.usize(pause / 2..=pause + pause / 2).max(1);
                if number > 0 && due > self.plan.lifecycles {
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
            Fault::RestartApiServer => self.restart("apiserver", &choices),
            Fault::RestartEtcd => self.restart("etcd", &choices),
            Fault::RotateTokens => self.rotate_tokens(),
            Fault::RestoreEtcd => self.restore_etcd(&choices),
            Fault::KillController => self.kill_controller(choices),
            Fault::PauseController => self.pause_controller(choices),
        }
        *lock(&self.faults).entry(fault).or_default() += 1;
    }

    fn lab(&self, args: &[&str]) {
        try_run(&mut self.cluster.lab(args), "").unwrap_or_else(|error| panic!("lab.sh {args:?} failed with {error}"));
    }
}
