//! Input past the limits is refused at every door of a node, by a process whose memory and CPU time are capped.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{Cni, Daemon, Host, braid, in_parallel, wait_until};
use serde_json::{Value, json};

use crate::node::{API, Node};

const LIMIT: usize = 4 << 20;
/// The kernel ends a process that passes either. CPU time, unlike the clock, does not depend on the machine's load.
const PLUGIN_CAPS: &str = "--data=33554432 --cpu=5";
/// A daemon's allowance also holds the stacks of its threads, which it hardly touches.
const DAEMON_CAPS: &str = "--data=134217728 --cpu=30";
const PLUGINS: &str = "bandwidth bond bridge dhcp dummy firewall flannel host-device host-local ipvlan loopback macvlan \
                       multus multus-shim passthru portmap ptp sbr static tap tuning vlan vrf whereabouts";

/// Too deep only at its very end, after as many values as 4 MiB can hold.
fn wide_then_deep() -> String {
    format!("{{\"a\":[{}{}", "[0],".repeat(LIMIT / 4 - 100), "[".repeat(65))
}

fn limit_memory(host: &Host, daemon: &Daemon) {
    host.sh(&format!("prlimit --pid {} {DAEMON_CAPS}", daemon.id()));
}

/// Sends `head` and then `filler` until the daemon hangs up, which must be long before 256 MiB.
fn flood(host: &Host, socket: &str, head: &[u8], filler: &[u8]) {
    let mut stream = UnixStream::connect(host.path(socket)).unwrap();
    stream.set_write_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(head).unwrap();
    let block = filler.repeat((1 << 20) / filler.len() + 1);
    let error = (0..(256 << 20) / block.len()).find_map(|_| stream.write_all(&block).err()).expect("a refusal");
    assert!(matches!(error.kind(), std::io::ErrorKind::BrokenPipe | std::io::ErrorKind::ConnectionReset), "{error}");
}

#[test]
fn every_plugin_refuses_a_config_that_is_endless_or_too_deep() {
    let host = Host::new();
    let sandbox = host.sandbox("p");
    host.write("/run/deep", "[".repeat(LIMIT));
    host.write("/run/wide", wide_then_deep());
    host.write("/run/capped", format!("#!/bin/sh\nexec prlimit {PLUGIN_CAPS} \"$PLUGIN\" <\"$INPUT\"\n"));
    let refusal = |plugin: &str, input: &str| {
        let call = Cni::new(&sandbox, &json!({})).plugin("/run/capped").env("INPUT", input);
        call.env("PLUGIN", braid(plugin).to_str().unwrap()).must_fail("ADD").msg
    };
    for plugin in PLUGINS.split_whitespace() {
        assert!(refusal(plugin, "/dev/zero").contains("limit of 4 MiB"), "{plugin}");
        assert!(refusal(plugin, "/run/deep").contains("more than 64 levels"), "{plugin}");
    }
    for executable in ["bridge", "dhcp", "multus", "whereabouts"] {
        assert!(refusal(executable, "/run/wide").contains("more than 64 levels"), "{executable}");
    }
}

#[test]
fn the_multus_daemon_refuses_a_pod_past_a_limit_and_serves_the_next() {
    let node = Node::new();
    let daemon = node.daemon(&json!({}));
    limit_memory(&node.host, &daemon);
    let mut large = node.macvlan(1);
    node.network("lan", &large);
    large["padding"] = "x".repeat(1 << 20).into();
    node.network("large", &large);
    API.must(
        "POST",
        node.network_path("").trim_end_matches('/'),
        Some(&json!({
        "apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": "deep"}, "spec": {"config": "[".repeat(1 << 20)}})),
    );
    let long = json!({"cniVersion": "1.0.0", "plugins": vec![json!({"type": "tuning"}); 2000]});
    node.network("long", &long);
    node.network("intricate", &json!({"type": "macvlan", "padding": vec![json!({"": 0}); 100_000]}));
    let with_args = |name: &str, args: Value| json!([{"name": name, "cni-args": {"a": args}}]).to_string();
    // The API server allows 256 KiB of annotations.
    let cases = [
        (vec!["lan"; 257].join(","), "at most 256 networks"),
        (vec!["a"; 120_000].join(","), "at most 256 networks"),
        (format!("[{}]", vec!["{}"; 9_000].join(",")), "at most 256 networks"),
        (format!("[{}]", vec!["{}"; 80_000].join(",")), "limit of 10000 JSON values"),
        (with_args("lan", vec![json!({"": 0}); 34_000].into()), "limit of 10000 JSON values"),
        (with_args("long", vec![0; 9_000].into()), "limit of 10000 JSON values"),
        (with_args("long", "x".repeat(240_000).into()), "limit of 4 MiB"),
        ("intricate".to_owned(), "limit of 10000 JSON values"),
        ("[".repeat(250_000), "more than 64 levels"),
        ("deep".to_owned(), "more than 64 levels"),
        (vec!["large"; 256].join(","), "limit of 4 MiB"),
    ];
    for (index, (annotation, cause)) in cases.iter().enumerate() {
        let error = node.pod(&format!("p{index}"), annotation).cni.must_fail("ADD");
        assert!(error.msg.contains(cause), "case {index}: {error:?}");
    }
    node.assert_clean();

    let many: Value = (0..9_900).map(|number| (format!("k{number}"), 0)).collect();
    node.pod("next", &json!([{"name": "lan", "cni-args": many}]).to_string()).cni.add();
}

