//! Whether an address is still in use, and by which network, judged from the cluster's objects alone.

mod definitions;
mod evidence;
mod held;
mod origin;
#[cfg(test)]
mod tests;
mod verdict;

pub use self::definitions::{Definition, identify_pool, uses_reservations};
pub use self::evidence::{Evidence, PodSummary, Reachability, node_of};
pub use self::held::{Gap, Held, Owner, Reserved};
pub use self::origin::{Origin, Relation, Source};
pub use self::verdict::{Death, Verdict};
