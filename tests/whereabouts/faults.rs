//! Kills, lost replies, outages and refused tokens.

use braid_testkit::{ApiServer, Cni, Loss, Relay, wait_until};
use serde_json::{Value, json};

use crate::site::*;

/// Kills the call at a loss that is planned, and says whether the call got that far.
fn kill_at(relay: &Relay, step: usize, loss: Loss, call: &Cni, verb: &str) -> bool {
    relay.lose(step, loss);
    let mut plugin = call.spawn(verb);
    wait_until("the loss or the end", || relay.has_struck() || plugin.try_wait().unwrap().is_some());
    plugin.kill().unwrap();
    plugin.wait().unwrap();
    let struck = relay.has_struck();
    relay.set_down(false);
    struck
}

/// Runs `scene` with a loss of each request in turn, and of each reply, until it says that there are no more.
fn at_every_step(at_least: usize, mut scene: impl FnMut(usize, Loss) -> bool) {
    for loss in [Loss::Request, Loss::Reply] {
        let steps = (0..100).take_while(|&step| scene(step, loss)).count();
        assert!((at_least..100).contains(&steps), "{steps} steps");
    }
}

fn dual_stack() -> [Value; 3] {
    each_storage("10.0.0.0/24").map(|mut config| {
        config["ipam"]["ipRanges"] = json!([{"range": "fd00::/64"}]);
        config
    })
}

#[test]
fn an_add_killed_at_any_step_is_finished_by_its_repeat_or_undone_by_del() {
    for config in dual_stack() {
        let site = Site::new();
        let node = site.node("n");
        let (relay, call) = (node.relay(), node.pod("p", &config));
        for repeat in [false, true] {
            at_every_step(4, |step, loss| {
                let struck = kill_at(&relay, step, loss, &call, "ADD");
                if repeat {
                    assert_eq!(add(&call), "10.0.0.1/24 fd00::1/64");
                }
                call.del();
                assert_eq!((site.reserved(), site.entries()), Default::default(), "step {step}, {loss:?}, {config}");
                assert!(node.host.files(&format!("{STATE}/records")).is_empty());
                struck
            });
        }
    }
}

#[test]
fn a_del_killed_at_any_step_is_finished_by_its_repeat() {
    for config in dual_stack() {
        let site = Site::new();
        let node = site.node("n");
        let (relay, call) = (node.relay(), node.pod("p", &config));
        at_every_step(2, |step, loss| {
            call.add();
            let struck = kill_at(&relay, step, loss, &call, "DEL");
            call.del();
            site.assert_empty(&[&node]);
            struck
        });
    }
}

#[test]
fn a_del_of_upstreams_records_killed_at_any_step_is_finished_by_its_repeat() {
    let site = Site::new();
    let node = site.node("n");
    let (relay, call) = (node.relay(), node.pod("p", &network(json!({"range": "10.0.0.0/24"}))));
    at_every_step(6, |step, loss| {
        site.seed_pool("10.0.0.0-24", "10.0.0.0/24", json!({"7": entry("p", "p")}));
        site.seed_reservation("10.0.0.7", "p");
        let struck = kill_at(&relay, step, loss, &call, "DEL");
        call.del();
        site.assert_empty(&[&node]);
        struck
    });
}

#[test]
fn a_connection_lost_after_any_write_costs_no_address() {
    let site = Site::new();
    let node = site.node("n");
    let (relay, call) = (node.relay(), node.pod("p", &network(json!({"range": "10.0.0.0/24"}))));
    for step in 0..5 {
        relay.lose(step, Loss::Connection);
        // On a slow machine the time for a second try within the call may be up, and the runtime repeats the call.
        if let Err(error) = call.run("ADD").answer {
            assert_eq!(error.code, 11, "{}", error.msg);
            call.add();
        }
        assert_eq!((site.reserved(), site.entries().len()), (vec!["10.0.0.1".to_owned()], 1), "step {step}");
        relay.set_down(false);
        call.del();
    }
}

