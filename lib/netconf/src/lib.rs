//! Every plugin's config: its types, its parser and its lint rules.
//!
//! Nothing here touches the kernel, a file or the API server, so a program can check a config without linking the plugin.

pub mod whereabouts;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
