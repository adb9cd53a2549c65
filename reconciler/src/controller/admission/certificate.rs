//! A replica's own certificate. It is self-signed, and its key never leaves the process, so there is no Secret to guard
//! and no authority to rotate.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use braid_cluster::cryptography;
use braid_ipam::node::Fatal;
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

pub(super) struct Certificate {
    pub(super) pem: String,
    pub(super) server: Arc<ServerConfig>,
    issued: SystemTime,
}

impl Certificate {
    /// It is valid from half a lifetime ago, for the sake of an API server whose clock is behind.
    pub(super) fn new(dns_name: &str, lifetime: Duration) -> Result<Self, Fatal> {
        let (key, issued) = (KeyPair::generate()?, SystemTime::now());
        let now = rcgen::date_time_ymd(1970, 1, 1) + issued.duration_since(SystemTime::UNIX_EPOCH)?;
        let mut params = CertificateParams::new([dns_name.to_owned()])?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, "braid-controller");
        (params.not_before, params.not_after) = (now - lifetime / 2, now + lifetime);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.self_signed(&key)?;
        let server = ServerConfig::builder_with_provider(cryptography::provider().into())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        Ok(Self { pem: certificate.pem(), server: Arc::new(server), issued })
    }

    /// By the wall clock, as its validity is. A step backwards ages it too.
    pub(super) fn age(&self) -> Duration {
        self.issued.elapsed().unwrap_or_else(|ahead| ahead.duration())
    }
}
