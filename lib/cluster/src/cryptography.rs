//! The library behind all TLS: ring, or AWS-LC's FIPS module in a build with the feature `fips`.

#[cfg(all(feature = "fips", feature = "ring"))]
compile_error!("a FIPS build must not link ring; add --no-default-features");

#[cfg(feature = "fips")]
pub use rustls::crypto::default_fips_provider as provider;

/// The same library as the API client's.
#[cfg(feature = "ring")]
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small and needs no CMake")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Why a program must not run.
#[derive(Debug, thiserror::Error)]
pub enum NotFips {
    #[cfg(feature = "fips")]
    #[error("the cryptographic module is not in FIPS mode; build again with `make dist FIPS=1`")]
    Module,
    #[cfg(feature = "fips")]
    #[error("TLS would use algorithms that FIPS 140-3 does not approve; build again with `make dist FIPS=1`")]
    Algorithms,
    #[cfg(not(feature = "fips"))]
    #[error("the chart is for {0} but this image is not a FIPS build; set the image's tag to match")]
    Image(String),
}

/// Call it first in `main`. Every TLS client and server in the process then offers only approved algorithms.
///
/// The module has already tested itself, before `main`, and aborts the process if a test fails.
#[cfg(feature = "fips")]
pub fn start() -> Result<(), NotFips> {
    aws_lc_rs::try_fips_mode().map_err(|_| NotFips::Module)?;
    let provider = provider();
    if !provider.fips() || provider.install_default().is_err() {
        return Err(NotFips::Algorithms);
    }
    braid_host::program::FIPS_MODULE.get_or_init(|| format!("AWS-LC FIPS {}", aws_lc_rs::awslc_version()));
    Ok(())
}

/// Call it first in `main`. Whoever installs the FIPS chart must not get this build by way of a pinned image.
#[cfg(not(feature = "fips"))]
pub fn start() -> Result<(), NotFips> {
    match std::env::var("BRAID_CHART_VERSION") {
        Ok(chart) if chart.ends_with(braid_host::program::FIPS_SUFFIX) => Err(NotFips::Image(chart)),
        _ => Ok(()),
    }
}
