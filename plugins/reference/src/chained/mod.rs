//! The plugins that adjust an interface which an earlier plugin made, and the skeleton that runs them.

mod bandwidth;
mod firewall;
mod portmap;
mod sbr;
mod tuning;
mod vrf;

use std::marker::PhantomData;

use braid_cni::{Call, CniResult, Plugin, Result, Undo, Version};
use braid_netconf::config::Config;

use crate::pod::previous_result;

/// What is particular to one chained plugin. The implementing type is its config.
///
/// The methods of DEL and GC take no `self`, since they must work with a config that ADD refused.
pub(crate) trait ChainedPlugin: Config {
    const OLDEST: Version = Version::V0_1_0;

    /// Does the work, and amends the result if need be. `undo` gets the way back from each change.
    fn apply<'a>(&'a self, call: &'a Call, result: &mut CniResult, undo: &mut Undo<'a>) -> Result<()>;

    fn verify(&self, call: &Call, result: &CniResult) -> Result<()>;

    fn remove(call: &Call) -> Result<()>;

    /// Removes what stale attachments have on the node.
    fn gc(_call: &Call) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Skeleton<S>(PhantomData<fn() -> S>);

impl<S> Skeleton<S> {
    pub(crate) const NEW: Self = Self(PhantomData);
}

impl<S: ChainedPlugin> Plugin for Skeleton<S> {
    fn oldest_version(&self) -> Version {
        S::OLDEST
    }

    fn add(&self, call: &Call) -> Result<CniResult> {
        let plugin = S::read(call)?;
        let mut result = previous_result(call)?;
        Undo::on_failure(|undo| plugin.apply(call, &mut result, undo))?;
        Ok(result)
    }

    fn del(&self, call: &Call) -> Result<()> {
        S::remove(call)
    }

    fn check(&self, call: &Call) -> Result<()> {
        S::read(call)?.verify(call, &previous_result(call)?)
    }

    fn gc(&self, call: &Call) -> Result<()> {
        S::gc(call)
    }

    /// They depend on no daemon and no pool.
    fn status(&self, _call: &Call) -> Result<()> {
        Ok(())
    }
}
