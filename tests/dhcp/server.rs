//! Real DHCP servers, and what their own logs and lease files say.

use braid_testkit::{Daemon, Sandbox, tool, wait_for, wait_until};
use serde_json::json;

const DNSMASQ_LEASES: &str = "/var/lib/misc/dnsmasq.leases";
const KEA_LEASES: &str = "/var/lib/kea/kea-leases4.csv";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Software {
    Dnsmasq,
    Kea,
}

/// In seconds. dnsmasq grants no lease under 120 and no timer under 3.
#[derive(Clone, Copy)]
pub struct LeaseTimes {
    pub renew: u32,
    pub rebind: u32,
    pub lease: u32,
}

/// Nothing happens to such a lease while a test runs.
pub const LONG_LEASE: LeaseTimes = LeaseTimes { renew: 1800, rebind: 3000, lease: 3600 };
/// Renewed again and again, and never in danger however slow the machine is.
pub const OFTEN_RENEWED: LeaseTimes = LeaseTimes { renew: 3, ..LONG_LEASE };

#[derive(Debug, Clone, PartialEq)]
pub struct Lease {
    pub expires: u64,
    pub client_id: Vec<u8>,
    pub host_name: String,
}

pub struct Server {
    software: Software,
    place: Sandbox,
    pub process: Daemon,
}

impl Server {
    /// Leases 192.0.2.100 to 199, with 192.0.2.1 as the router. A successor in the same place keeps the leases.
    pub fn start(software: Software, place: &Sandbox, times: LeaseTimes) -> Self {
        match software {
            Software::Dnsmasq => Self::dnsmasq(place, times, &[]),
            Software::Kea => Self::kea(place, times),
        }
    }

    pub fn dnsmasq(place: &Sandbox, times: LeaseTimes, flags: &[&str]) -> Self {
        place.host.sh("mkdir -p /var/lib/misc");
        let mut command = place.command(tool("dnsmasq"));
        command.args(["--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--dhcp-option=3,192.0.2.1"]);
        command.arg(format!("--dhcp-range=192.0.2.100,192.0.2.199,255.255.255.0,{}", times.lease));
        command.arg(format!("--dhcp-option=option:T1,{}", times.renew));
        command.arg(format!("--dhcp-option=option:T2,{}", times.rebind));
        command.arg(format!("--dhcp-leasefile={DNSMASQ_LEASES}")).args(flags);
        let process = Daemon::start(command);
        process.wait_for_log("IP range");
        Self { software: Software::Dnsmasq, place: place.clone(), process }
    }

    fn kea(place: &Sandbox, times: LeaseTimes) -> Self {
        let config = json!({"Dhcp4": {
            "interfaces-config": {"interfaces": ["lan0"]},
            "lease-database": {"type": "memfile", "name": KEA_LEASES, "lfc-interval": 0},
            "renew-timer": times.renew, "rebind-timer": times.rebind, "valid-lifetime": times.lease,
            "cache-threshold": 0.0001,
            "subnet4": [{
                "id": 1, "subnet": "192.0.2.0/24", "pools": [{"pool": "192.0.2.100 - 192.0.2.199"}],
                "option-data": [{"name": "routers", "data": "192.0.2.1"}],
            }],
            "loggers": [{"name": "kea-dhcp4", "severity": "INFO", "output_options": [{"output": "stderr"}]}],
        }});
        place.host.write("/etc/kea/kea-dhcp4.conf", config.to_string());
        place.host.sh("rm -rf /run/kea; mkdir -p -m 750 /run/kea /var/lib/kea");
        let mut command = place.command(tool("kea-dhcp4"));
        command.args(["-c", "/etc/kea/kea-dhcp4.conf"]).env("KEA_LOCKFILE_DIR", "none");
        let process = Daemon::start(command);
        process.wait_for_log("DHCP4_STARTED");
        Self { software: Software::Kea, place: place.clone(), process }
    }

    /// Ends the server, and removes what a successor would read.
    pub fn lose_leases(mut self) {
        self.process.terminate();
        self.place.host.sh(&format!("rm -f {DNSMASQ_LEASES} {KEA_LEASES}*"));
    }

    /// Waits until the lease file has `address`.
    #[track_caller]
    pub fn lease(&self, address: &str) -> Lease {
        wait_for(&format!("{address} in the lease file"), || self.listed(address))
    }

    /// Waits until the lease file shows a later end for `address` than it does now.
    #[track_caller]
    pub fn wait_for_extension(&self, address: &str) {
        let before = self.lease(address).expires;
        wait_until(&format!("an extension of {address}"), || self.lease(address).expires > before);
    }

    #[track_caller]
    pub fn wait_for_release(&self, address: &str) {
        let accepted = |line: &str| {
            line.contains(&format!(" {address} "))
                && (line.contains("DHCPRELEASE(") && !line.contains("unknown") || line.contains("released properly"))
        };
        wait_until(&format!("the release of {address}"), || self.process.log().lines().any(accepted));
        wait_until(&format!("{address} to leave the lease file"), || self.listed(address).is_none());
    }

    fn listed(&self, address: &str) -> Option<Lease> {
        // The path, the separator, and the columns of address, end, client id and host name.
        let (path, separator, columns) = match self.software {
            Software::Dnsmasq => (DNSMASQ_LEASES, ' ', [2, 0, 4, 3]),
            Software::Kea => (KEA_LEASES, ',', [0, 4, 2, 8]),
        };
        let text = self.place.host.read(path)?;
        let whole_lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let mut rows = whole_lines.map(|line| line.split(separator).collect::<Vec<_>>());
        // Kea appends, and ends a lease by a row with a lifetime of zero.
        let row = rows.rfind(|row| row.get(columns[0]) == Some(&address)).filter(|row| row[3] != "0")?;
        Some(Lease {
            expires: row[columns[1]].parse().ok()?,
            client_id: row[columns[2]]
                .split(':')
                .map(|byte| u8::from_str_radix(byte, 16).ok())
                .collect::<Option<_>>()?,
            host_name: row[columns[3]].trim_end_matches('*').to_owned(),
        })
    }
}

/// Makes a test for each server from a function that takes the [`Software`].
macro_rules! with_each_server {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn with_dnsmasq() {
                super::$test(crate::server::Software::Dnsmasq);
            }

            #[test]
            fn with_kea() {
                super::$test(crate::server::Software::Kea);
            }
        }
    )+};
}
pub(crate) use with_each_server;