#[test]
fn an_absent_or_silent_server_and_a_refused_token_are_reported_as_such_with_code_11() {
    let site = Site::new();
    let node = site.node("n");
    let call = node.pod("p", &network(json!({"range": "10.0.0.0/24"})));
    let fails_with = |cause: &str| {
        let error = call.must_fail("ADD");
        assert!(error.code == 11 && error.msg.starts_with(cause), "{error:?}");
        site.assert_empty(&[&node]);
    };
    node.point_at("https://127.0.0.1:1", ApiServer::TOKEN);
    fails_with("the API server is unreachable");
    node.point_at(ApiServer::URL, "revoked");
    fails_with("the API server refused the credentials");
    node.relay().lose(0, Loss::Request);
    fails_with("the API server did not answer");
}

#[test]
fn a_del_during_an_outage_is_queued_and_finished_by_the_next_call_or_the_agent() {
    let site = Site::new();
    let (node, config) = (site.node("n"), network(json!({"range": "10.0.0.0/24"})));
    let relay = node.relay();
    let [first, second] = ["first", "second"].map(|name| node.pod(name, &config));
    first.add();
    relay.set_down(true);
    assert_mentions(&first.run("DEL").stderr, &["the release is queued"]);
    assert_eq!(site.reserved(), ["10.0.0.1"]);
    relay.set_down(false);
    wait_until("the next call to finish the release", || {
        second.run("DEL").answer.is_ok() && site.reserved().is_empty()
    });

    let _agent = node.agent();
    second.add();
    site.seed_pool("10.0.0.0-24", "10.0.0.0/24", json!({"7": entry("theirs", "theirs")}));
    relay.set_down(true);
    second.del();
    node.pod("theirs", &config).del();
    assert_eq!(node.pod("refused", &config).must_fail("ADD").code, 11);
    relay.set_down(false);
    wait_until("the agent to finish the releases", || node.state_files().is_empty());
    site.assert_empty(&[&node]);
}

#[test]
fn an_add_whose_caller_has_gone_is_undone_by_the_agent() {
    let site = Site::new();
    let (node, config) = (site.node("n"), network(json!({"range": "10.0.0.0/24"})));
    site.seed_pool("10.0.0.0-16", "10.0.0.0/16", json!({}));
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", site.namespace);
    let lease =
        json!({"metadata": {"name": "whereabouts"}, "spec": {"holderIdentity": "slow", "leaseDurationSeconds": 600}});
    API.must("POST", &leases, Some(&lease));
    let agent = node.agent();
    let mut plugin = node.pod("p", &config).spawn("ADD");
    wait_until("the claim", || !site.entries().is_empty());
    plugin.kill().unwrap();
    plugin.wait().unwrap();
    API.must("DELETE", &format!("{leases}/whereabouts"), None);
    agent.wait_for_log("the caller went away");
    site.assert_empty(&[&node]);
}

#[test]
fn an_agent_removes_the_lock_files_that_a_killed_one_left() {
    let site = Site::new();
    let (node, lock) = (site.node("n"), "/var/lib/cni/whereabouts/locks/of-a-killed-holder");
    node.host.write(lock, "");
    let _agent = node.agent();
    wait_until("the file to go", || node.host.read(lock).is_none());
}

#[test]
fn the_plugin_finishes_an_add_by_itself_when_the_agent_is_killed_under_it() {
    let site = Site::new();
    let (node, config) = (site.node("n"), network(json!({"range": "10.0.0.0/24"})));
    let (relay, call) = (node.relay(), node.pod("p", &config));
    for step in 0..2 {
        let mut agent = node.agent();
        relay.lose(step, Loss::Reply);
        std::thread::scope(|scope| {
            let adding = scope.spawn(|| add(&call));
            wait_until("the lost reply", || relay.has_struck());
            agent.kill();
            assert_eq!(adding.join().unwrap(), "10.0.0.1/24");
        });
        call.del();
        assert_eq!((site.reserved(), site.entries()), Default::default());
    }
}
