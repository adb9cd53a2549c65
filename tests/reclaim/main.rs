//! Tests of reclaim.
