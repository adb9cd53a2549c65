//! Real IPv6 routers and DHCPv6 servers at the far end of the link.

use braid_testkit::{Daemon, Sandbox, tool, wait_until};
use serde_json::{Value, json};

use crate::lan::Lan;
use crate::server::{LeaseTimes, Software};

pub const ROUTER: &str = "fe80::1";
pub const FIRST: &str = "2001:db8::100";
const DNSMASQ_LEASES: &str = "/run/dnsmasq6.leases";

/// Gives the far end usable addresses, and makes it a router.
pub fn with_ipv6(lan: Lan) -> Lan {
    lan.far.sh(&format!(
        "echo 1 >/proc/sys/net/ipv6/conf/all/forwarding; echo 1 >/proc/sys/net/ipv6/conf/lan0/addr_gen_mode
        ip -6 address flush dev lan0
        ip address add {ROUTER}/64 dev lan0 nodad; ip address add 2001:db8::1/64 dev lan0 nodad"
    ));
    lan
}

pub fn ipv6_only() -> Value {
    json!({"families": ["ipv6"]})
}

pub fn dnsmasq(place: &Sandbox, flags: &[&str]) -> Daemon {
    let mut command = place.command(tool("dnsmasq"));
    command.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--enable-ra"]);
    command.arg(format!("--dhcp-leasefile={DNSMASQ_LEASES}")).args(flags);
    let process = Daemon::start(command);
    process.wait_for_log("router advertisement");
    process
}

/// `settings` are those of the interface.
pub fn radvd(place: &Sandbox, settings: &str) -> Daemon {
    place.host.write("/etc/radvd.conf", format!("interface lan0 {{ AdvSendAdvert on; {settings} }};"));
    let mut command = place.command(tool("radvd"));
    command.args(["--nodaemon", "--logmethod=stderr", "--config=/etc/radvd.conf", "--pidfile=/run/radvd.pid"]);
    let process = Daemon::start(command);
    process.wait_for_log("started");
    process
}

/// A router that points to DHCPv6.
pub fn managed_router(place: &Sandbox) -> Daemon {
    radvd(place, "AdvManagedFlag on; prefix 2001:db8::/64 { AdvAutonomous off; };")
}

/// Leases from [`FIRST`] to `last`. A successor in the same place keeps the leases.
pub fn kea(place: &Sandbox, times: LeaseTimes, last: &str) -> Daemon {
    let config = json!({"Dhcp6": {
        "interfaces-config": {"interfaces": ["lan0"]},
        "server-id": {"type": "LL", "persist": false},
        "lease-database": {"type": "memfile", "name": "/var/lib/kea/kea-leases6.csv", "lfc-interval": 0},
        "renew-timer": times.renew, "rebind-timer": times.rebind,
        "preferred-lifetime": times.lease, "valid-lifetime": times.lease, "cache-threshold": 0.0001,
        "option-data": [{"name": "dns-servers", "data": "2001:db8::53"}],
        "subnet6": [{"id": 1, "subnet": "2001:db8::/64", "interface": "lan0", "pools": [{"pool": format!("{FIRST} - {last}")}]}],
        "loggers": [{"name": "kea-dhcp6", "severity": "INFO", "output_options": [{"output": "stderr"}]}],
    }});
    place.host.write("/etc/kea/kea-dhcp6.conf", config.to_string());
    place.host.sh("rm -rf /run/kea; mkdir -p -m 750 /run/kea /var/lib/kea");
    let mut command = place.command(tool("kea-dhcp6"));
    command.args(["-c", "/etc/kea/kea-dhcp6.conf"]).env("KEA_LOCKFILE_DIR", "none");
    let process = Daemon::start(command);
    process.wait_for_log("DHCP6_STARTED");
    process
}

/// A DHCPv6 server with its router. dnsmasq takes Rapid Commit, and this Kea does not. Both give
/// [`FIRST`] to a pod called `first` that comes first and sends its name.
pub struct Server {
    pub process: Daemon,
    router: Option<Daemon>,
    place: Sandbox,
}

impl Server {
    pub fn start(software: Software, place: &Sandbox, last: &str) -> Self {
        let (process, router) = match software {
            Software::Dnsmasq => {
                let range = format!("--dhcp-range={FIRST},{last},64,1h");
                (
                    dnsmasq(
                        place,
                        &[
                            &range,
                            &format!("--dhcp-host=first,[{FIRST}]"),
                            "--dhcp-option=option6:dns-server,[2001:db8::53]",
                        ],
                    ),
                    None,
                )
            }
            Software::Kea => (kea(place, crate::server::LONG_LEASE, last), Some(managed_router(place))),
        };
        Self { process, router, place: place.clone() }
    }

    /// Waits until the server does or does not hold a lease on `address`, by its own log or lease file.
    #[track_caller]
    pub fn wait_for_lease(&self, address: &str, held: bool) {
        wait_until(&format!("the lease of {address} to be held: {held}"), || {
            let listed = format!(" {address} ");
            if self.router.is_none() {
                return self.place.host.read(DNSMASQ_LEASES).unwrap_or_default().contains(&listed) == held;
            }
            let id = if held { "DHCP6_LEASE_ALLOC " } else { "DHCP6_RELEASE_NA " };
            self.process.log().lines().any(|line| line.contains(id) && line.contains(&listed))
        });
    }
}
