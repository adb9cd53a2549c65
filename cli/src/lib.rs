//! A kubectl plugin that shows and repairs pods' extra networks.
