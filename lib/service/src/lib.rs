//! What the daemons share: flags, logs, sockets, probes and metrics.
