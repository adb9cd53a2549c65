//! The API server's client and the four custom resources.
