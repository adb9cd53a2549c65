//! Starting and stopping the daemon.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use braid_testkit::{Daemon, braid, wait_until};
use serde_json::json;

use crate::lan::{Lan, SOCKET, address, start_serving};
use crate::server::{LONG_LEASE, OFTEN_RENEWED, Server};

#[test]
fn sigterm_removes_the_socket_and_the_pidfile_and_releases_nothing() {
    let lan = Lan::new();
    let server = Server::dnsmasq(&lan.far, LONG_LEASE, &[]);
    let mut daemon = lan.daemon(&["--pidfile", "/run/dhcp.pid", "-socketpath=/run/other/d.sock", "-broadcast=false"]);
    let (pod, call) = lan.pod("web", json!({"daemonSocketPath": "/run/other/d.sock"}));
    call.add();
    assert_eq!(lan.host.read("/run/dhcp.pid"), Some(daemon.id().to_string()));
    assert_eq!(lan.host.sh("stat -c %a /run/dhcp.pid /run/other /run/other/d.sock"), "644\n700\n600\n");
    assert!(lan.get("/readyz").contains("200 OK") && lan.get("/healthz").contains("200 OK"));

    assert!(daemon.terminate().success());
    lan.host.sh("test ! -e /run/dhcp.pid -a ! -e /run/other/d.sock; ls /run/other/d.leases/*.json");
    assert_eq!(pod.addresses("net1").len(), 1);
    assert!(!server.process.log().contains("DHCPRELEASE"));
}

#[test]
fn a_json_log_line_has_the_pod_the_network_and_the_sandbox_as_fields() {
    let lan = Lan::new();
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &[]);
    let daemon = Daemon::start(lan.daemon_command(&["-log-format=json"]));
    daemon.wait_for_log("serving");
    lan.pod("web", json!({})).1.add();
    let line: serde_json::Value = serde_json::from_str(&daemon.wait_for_log("leased 192.0.2.")).unwrap();
    let fields = ["pod", "network", "sandbox", "interface"].map(|name| &line["span"][name]);
    assert_eq!(json!(fields), json!(["default/web", "lan", "web", "net1"]), "{line}");
}

#[test]
fn a_live_daemon_is_not_displaced() {
    let lan = Lan::new();
    let _server = Server::dnsmasq(&lan.far, LONG_LEASE, &[]);
    for (name, start) in [("own", Lan::daemon as fn(&Lan, &[&str]) -> Daemon), ("go", |lan, _| lan.go_daemon())] {
        let mut first = start(&lan, &[]);
        let mut second = Daemon::start(lan.daemon_command(&["-pidfile=/run/second.pid"]));
        assert_eq!(second.wait().code(), Some(1));
        second.wait_for_log("another daemon is serving /run/cni/dhcp.sock");
        assert_eq!(lan.host.read("/run/second.pid"), None);
        lan.pod(name, json!({})).1.add();
        first.kill();
        // The Go daemon does not clear a dead socket.
        lan.host.sh(&format!("rm {SOCKET}"));
    }
}

#[test]
fn a_daemon_whose_socket_is_removed_exits_so_that_it_is_restarted() {
    let lan = Lan::new();
    let mut daemon = lan.daemon(&[]);
    lan.host.sh(&format!("rm {SOCKET}"));
    assert_eq!(daemon.wait().code(), Some(1));
    daemon.wait_for_log("was removed or replaced");
}

#[test]
fn bad_flags_exit_with_2_and_a_failed_start_with_1() {
    let lan = Lan::new();
    lan.host.write("/run/precious", "data");
    let cases = [
        ("-timeout=10", 2, "duration"),
        ("-sockpath=/run/s", 2, "--sockpath"),
        ("-pidfile=dhcp.pid", 1, "not an absolute path"),
        ("-socketpath=/run/precious", 1, "is not a socket"),
        ("--version", 0, "dhcp (Braid) "),
    ];
    for (flag, code, text) in cases {
        let mut daemon = Daemon::start(lan.daemon_command(&[flag]));
        assert_eq!(daemon.wait().code(), Some(code), "{flag}");
        assert!(daemon.log().contains(text), "{}", daemon.log());
    }
    assert_eq!(lan.host.read("/run/precious").unwrap(), "data");
}

