//! Tests of whereabouts.
