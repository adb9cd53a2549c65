//! A parent link that is deleted under running pods, and made again.

use braid_testkit::{Daemon, Sandbox, braid, tool, try_run, wait_for, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::hot_plug;
use crate::node::{API, NETWORKS, Node, Pod, STATE};

const BROKEN: &str = "multus.braid/broken-interfaces";

/// A node whose parent link leads to a router, 192.0.2.1 and 2001:db8::1, which outlasts that link.
struct Site {
    node: Node,
    router: Sandbox,
    parent: String,
}

impl std::ops::Deref for Site {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl Site {
    fn new() -> Self {
        let node = Node::new();
        ["sbr", "dhcp", "whereabouts"].iter().for_each(|plugin| node.host.install(&braid(plugin)));
        let flat_file = json!({"kubernetes": {"kubeconfig": API.kubeconfig()}});
        node.host.write("/etc/cni/net.d/whereabouts.d/whereabouts.conf", flat_file.to_string());
        let router = node.host.sandbox("router");
        router.sh("ip link add lan0 up address 02:00:00:00:00:fe type bridge
            ip address add 192.0.2.1/24 dev lan0; ip address add 2001:db8::1/64 dev lan0 nodad");
        let site = Self { parent: format!("lan{}", node.number), node, router };
        site.make_parent();
        site
    }

    fn make_parent(&self) {
        let parent = &self.parent;
        self.host.sh(&format!(
            "ip link add {parent} type veth peer name port netns router
             ip -n router link set port master lan0 up; ip link set {parent} up"
        ));
    }

    fn delete_parent(&self) {
        self.host.sh(&format!("ip link delete {}", self.parent));
    }

    /// A network of a macvlan with `ipam`, and then the `chained` plugins.
    fn lan(&self, name: &str, ipam: Value, chained: &[Value]) {
        let macvlan = json!({"type": "macvlan", "master": self.parent, "ipam": ipam, "capabilities": {"ips": true}});
        self.network(name, &json!({"cniVersion": "0.3.1", "plugins": ([&[macvlan], chained].concat())}));
    }

    fn whereabouts(&self) -> Value {
        json!({"type": "whereabouts", "range": "192.0.2.32-192.0.2.39/24", "network_name": self.name})
    }

    fn started(&self, name: &str, networks: &str) -> Pod {
        let pod = self.pod(name, networks);
        pod.start();
        pod
    }

    fn wait_for_counts(&self, broken: usize, repaired: usize) {
        self.wait_for_metric(&format!("braid_multus_repaired_interfaces_total {repaired}"));
        self.wait_for_metric(&format!("braid_multus_broken_interfaces {broken}"));
    }

    /// What `kubectl braid` prints: an error if it finds a fault.
    fn cli(&self, words: &[&str]) -> Result<String, String> {
        let mut command = self.host.command(braid("kubectl-braid"));
        try_run(command.args(words).args(["-n", &self.name]).env("KUBECONFIG", API.kubeconfig()), "")
    }

    fn dhcp_daemon(&self) -> Daemon {
        let mut command = self.host.command(braid("dhcp"));
        command.args(["daemon", &format!("-metrics-address=127.0.0.1:{}", self.port() + 1000), "-resendmax=1s"]);
        let daemon = Daemon::start(command);
        daemon.wait_for_log("INFO serving");
        daemon
    }

    /// A real dnsmasq, whose leases are renewed every three seconds.
    fn dhcp_server(&self) -> Daemon {
        let mut command = self.router.command(tool("dnsmasq"));
        command.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--dhcp-leasefile=/run/leases"]);
        command.args(["--dhcp-range=192.0.2.100,192.0.2.199,255.255.255.0,3600", "--dhcp-option=option:T1,3"]);
        let server = Daemon::start(command);
        server.wait_for_log("IP range");
        server
    }

    /// A real Kea, which lends 192.0.2.100 for six seconds. dnsmasq grants no lease this short.
    fn short_lease_server(&self) -> Daemon {
        let config = json!({"Dhcp4": {"interfaces-config": {"interfaces": ["lan0"]}, "valid-lifetime": 6,
            "lease-database": {"type": "memfile", "persist": false},
            "subnet4": [{"id": 1, "subnet": "192.0.2.0/24", "pools": [{"pool": "192.0.2.100/32"}]}],
            "loggers": [{"name": "kea-dhcp4", "severity": "INFO", "output_options": [{"output": "stderr"}]}]}});
        self.host.write("/etc/kea/kea-dhcp4.conf", config.to_string());
        self.host.sh("mkdir -p -m 750 /run/kea /var/lib/kea");
        wait_until("a carrier", || self.router.ip("link show lan0")[0]["operstate"] == "UP");
        let mut kea = self.router.command(tool("kea-dhcp4"));
        kea.args(["-c", "/etc/kea/kea-dhcp4.conf"]).env("KEA_LOCKFILE_DIR", "none");
        let server = Daemon::start(kea);
        server.wait_for_log("DHCP4_STARTED");
        server
    }
}

fn host_local() -> Value {
    json!({"type": "host-local", "subnet": "192.0.2.0/24", "rangeStart": "192.0.2.10", "rangeEnd": "192.0.2.19"})
}

/// All that the kernel shows of a pod's network, less a link's index and the `keepClusterRoutes` table named after it.
fn kernel_state(pod: &Pod) -> String {
    pod.sandbox.sh(r"ip -o link | sed -E 's/^[0-9]+: //; s/@[a-z0-9]+//' | sort
        ip -br address show scope global | sed -E 's/@[a-z0-9]+ +[A-Z]+//' | sort
        for family in -4 -6; do ip $family route show table all | grep -v fe80; ip $family rule; done | sed -E 's,1000[3-9],NET1,' | sort
        grep . /proc/sys/net/ipv4/conf/*/arp_filter")
}

#[track_caller]
fn assert_reaches_router(pod: &Pod) {
    let address = pod.sandbox.addresses("net1").remove(0);
    pod.sandbox.sh(&format!("ping -c1 -w10 -I {} 192.0.2.1", address.split('/').next().unwrap()));
}

fn annotation(pod: &Pod) -> Option<String> {
    API.get(&pod.path())?["metadata"]["annotations"][BROKEN].as_str().map(Into::into)
}

#[test]
fn pods_get_back_all_that_they_had_and_are_reported_broken_until_then() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({"serviceCIDR": "10.43.0.0/24", "clusterCIDR": "10.42.0.0/16"}));
    let tuning = json!({"type": "tuning", "mtu": 1400, "sysctl": {"net.ipv4.conf.IFNAME.arp_filter": "1"}});
    let mut routed = site.whereabouts();
    (routed["gateway"], routed["routes"]) = ("192.0.2.1".into(), json!([{"dst": "198.51.100.0/24"}]));
    site.lan("chained", routed, &[tuning, json!({"type": "sbr"})]);
    site.lan("local", host_local(), &[]);
    let macvlan =
        json!({"type": "macvlan", "master": site.parent, "ipam": {"type": "static"}, "capabilities": {"ips": true}});
    site.network("fixed", &json!({"cniVersion": "1.0.0", "keepClusterRoutes": true, "plugins": [macvlan]}));
    // Without `master` pinned, the repair would take the second candidate at once.
    let candidates = [site.parent.clone(), format!("up{}", site.number)];
    site.network("bare", &json!({"cniVersion": "1.0.0", "type": "macvlan", "master": candidates}));
    let on_top = json!({"cniVersion": "1.0.0", "type": "macvlan", "master": "net2", "linkInContainer": true});
    site.network("on-top", &on_top);
    site.network("other", &site.macvlan(1));
    let fixed = json!([{"name": "fixed", "ips": ["192.0.2.50/24", "2001:db8::50/64"], "mac": "02:00:00:00:00:50",
        "default-route": ["192.0.2.1"]}]);
    let pods = [("a", "chained"), ("b", "local,bare,on-top,other"), ("c", &fixed.to_string())];
    let pods = pods.map(|(name, networks)| site.started(name, networks));
    let allocations = || {
        (
            site.leases(),
            API.list("/apis/whereabouts.cni.cncf.io/v1alpha1/overlappingrangeipreservations")
                .into_iter()
                .map(|each| each["metadata"].clone())
                .filter(|each| each["name"].as_str().unwrap().starts_with(&format!("{}-", site.name)))
                .collect::<Vec<_>>(),
        )
    };
    let everything = || (pods.each_ref().map(|pod| (kernel_state(pod), pod.status())), allocations());
    pods.iter().for_each(assert_reaches_router);
    let before = everything();
    assert_eq!(before.1.1.len(), 1);

    for round in 1..=2 {
        site.delete_parent();
        site.wait_for_counts(5, 5 * (round - 1));
        let cause = format!("net1 of network {}/local went with its parent link \"{}\"", site.name, site.parent);
        wait_until("the event", || pods[1].events().iter().filter(|each| each.contains(&cause)).count() == round);
        pods[1].wait_for_event(&format!("Warning InterfaceBroken: {cause}"));
        wait_until("the annotations", || pods.iter().all(|pod| annotation(pod).is_some()));
        let shown = site.cli(&["pod", "b"]).unwrap_err();
        assert_eq!((shown.matches("Broken").count(), shown.matches("Attached").count()), (3, 2), "{shown}");
        let findings = site.cli(&["doctor"]).unwrap_err();
        assert!(shown.contains(&cause) && findings.contains(&cause), "{shown}{findings}");
        assert_eq!(findings.matches("[broken-network]").count(), 3, "{findings}");

        site.make_parent();
        site.wait_for_counts(0, 5 * round);
        pods.iter().for_each(assert_reaches_router);
        assert_eq!(everything(), before);
        wait_until("the annotations to go", || pods.iter().all(|pod| annotation(pod).is_none()));
    }
    pods[0].wait_for_event("Normal RepairedInterface: net1");
    assert!(!site.cli(&["pod", "b"]).unwrap().contains("parent link"));
    let (Ok(findings) | Err(findings)) = site.cli(&["doctor"]);
    assert!(findings.contains(" in ") && !findings.contains("broken-network"), "{findings}");
    pods.iter().for_each(|pod| pod.cni.del());
    site.assert_clean();
    assert_eq!(allocations().1.len(), 0);
}

#[test]
fn a_dhcp_lease_outlasts_the_parent_and_its_daemon_and_goes_on_being_renewed() {
    let site = Site::new();
    let (_daemon, mut dhcp, server) = (site.daemon(&json!({})), site.dhcp_daemon(), site.dhcp_server());
    site.lan("lan", json!({"type": "dhcp"}), &[]);
    let pod = site.started("p", "lan");
    assert_reaches_router(&pod);
    let before = kernel_state(&pod);
    let logged = |message: &str| server.log().matches(message).count();
    let discovers = logged("DHCPDISCOVER");

    site.delete_parent();
    dhcp.wait_for_log("its lease is kept for the repair");
    dhcp.kill();
    site.make_parent();
    pod.wait_for_event("its repair failed: no DHCP daemon answers");
    assert_eq!(pod.sandbox.addresses("net1"), [""; 0]);
    let _dhcp = site.dhcp_daemon();
    for round in 1..=2 {
        site.wait_for_counts(0, round);
        let acks = logged("DHCPACK");
        wait_until("a renewal", || logged("DHCPACK") > acks);
        assert_eq!((kernel_state(&pod), logged("DHCPDISCOVER")), (before.clone(), discovers));
        if round == 1 {
            site.delete_parent();
            site.make_parent();
        }
    }
    pod.cni.del();
    server.wait_for_log("DHCPRELEASE");
    site.assert_clean();
}

#[test]
fn a_dhcpv6_lease_is_published_and_is_confirmed_on_a_repaired_link_that_gains_no_default_route() {
    let site = Site::new();
    site.router.sh("ip address add fe80::1/64 dev lan0 nodad");
    let mut server = site.router.command(tool("dnsmasq"));
    server.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--dhcp-leasefile=/run/leases", "--enable-ra"]);
    server.args(["--dhcp-range=2001:db8::100,2001:db8::100,slaac,64,1h", "--ra-param=lan0,mtu:1400,4"]);
    let (_daemon, _dhcp, server) = (site.daemon(&json!({})), site.dhcp_daemon(), Daemon::start(server));
    server.wait_for_log("router advertisement");
    site.lan("lan", json!({"type": "dhcp", "families": ["ipv6"]}), &[]);
    let pod = site.started("p", "lan");
    let annotations = || API.get(&pod.path()).unwrap()["metadata"]["annotations"].to_string();
    wait_until("network-status", || annotations().contains("2001:db8::100"));

    site.delete_parent();
    site.make_parent();
    site.wait_for_counts(0, 1);
    server.wait_for_log("DHCPCONFIRM");
    wait_until("an advertisement", || pod.sandbox.sh("cat /proc/sys/net/ipv6/conf/net1/mtu").trim() == "1400");
    assert_eq!(pod.sandbox.addresses("net1"), ["2001:db8::100/64"]);
    assert_eq!(pod.sandbox.sh("ip -6 route show default dev net1"), "");
}

#[test]
fn a_lease_that_ran_out_meanwhile_is_used_only_once_the_server_grants_it_again() {
    let site = Site::new();
    let (_daemon, _dhcp, mut server) = (site.daemon(&json!({})), site.dhcp_daemon(), site.short_lease_server());
    site.lan("lan", json!({"type": "dhcp"}), &[]);
    let pod = site.started("p", "lan");

    site.delete_parent();
    let lost = format!("curl -s 127.0.0.1:{}/metrics | grep 'leases{{state=.lost.}} 1'", site.port() + 1000);
    wait_until("the lease to run out", || site.host.try_sh(&lost).is_ok());
    server.signal(Signal::SIGSTOP);
    site.make_parent();
    pod.wait_for_event("its repair failed: the lease on 192.0.2.100/24 expired");
    assert_eq!(pod.sandbox.addresses("net1"), [""; 0]);
    server.signal(Signal::SIGCONT);
    site.wait_for_counts(0, 1);
    assert_eq!(pod.sandbox.addresses("net1"), ["192.0.2.100/24"]);
    assert_reaches_router(&pod);
}

#[test]
fn an_address_that_is_no_longer_the_pods_is_not_put_back() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({}));
    site.lan("lan", site.whereabouts(), &[]);
    let pod = site.started("p", "lan");
    site.delete_parent();
    let reservations = "/apis/whereabouts.cni.cncf.io/v1alpha1/namespaces/kube-system/overlappingrangeipreservations";
    let other = json!({"metadata": {"annotations": null}, "spec": {"podref": "other/pod", "containerid": "other"}});
    API.must("PATCH", &format!("{reservations}/{}-192.0.2.32", site.name), Some(&other));
    site.make_parent();
    pod.wait_for_event("its repair failed: the address of net1");
    assert_eq!(pod.sandbox.links(), ["eth0"]);
}

/// The takeovers are stand-ins: the commands that KubeVirt's bridge binding amounts to, and for DPDK a link that vanishes.
#[test]
fn an_interface_that_was_taken_over_or_removed_is_left_alone() {
    let site = Site::new();
    let mut daemon = site.daemon(&json!({}));
    site.lan("lan", host_local(), &[]);
    let [vm, unseen_vm, dpdk, plain] = ["vm", "unseen", "dpdk", "plain"].map(|name| site.started(name, "lan"));
    let bind_bridge = "ip link set net1 down; ip address flush dev net1; ip link set net1 name net1-nic
        ip link add k6t-net1 up type bridge; ip link set net1-nic master k6t-net1 up";
    vm.sandbox.sh(&format!("ip link set net1 address 02:00:00:00:00:99; {bind_bridge}"));
    dpdk.sandbox.sh("ip link delete net1");
    let record = |pod: &Pod| site.host.read(&format!("{STATE}/results/lan-{}-net1", pod.id)).unwrap();
    wait_until("the daemon to notice", || !record(&dpdk).contains("parentIndex") && record(&vm).contains("takenOver"));
    site.wait_for_counts(0, 0);
    daemon.terminate();
    // In place of the dummy that KubeVirt leaves, a kind of link that every kernel has.
    unseen_vm.sandbox.sh(&format!("{bind_bridge}; ip link add net1 type bridge"));
    site.delete_parent();
    site.make_parent();

    let _daemon = site.daemon(&json!({}));
    site.wait_for_counts(2, 1);
    assert_reaches_router(&plain);
    for pod in [&vm, &unseen_vm] {
        pod.wait_for_event("it had been taken over inside the pod");
    }
    assert_eq!(vm.sandbox.links(), ["eth0", "k6t-net1"]);
    assert_eq!(unseen_vm.sandbox.ip("link show net1")[0]["linkinfo"]["info_kind"], "bridge");
    assert_eq!((dpdk.sandbox.links(), annotation(&dpdk)), (vec!["eth0".into()], None));
    [vm, unseen_vm, dpdk, plain].iter().for_each(|pod| pod.cni.del());
    site.wait_for_counts(0, 1);
}

#[test]
fn an_interface_that_was_removed_under_another_mac_does_not_return_with_its_parent() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({}));
    site.lan("lan", host_local(), &[]);
    let [removed, plain] = ["removed", "plain"].map(|name| site.started(name, "lan"));
    removed.sandbox.sh("ip link set net1 address 02:00:00:00:00:77; ip link delete net1");
    let record = || site.host.read(&format!("{STATE}/results/lan-{}-net1", removed.id)).unwrap();
    wait_until("the daemon to notice", || !record().contains("parentIndex"));
    site.delete_parent();
    site.make_parent();
    site.wait_for_counts(0, 1);
    assert_reaches_router(&plain);
    assert_eq!(removed.sandbox.links(), ["eth0"]);
}

/// Each pod's first extra link has the same index and parent. A visit shows by correcting a record that was made wrong.
#[test]
fn a_pod_is_visited_for_its_own_links_and_not_for_those_of_others() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({}));
    site.lan("lan", host_local(), &[]);
    let path = |pod: &Pod| format!("{STATE}/results/lan-{}-net1", pod.id);
    let record = |pod: &Pod| site.host.read(&path(pod)).unwrap();
    let come_and_go = |name: &str| {
        let pod = site.started(name, "lan");
        pod.sandbox.sh("ip link set net1 address 02:00:00:00:00:77; ip link delete net1");
        wait_until("the daemon to notice", || !record(&pod).contains("parentIndex"));
    };
    let bystander = site.started("bystander", "lan");
    come_and_go("first");
    site.host.write(&path(&bystander), record(&bystander).replace(r#""attached""#, r#""takenOver""#));
    ["second", "third"].into_iter().for_each(come_and_go);
    assert!(record(&bystander).contains("takenOver"));
    bystander.sandbox.sh("ip link set net1 mtu 1400");
    wait_until("the pod's own change to be noticed", || record(&bystander).contains(r#""attached""#));
}

#[test]
fn an_add_fails_and_is_undone_if_its_interface_goes_before_the_parent_is_recorded_but_not_if_it_is_renamed() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({}));
    site.lan("lan", host_local(), &[site.stand_in("last")]);
    let during_add = |add: &(dyn Fn() + Sync), meanwhile: &dyn Fn()| {
        let adds = || site.history().matches("last ADD").count();
        let earlier = adds();
        site.set_behaviour("last.ADD.hangs", "");
        std::thread::scope(|scope| {
            scope.spawn(add);
            wait_until("the last plugin to hang", || adds() > earlier);
            meanwhile();
            site.clear_behaviour("last.ADD.hangs");
        });
    };
    let [pod, renamed] = ["p", "renamed"].map(|name| site.pod(name, "lan"));
    let must_fail = || {
        let error = pod.cni.must_fail("ADD");
        assert!(error.code == 11 && error.msg.contains("the interface went during its ADD"), "{error:?}");
    };
    during_add(&must_fail, &|| {
        site.delete_parent();
        site.make_parent();
    });
    assert_eq!(site.leases(), [""; 0]);
    pod.start();
    assert_reaches_router(&pod);
    during_add(&|| renamed.start(), &|| drop(renamed.sandbox.sh("ip link set net1 down; ip link set net1 name data0")));
}

#[test]
fn a_repair_that_fails_or_is_killed_starts_over_and_releases_nothing() {
    let site = Site::new();
    let mut daemon = site.daemon(&json!({}));
    site.lan("lan", host_local(), &[json!({"type": "sbr"}), site.stand_in("last")]);
    let pod = site.started("p", "lan");
    assert_reaches_router(&pod);
    let before = (kernel_state(&pod), site.leases());

    site.set_behaviour("last.ADD.fails", json!({"code": 999, "msg": "out of order"}));
    site.delete_parent();
    site.make_parent();
    pod.wait_for_event("its repair failed: out of order");
    site.set_behaviour("last.ADD.hangs", "");
    let adds = || site.history().matches("last ADD").count();
    wait_until("a repair to hang", || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", site.call("last", "ADD")["pid"]));
        adds() > 2 && stat.is_ok() && pod.sandbox.links().len() == 2
    });
    wait_for("the annotation", || annotation(&pod));
    daemon.kill();
    ["last.ADD.fails", "last.ADD.hangs"].iter().for_each(|behaviour| site.clear_behaviour(behaviour));

    let _daemon = site.daemon(&json!({}));
    site.wait_for_counts(0, 1);
    assert_reaches_router(&pod);
    assert_eq!((kernel_state(&pod), site.leases()), before);
    wait_until("the annotation to go", || annotation(&pod).is_none());
}

#[test]
fn a_del_or_an_unplug_wins_before_a_repair_and_during_one() {
    let site = Site::new();
    let _daemon = hot_plug::daemon(&site, &json!({}));
    site.lan("lan", host_local(), &[site.stand_in("last")]);
    let [early, stuck, deleted, unplugged] =
        ["early", "stuck", "deleted", "unplugged"].map(|name| site.started(name, "lan"));
    site.delete_parent();
    site.wait_for_counts(4, 0);
    hot_plug::edit(&early, "", "primary@eth0");
    // This DEL fails, but has released the address.
    site.set_behaviour("last.DEL.fails", json!({"code": 999, "msg": "out of order"}));
    stuck.cni.must_fail("DEL");
    site.clear_behaviour("last.DEL.fails");
    site.wait_for_counts(2, 0);

    site.set_behaviour("last.ADD.hangs", "");
    site.make_parent();
    wait_until("both repairs to hang", || site.history().matches("last ADD").count() == 6);
    let mut del = deleted.cni.spawn("DEL");
    unplugged.annotate(NETWORKS, "");
    site.clear_behaviour("last.ADD.hangs");
    assert!(del.wait().unwrap().success());
    wait_until("the unplug", || unplugged.status_summary() == "primary@eth0");
    site.wait_for_counts(0, 2);
    assert_eq!([&early, &stuck, &deleted, &unplugged].map(|pod| pod.sandbox.links().len()), [1, 0, 0, 1]);
    assert!(site.leases().iter().all(|lease| lease.starts_with("primary/")), "{:?}", site.leases());
}

#[test]
fn with_repair_off_a_broken_interface_is_only_reported() {
    let site = Site::new();
    let mut command = site.daemon_command(&json!({}));
    command.arg("--no-repair");
    let mut daemon = site.ready(Daemon::start(command));
    site.lan("lan", host_local(), &[]);
    let pod = site.started("p", "lan");
    site.delete_parent();
    site.make_parent();
    pod.wait_for_event("repair is turned off");
    wait_for("the annotation", || annotation(&pod));
    site.wait_for_counts(1, 0);
    assert_eq!(pod.sandbox.links(), ["eth0"]);

    daemon.terminate();
    let _daemon = site.daemon(&json!({}));
    site.wait_for_counts(0, 1);
    assert_reaches_router(&pod);
}

/// Waits until the node and the pod each reach the other's address of every pair.
fn wait_for_node_access(site: &Site, pod: &Pod, pairs: &[(&str, &str)]) {
    for (of_node, of_pod) in pairs {
        wait_until(&format!("the node to reach {of_pod}"), || {
            site.host.try_sh(&format!("ping -c1 -W1 {of_pod}")).is_ok()
        });
        wait_until(&format!("the pod to reach {of_node}"), || {
            pod.sandbox.try_sh(&format!("ping -c1 -W1 {of_node}")).is_ok()
        });
    }
}

#[test]
fn node_access_beside_cluster_routes_outlasts_a_repair_and_follows_the_parents_addresses() {
    let site = Site::new();
    let keys = json!({"serviceCIDR": "10.43.0.0/24", "clusterCIDR": "10.42.0.0/16"});
    let mut daemon = site.daemon(&keys);
    // The nodes of these tests share a routing table, so this one has subnets of its own.
    let pairs = [("203.0.113.2", "203.0.113.10"), ("2001:db8:1::2", "2001:db8:1::10")];
    let ranges = json!([[{"subnet": "203.0.113.0/24", "rangeStart": pairs[0].1}],
        [{"subnet": "2001:db8:1::/64", "rangeStart": pairs[1].1}]]);
    let ipam = json!({"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]});
    let macvlan = json!({"cniVersion": "0.3.1", "type": "macvlan", "master": site.parent, "nodeAccess": true,
        "keepClusterRoutes": true, "ipam": ipam});
    site.network("lan", &macvlan);
    let on_parent = |script: &str| site.host.sh(&script.replace("PARENT", &site.parent));
    let add_addresses = "ip address add 203.0.113.2/24 dev PARENT; ip address add 2001:db8:1::2/64 dev PARENT";
    on_parent(add_addresses);
    let pod = site.started("p", "lan");
    let before = kernel_state(&pod);

    site.delete_parent();
    site.make_parent();
    site.wait_for_counts(0, 1);
    site.host.sh("ping -c1 -w10 203.0.113.10");
    on_parent(add_addresses);
    wait_for_node_access(&site, &pod, &pairs);
    let without_link_local = |state: &str| state.lines().filter(|line| !line.contains("169.254.")).collect::<String>();
    assert_eq!(without_link_local(&kernel_state(&pod)), without_link_local(&before));

    // What a network manager does when it applies its config again.
    let index = pod.sandbox.ip("link show net1")[0]["ifindex"].take();
    daemon.terminate();
    on_parent(&format!("ip address flush dev PARENT scope global; {add_addresses}"));
    assert_eq!(site.host.sh("ip route show 203.0.113.10"), "");
    let _daemon = site.daemon(&keys);
    wait_for_node_access(&site, &pod, &pairs);
    pod.sandbox.sh("ip link set net1 address 02:00:00:00:00:77");
    wait_for_node_access(&site, &pod, &pairs);
    assert_eq!(pod.sandbox.ip("link show net1")[0]["ifindex"], index, "the interface was not made again");

    site.host.sh("mv /opt/cni/bin/macvlan /run/; ip route del 203.0.113.10");
    pod.wait_for_event("Warning InterfaceBroken: nodeAccess on net1 of network");
    site.host.sh("mv /run/macvlan /opt/cni/bin/");
    wait_for_node_access(&site, &pod, &pairs);
    pod.cni.del();
    assert_eq!(site.host.sh("ip route show 203.0.113.10"), "");
    site.assert_clean();
}

#[test]
fn node_access_goes_and_returns_with_a_dhcp_lease() {
    let site = Site::new();
    let (_daemon, _dhcp, mut server) = (site.daemon(&json!({})), site.dhcp_daemon(), site.short_lease_server());
    site.host.sh(&format!("ip address add 192.0.2.2/24 dev {}", site.parent));
    let ipam = json!({"type": "dhcp"});
    let macvlan =
        json!({"cniVersion": "1.0.0", "type": "macvlan", "master": site.parent, "nodeAccess": true, "ipam": ipam});
    site.network("lan", &macvlan);
    let (pod, pairs) = (site.started("p", "lan"), [("192.0.2.2", "192.0.2.100")]);
    wait_for_node_access(&site, &pod, &pairs);

    server.signal(Signal::SIGSTOP);
    // The address's next holder may be another host.
    wait_until("the node's route to go", || site.host.sh("ip route show 192.0.2.100").is_empty());
    assert_eq!(pod.sandbox.addresses("net1"), [""; 0]);
    server.signal(Signal::SIGCONT);
    wait_for_node_access(&site, &pod, &pairs);
}

#[test]
fn a_chain_with_a_second_ipam_is_reported_with_the_way_out_and_no_plugin_runs() {
    let site = Site::new();
    let _daemon = site.daemon(&json!({}));
    let mut second = site.stand_in("second");
    second["ipam"] = host_local();
    site.lan("lan", host_local(), &[second]);
    let pod = site.started("p", "lan");
    let before = (site.history(), site.leases());
    site.delete_parent();
    pod.wait_for_event("the chained plugin \"second\" has an IPAM of its own, so delete the pod");
    // Its repair shows that the daemon has seen the parent return.
    site.make_parent();
    site.lan("plain", json!({}), &[]);
    let plain = site.started("plain", "plain");
    site.delete_parent();
    site.make_parent();
    site.wait_for_counts(1, 1);
    plain.cni.del();
    assert_eq!((site.history(), site.leases()), before);
    assert_eq!(pod.sandbox.links(), ["eth0"]);
}