#[test]
fn the_multus_daemon_serves_eight_pods_at_the_limits_at_once() {
    let node = Node::new();
    let daemon = node.daemon(&json!({}));
    node.host.sh(&format!("prlimit --pid {} --data={}", daemon.id(), 256 << 20));
    node.network("lan", &node.macvlan(1));
    let args = json!({"text": "x".repeat(200_000), "objects": vec![json!({"": 0}); 4_900]});
    let annotation = json!([{"name": "lan", "cni-args": args}]).to_string();
    let pods: Vec<_> = (0..8).map(|index| node.pod(&format!("p{index}"), &annotation)).collect();
    for verb in ["ADD", "DEL"] {
        in_parallel(&pods, pods.len(), |pod| pod.cni.must(verb));
    }
    node.assert_clean();
}

#[test]
fn the_multus_daemon_refuses_a_request_past_a_limit_and_serves_the_next() {
    let node = Node::new();
    let daemon = node.daemon(&json!({}));
    limit_memory(&node.host, &daemon);
    let head = b"POST /cni HTTP/1.1\r\nHost: dummy\r\n";
    flood(&node.host, "/run/multus/multus.sock", head, b"a");
    flood(&node.host, "/run/multus/multus.sock", &[&head[..], b"Content-Length: 9999999999\r\n\r\n"].concat(), b" ");
    let environment = json!({"CNI_COMMAND": "DEL", "CNI_CONTAINERID": "c"});
    let requests = [
        json!({"env": environment, "config": BASE64.encode(wide_then_deep())}).to_string(),
        format!("{{\"interfaceAttributes\":{}0{}}}}}", wide_then_deep(), "]".repeat(66)),
    ];
    for request in requests {
        let (status, reply) = node.socket("POST", "/delegate", &request);
        assert!(status == 400 && reply.contains("more than 64 levels"), "{status} {reply}");
    }
    node.pod("next", "").cni.add();
}

#[test]
fn the_whereabouts_agent_hangs_up_on_an_endless_request_and_greets_the_next() {
    const SOCKET: &str = "/var/lib/cni/whereabouts/agent.sock";
    let node = Node::new();
    let mut command = node.host.command(braid("ip-control-loop"));
    command.args(["-metrics-address=", "-kubeconfig"]).arg(API.kubeconfig()).env("NODENAME", &node.name);
    let agent = Daemon::start(command);
    agent.wait_for_log("serving the plugin");
    limit_memory(&node.host, &agent);
    flood(&node.host, SOCKET, b"{\"add\":", b"[");
    flood(&node.host, SOCKET, b"{\"add\":{\"wanted\":[", b"null,");
    UnixStream::connect(node.host.path(SOCKET)).unwrap().read_exact(&mut [0]).unwrap();
}

#[test]
fn the_dhcp_daemon_hangs_up_on_an_endless_request_and_serves_the_next() {
    const SOCKET: &str = "/run/cni/dhcp.sock";
    const GREETING: &[u8] = b"CONNECT /_goRPC_ HTTP/1.0\n\n";
    let host = Host::new();
    let mut command = host.command(braid("dhcp"));
    command.arg("daemon");
    let daemon = Daemon::start(command);
    let status = Cni::on(&host, &json!({"cniVersion": "1.1.0", "name": "lan", "type": "dhcp", "ipam": {}}));
    wait_until("the daemon", || status.run("STATUS").answer.is_ok());
    limit_memory(&host, &daemon);
    flood(&host, SOCKET, b"CONNECT ", b"a");
    // In gob: a message of 2^63 bytes, and then a definition, again and again, of a struct with 60,000 fields.
    flood(&host, SOCKET, &[GREETING, &[0xf8, 0x80]].concat(), &[0]);
    let definition = [&[0xff, 0x81, 3, 2, 0xfe, 0xea, 0x60][..], &[0; 60_002]].concat();
    let length = u16::try_from(definition.len()).unwrap().to_be_bytes();
    flood(&host, SOCKET, GREETING, &[&[0xfe][..], &length, &definition].concat());
    status.must("STATUS");
}
