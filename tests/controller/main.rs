//! Services and admission in `braid-controller`, as the chart installs it without Whereabouts, beside a real API server,
//! controller manager and CoreDNS. There is no kubelet: the tests write the pods' status, as it and Multus would.

mod admission;
mod own_objects;
mod own_pods;
mod services;
mod site;
mod tenants;
