//! Links, addresses, routes and network namespaces.
