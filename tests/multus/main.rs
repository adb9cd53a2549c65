//! Tests of multus.
