//! The runtime against stand-in plugins: shell scripts that record their calls.

use std::fs;

use tempfile::TempDir;

use super::*;

const RECORDER: &str = r#"#!/bin/sh
dir=$(dirname "$0") name=$(basename "$0")
echo "$name $CNI_COMMAND $CNI_CONTAINERID" >>"$dir/calls"
cat >"$dir/$name.$CNI_COMMAND"
if [ -e "$dir/$name.fails" ]; then cat "$dir/$name.fails"; exit 1; fi
if [ "$CNI_COMMAND" = ADD ]; then echo "{\"interfaces\": [{\"name\": \"$name\"}]}"; fi
"#;

struct Fixture {
    dir: TempDir,
    runtime: Runtime,
    network: Network,
}

impl Fixture {
    fn new(version: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        for name in ["a", "b", "bridge"] {
            braid_host::file::write_atomic(&dir.path().join(name), RECORDER.as_bytes(), 0o755).unwrap();
        }
        let executor = Executor::new(vec![dir.path().into()]);
        let runtime = Runtime { executor, cache: Cache::under(dir.path()), on_stderr: |_, _| {} };
        let config = json!({"name": "n", "cniVersion": version, "plugins": [{"type": "a"}, {"type": "b"}]});
        Self { dir, runtime, network: Network::new(config).unwrap() }
    }

    fn take_calls(&self) -> String {
        let calls = fs::read_to_string(self.dir.path().join("calls")).unwrap_or_default();
        fs::write(self.dir.path().join("calls"), "").unwrap();
        calls.lines().map(str::trim).collect::<Vec<_>>().join(", ")
    }

    fn input(&self, call: &str) -> Value {
        serde_json::from_slice(&fs::read(self.dir.path().join(call)).unwrap()).unwrap()
    }
}

fn pod(id: &str) -> Attachment {
    Attachment { container_id: id.into(), netns: "/ns".into(), ifname: "net1".into(), ..Attachment::default() }
}

#[test]
fn results_are_chained_on_add_and_replayed_from_the_cache() {
    let it = Fixture::new("1.0.0");
    assert_eq!(it.runtime.add(&it.network, &pod("c")).unwrap().interfaces[0].name, "b");
    it.runtime.check(&it.network, &pod("c")).unwrap();
    it.runtime.del(&it.network, &pod("c")).unwrap();
    assert_eq!(it.take_calls(), "a ADD c, b ADD c, a CHECK c, b CHECK c, b DEL c, a DEL c");
    for (call, last) in [("b.ADD", "a"), ("a.CHECK", "b"), ("a.DEL", "b")] {
        assert_eq!(it.input(call)["prevResult"], json!({"cniVersion": "1.0.0", "interfaces": [{"name": last}]}));
    }
    assert_eq!(it.runtime.cache.list(None).unwrap(), []);
}

#[test]
fn an_old_network_gets_no_newer_verb_and_no_result_on_del() {
    let it = Fixture::new("0.3.1");
    it.runtime.add(&it.network, &pod("c")).unwrap();
    it.runtime.check(&it.network, &pod("c")).unwrap();
    it.runtime.status(&it.network).unwrap();
    it.runtime.gc(&it.network, &[]).unwrap();
    assert_eq!(it.take_calls(), "a ADD c, b ADD c, b DEL c, a DEL c");
    assert_eq!(it.input("a.DEL").get("prevResult"), None);
}