#[test]
fn at_start_only_the_leases_of_live_interfaces_are_resumed() {
    let lan = Lan::new();
    let (_server, mut first) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let pods = ["alive", "destroyed", "unplugged", "replugged", "rebooted"].map(|name| lan.pod(name, json!({})));
    pods.iter().for_each(|(_, call)| drop(call.add()));
    first.kill();
    lan.host.sh(r#"ip netns delete destroyed
        ip -n unplugged link delete net1
        ip -n replugged link delete net1
        ip -n replugged link add net1 type veth
        cd /run/cni/dhcp.leases
        sed -i 's/"bootId":"/&earlier-/' $(grep -l default/rebooted *)
        echo '{"version": 1, "hol' >damaged.json
        echo '{"version": 3}' >newer.json"#);

    let second = lan.daemon(&[]);
    wait_until("the dead records to go", || lan.records().len() == 2 && lan.leases("bound") == 1);
    assert!(lan.records().contains(&"newer.json".to_owned()));
    second.wait_for_log("damaged.json is damaged");
    for (pod, call) in &pods {
        let outcome = call.clone().plugin("dhcp").run("CHECK").answer;
        assert_eq!(outcome.is_ok(), pod.name == "alive", "{}: {outcome:?}", pod.name);
    }
}

#[test]
fn a_daemon_that_cannot_see_the_namespaces_says_so_and_keeps_its_records() {
    let lan = Lan::new();
    let (server, mut first) = (Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]), lan.daemon(&[]));
    let leased = address(&lan.pod("old", json!({})).1.add());
    first.terminate();

    let mut blind = daemon_in_container(&lan, "mount -t tmpfs tmpfs /run/netns", "");
    blind.wait_for_log("cannot look after the interface");
    let error = lan.pod("new", json!({})).1.must_fail("ADD");
    assert!(error.code == 8 && error.msg.contains("HostToContainer"), "{error:?}");
    blind.kill();

    let _third = lan.daemon(&[]);
    server.wait_for_extension(&leased);
}

#[test]
fn hostprefix_finds_the_socket_and_the_namespaces_from_a_container() {
    let lan = Lan::new();
    let server = Server::dnsmasq(&lan.far, OFTEN_RENEWED, &[]);
    let mounts = "mkdir -p /opt/host/run /opt/host/var; ln -s /run /opt/host/var/run
        mount --rbind /run /opt/host/run; mount -t tmpfs tmpfs /run";
    let _daemon = daemon_in_container(&lan, mounts, "-hostprefix /opt/host");
    let (_pod, call) = lan.pod("web", json!({}));
    let leased = address(&call.add());
    server.wait_for_extension(&leased);
    call.del();
    server.wait_for_release(&leased);
}

/// The daemon in PID and mount namespaces of its own, after the script `mounts`.
fn daemon_in_container(lan: &Lan, mounts: &str, flags: &str) -> Daemon {
    let mut command = lan.host.command("unshare");
    command.args(["--pid", "--kill-child", "--mount", "--mount-proc", "--propagation=slave", "sh", "-ec"]);
    command.arg(format!("{mounts}\nexec \"$0\" daemon {flags}")).arg(braid("dhcp"));
    start_serving(command)
}

/// The daemon under systemd's own tool for socket activation.
fn socket_activated_daemon(lan: &Lan, sockets: &[&str]) -> Daemon {
    let mut command = lan.host.command(braid_testkit::tool("systemd-socket-activate"));
    command.args(sockets.iter().map(|socket| format!("--listen={socket}"))).arg(braid("dhcp")).arg("daemon");
    let daemon = Daemon::start(command);
    daemon.wait_for_log(&format!("Listening on {}", sockets[sockets.len() - 1]));
    daemon
}

#[test]
fn an_activated_daemon_serves_the_inherited_socket_and_leaves_it_in_place() {
    let lan = Lan::new();
    let (server, mut daemon) =
        (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), socket_activated_daemon(&lan, &["/run/unit/d.sock"]));
    let (_pod, call) = lan.pod("web", json!({"daemonSocketPath": "/run/unit/d.sock"}));
    let leased = address(&call.add());
    assert!(daemon.terminate().success());
    lan.host.sh(&format!("test -S /run/unit/d.sock -a ! -e {SOCKET}"));
    call.del();
    server.wait_for_release(&leased);
}

#[test]
fn two_inherited_sockets_are_refused() {
    let lan = Lan::new();
    let mut daemon = socket_activated_daemon(&lan, &["/run/a.sock", "/run/b.sock"]);
    let _trigger = UnixStream::connect(lan.host.path("/run/a.sock")).unwrap();
    assert_eq!(daemon.wait().code(), Some(1));
    daemon.wait_for_log("passed 2 descriptors");
}

#[test]
fn nonsense_on_the_socket_ends_only_that_connection() {
    let lan = Lan::new();
    let (_server, _daemon) = (Server::dnsmasq(&lan.far, LONG_LEASE, &[]), lan.daemon(&[]));
    let _silent = UnixStream::connect(lan.host.path(SOCKET)).unwrap();
    let cases: [(&[u8], &str); 3] = [
        (b"GET / HTTP/1.1\r\n\r\n", "HTTP/1.0 405"),
        (b"CONNECT /_goRPC_ HTTP/1.0\n\n\xfc\x7f\xff\xff\xff", "HTTP/1.0 200"),
        (b"CONNECT /_goRPC_ HTTP/1.0\r\n\r\n\x03\xff\x90\x00", "HTTP/1.0 200"),
    ];
    for (bytes, status) in cases {
        let (mut stream, mut answer) = (UnixStream::connect(lan.host.path(SOCKET)).unwrap(), String::new());
        stream.write_all(bytes).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with(status), "{answer}");
    }
    lan.pod("web", json!({})).1.add();
}
