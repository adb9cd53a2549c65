//! Throwaway hosts, API servers and clusters for the tests and the benchmark.
