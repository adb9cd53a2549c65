//! As many pods as the range has addresses: the last ones must find the few that are left.

use braid_testkit::{ApiServer, in_parallel};

use super::bursts::{Burst, width};
use super::site::{Node, Site, Storage};
use crate::report::{Figure, Row, Target};
use crate::{Bench, call};

pub(crate) fn run(bench: &Bench) {
    let (api, braid, pods, fleet) = (&ApiServer::start(), bench.braid(), bench.scale(1000), bench.scale(20));
    let fill = |size| {
        let site = Site::with_size(api, Storage::Auto, size);
        let (_controller, nodes) = (site.controller(braid), site.nodes(braid, fleet));
        let _agents = in_parallel(&nodes, 4, Node::agent);
        Burst::of(bench, api, &nodes, pods)
    };
    // A new API server is slow at first, which would flatter whichever range came second.
    fill(None);
    let roomy = fill(None);
    let failed_before = call::failed(braid);
    let exact = fill(Some(pods));
    let work = format!("{pods} ADDs from {fleet} nodes, {} at a time, into a range of exactly {pods}", width(bench));
    Row::new(work, (exact.time, None))
        .reference("a roomy range", roomy.time)
        .target(Target::WithinReference(2.0))
        .print();
    Row::new("… those that failed", (Figure::Count((call::failed(braid) - failed_before) as f64), None))
        .target(Target::AtMost(0.0))
        .print();
    Row::new("… the nodes' API requests for each ADD", (exact.requests_for_each_add(), None))
        .reference("a roomy range", roomy.requests_for_each_add())
        .print();
}