#[test]
fn a_failing_del_does_not_stop_the_rest_and_keeps_the_cache() {
    let it = Fixture::new("1.0.0");
    it.runtime.add(&it.network, &pod("c")).unwrap();
    fs::write(it.dir.path().join("b.fails"), r#"{"code": 11, "msg": "busy"}"#).unwrap();
    assert_eq!(it.runtime.del(&it.network, &pod("c")), Err(Error::new(Code::TRY_AGAIN, "busy")));
    assert!(it.take_calls().ends_with("b DEL c, a DEL c"));
    assert!(it.runtime.cache.get("n", &pod("c")).is_some());
}

#[test]
fn a_missing_plugin_fails_add_before_anything_runs_and_does_not_block_del() {
    let it = Fixture::new("1.0.0");
    fs::remove_file(it.dir.path().join("b")).unwrap();
    assert!(it.runtime.add(&it.network, &pod("c")).unwrap_err().msg.starts_with("plugin \"b\" is not installed"));
    assert_eq!(it.take_calls(), "");
    it.runtime.del(&it.network, &pod("c")).unwrap();
}

#[test]
fn a_crash_is_reported_with_what_the_plugin_said() {
    let it = Fixture::new("1.0.0");
    fs::write(it.dir.path().join("a.fails"), "panic: oops\nstack").unwrap();
    let error = it.runtime.add(&it.network, &pod("c")).unwrap_err();
    assert_eq!(error, Error::other("plugin \"a\" failed (exit status: 1): panic: oops"));
}

#[test]
fn gc_deletes_stale_attachments_and_passes_the_list_on() {
    let it = Fixture::new("1.1.0");
    for id in ["kept", "stale"] {
        it.runtime.add(&it.network, &pod(id)).unwrap();
    }
    it.take_calls();
    it.runtime.gc(&it.network, &[AttachmentId { container_id: "kept".into(), ifname: "net1".into() }]).unwrap();
    assert_eq!(it.take_calls(), "b DEL stale, a DEL stale, a GC, b GC");
    assert_eq!(it.input("a.GC")["cni.dev/valid-attachments"], json!([{"containerID": "kept", "ifname": "net1"}]));
}

#[test]
fn an_entry_that_libcni_wrote_opens_and_a_truncated_one_is_absent() {
    let it = Fixture::new("1.0.0");
    let written = include_str!("libcni-cache.json");
    let path = it.dir.path().join("results/entry");
    braid_host::file::write_atomic(&path, written.as_bytes(), 0o600).unwrap();
    let entry = it.runtime.cache.list(None).unwrap().remove(0);
    assert_eq!((entry.network.name.as_str(), entry.network.plugins[0].kind.as_str()), ("wb", "macvlan"));
    assert_eq!(entry.attachment.args.get("K8S_POD_NAME"), Some("both"));
    assert_eq!(entry.result.ips[0].address.to_string(), "192.168.50.10/24");
    fs::write(&path, &written[..100]).unwrap();
    assert_eq!(it.runtime.cache.list(None).unwrap(), []);
}

#[test]
fn a_failed_add_says_how_far_it_got() {
    let it = Fixture::new("1.0.0");
    fs::write(it.dir.path().join("b.fails"), "").unwrap();
    let mut succeeded = 0;
    assert!(it.runtime.add_counting(&it.network, &pod("c"), &mut Preloader::default(), &mut succeeded).is_err());
    assert_eq!(succeeded, 1);
}

#[test]
fn a_preloaded_plugin_serves_only_the_call_that_it_was_started_for() {
    let it = Fixture::new("1.0.0");
    let network = Network::new(json!({"name": "n", "cniVersion": "1.0.0", "type": "bridge"})).unwrap();
    let serves = |kind, id| Preloader::new(&it.runtime, [(&network, pod("c"))]).take(kind, &pod(id)).is_some();
    // On a busy machine, one may be too old by the time that it is taken.
    assert!((0..20).any(|_| serves("bridge", "c")));
    assert!(!serves("bridge", "other") && !serves("macvlan", "c"));
}

#[test]
fn the_next_plugins_busy_file_does_not_use_up_the_timeout_of_the_one_at_work() {
    let mut it = Fixture::new("1.0.0");
    it.runtime.executor.timeout = Some(BUSY_RETRY_TIMEOUT);
    let being_installed = fs::OpenOptions::new().write(true).open(it.dir.path().join("bridge")).unwrap();
    let [first, next] =
        ["a", "bridge"].map(|kind| Network::new(json!({"name": kind, "cniVersion": "1.0.0", "type": kind})).unwrap());
    let mut preloader = Preloader::new(&it.runtime, [(&first, pod("c")), (&next, pod("c"))]);
    it.runtime.add_counting(&first, &pod("c"), &mut preloader, &mut 0).unwrap();
    drop(being_installed);
    it.runtime.add_counting(&next, &pod("c"), &mut preloader, &mut 0).unwrap();
    assert_eq!(it.take_calls(), "a ADD c, bridge ADD c");
}
