//! `ip-reconciler` as a program: flags, exit codes, and reads that fail.

use braid_testkit::{Daemon, braid, wait_until};
use serde_json::json;

use crate::gate::{self, refusal};
use crate::scene::*;
use crate::site::*;

/// A scene with one address that a pass would free.
fn with_a_leak() -> (Scene, Node) {
    let scene = Scene::new();
    let node = scene.node("a");
    set_phase(&scene.running("job", &node, &plain()).path, "Succeeded");
    (scene, node)
}

#[test]
fn flags_and_credentials_that_are_wrong_give_upstreams_codes_and_name_the_cause() {
    for (flags, expected, cause) in [
        ("-h", 0, "--dry-run"),
        ("-no-such-flag", 2, "--no-such-flag"),
        ("-timeout=soon", 2, "--timeout"),
        ("-unreachable-node-timeout=0", 2, "more than zero"),
        ("-kubeconfig /absent", 2, "cannot load kubeconfig /absent"),
        ("-log-level=info -kubeconfig=", 2, "the service account's credentials"),
        ("-schedule=often", 3, "not a cron expression"),
    ] {
        let mut command = API.host().command(braid("ip-reconciler"));
        command.args(flags.split(' '));
        let Run { code, log } = run(command);
        assert!(code == expected && log.contains(cause), "{flags} gave {code}: {log}");
    }
}

#[test]
fn a_dry_run_says_what_it_would_do_and_writes_nothing() {
    let (scene, node) = with_a_leak();
    scene.running("partial", &node, &plain());
    scene.seed_pool(POOL, RANGE, json!({"2": null, "9": scene.entry("a", "absent")}));
    scene.reserve("10.0.0.8", "absent");
    let before = scene.objects();
    let log = scene.reconcile(&["--dry-run"]);
    assert_mentions(&log, &["would release 10.0.0.1: its pod has finished", "would repair 10.0.0.2"]);
    assert_mentions(log.lines().last().unwrap(), &["dry run", "4 held, 1 released, 1 repaired, 2 waiting"]);
    assert_eq!(scene.objects(), before);
}

#[test]
fn with_the_right_to_look_it_covers_every_namespace_as_upstream_does() {
    let ((scene, _node), elsewhere) = (with_a_leak(), Scene::new());
    let Run { code, log } = run(elsewhere.command(&API.kubeconfig(), &["-dry-run", "-log-format=json"]));
    let pod = format!("\"pod\":\"{}/job\"", scene.namespace);
    assert!(code == 0 && log.lines().any(|line| line.contains("would release") && line.contains(&pod)), "{log}");
}

#[test]
fn a_listing_that_fails_or_stops_short_frees_nothing() {
    let (scene, node) = with_a_leak();
    // Enough for a second page of pods.
    (0..16).for_each(|n| drop(scene.pod_object(&format!("filler{n}"), &node)));
    let before = scene.objects();
    for (words, answer) in [
        (["network-attachment-definitions?", ""], refusal(500)),
        (["/ippools?", ""], refusal(404)),
        (["/overlappingrangeipreservations?", ""], refusal(500)),
        (["/api/v1/pods?", ""], refusal(403)),
        (["/api/v1/pods?", "continue="], refusal(410)),
        (["/api/v1/pods?", "continue="], Some((200, json!({"kind": "Status", "metadata": {}})))),
        (["/api/v1/nodes?", ""], Some((502, json!("<html>")))),
        (["/pods/job", ""], refusal(500)),
    ] {
        let hook = |request: &str| answer.clone().filter(|_| words.iter().all(|word| request.contains(word)));
        let Run { code, log } = gate::pass(&scene, hook);
        assert!(code == 2 && log.contains("0 released") && log.contains("1 failed"), "{words:?} gave {code}: {log}");
        assert_eq!(scene.objects(), before);
    }
}

#[test]
fn a_write_that_fails_gives_its_code_and_the_next_pass_finishes() {
    let (scene, _node) = with_a_leak();
    for (verb, expected) in [("PATCH", 3), ("DELETE", 4)] {
        let Run { code, log } = gate::pass(&scene, |request| refusal(403).filter(|_| request.starts_with(verb)));
        assert!(code == expected && log.contains("the test says no"), "{verb} gave {code}: {log}");
        assert_eq!(scene.reserved(), ["10.0.0.1"]);
    }
    scene.reconcile(&[]);
    scene.assert_empty(&[]);
}

#[test]
fn every_listing_is_paged_and_a_page_that_is_too_large_is_asked_for_in_parts() {
    let (scene, _node) = with_a_leak();
    let (mut limits, mut oversized) = (Vec::new(), Some(json!({"metadata": {}, "padding": "x".repeat(7 << 20)})));
    let Run { code, log } = gate::pass(&scene, |request| {
        let limit = request.split(['?', '&']).find_map(|part| part.strip_prefix("limit=")?.parse::<u32>().ok());
        assert!(limit.is_some_and(|limit| limit <= 500) || !request.contains("s?"), "{request}");
        limits.extend(limit.filter(|_| request.contains("/pods?")));
        oversized.take_if(|_| request.contains("/pods?")).map(|page| (200, page))
    });
    assert_eq!((code, &limits[..2]), (0, &[16, 4][..]), "{log}");
    scene.assert_empty(&[]);
}

#[test]
fn on_a_schedule_it_outlasts_a_failed_pass_and_stops_cleanly() {
    let (scene, _node) = with_a_leak();
    let kubeconfig = API.kubeconfig_with(&scene.namespace, "revoked");
    let mut program = Daemon::start(scene.command(&kubeconfig, &["--schedule", "* * * * * *"]));
    program.wait_for_log("refused the credentials");
    assert_eq!(scene.kubeconfig(), kubeconfig);
    wait_until("a later pass", || scene.reserved().is_empty());
    assert_eq!(program.terminate().code(), Some(0));
}
