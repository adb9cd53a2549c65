//! Whereabouts: cluster-wide address allocation.
