//! The API server's own time for what an address needs.

use std::time::{Duration, Instant};

use braid_cluster::{Credentials, Reservation};
use braid_testkit::ApiServer;
use kube::api::PostParams;

/// The time of each bare create of a reservation, one after another on a warm connection.
pub(crate) fn bare_creates(api: &ApiServer, namespace: &str, count: usize) -> Vec<Duration> {
    let create_all = async {
        let client = braid_cluster::connect(Credentials::Kubeconfig(api.kubeconfig())).await.expect("a client");
        let (reservations, mut times) = (kube::Api::namespaced(client, namespace), Vec::new());
        for n in 0..=count {
            let mut object = Reservation::default();
            (object.metadata.name, object.spec.podref) = (Some(format!("bare-{n}")), "default/bare".to_owned());
            let started = Instant::now();
            reservations.create(&PostParams::default(), &object).await.expect("it is created");
            times.push(started.elapsed());
        }
        times.split_off(1)
    };
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    api.host().enter(|| runtime().block_on(create_all))
}
