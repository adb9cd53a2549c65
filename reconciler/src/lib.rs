//! Frees the addresses of pods that are provably gone.
