//! A throwaway node: its own network with no uplink, and its own /run, /etc, /opt and /var.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use nix::sched::{CloneFlags, setns, unshare};
use serde_json::Value;

use crate::{tool, try_run};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Runs in the new namespaces, and holds them until its stdin closes. Writes under the overlays go to memory.
const SET_UP: &str = r#"
set -e
mount -t tmpfs -o mode=755 tmpfs /run
for dir in etc opt var; do
    mkdir -p /run/.overlay/$dir/upper /run/.overlay/$dir/work
    mount -t overlay -o lowerdir=/$dir,upperdir=/run/.overlay/$dir/upper,workdir=/run/.overlay/$dir/work overlay /$dir
done
for dir in /etc/cni /etc/kubernetes /opt/cni /var/lib/cni /var/lib/kubelet; do
    mkdir -p $dir
    mount -t tmpfs -o mode=755 tmpfs $dir
done
mkdir -p /etc/cni/net.d /opt/cni/bin /run/netns
mount -t sysfs sysfs /sys
mount --make-rshared /
ip link set lo up
echo ready
exec cat >/dev/null
"#;

/// A network and mount namespace. Clones share it, and it ends with the last of them or with the process.
#[derive(Clone)]
pub struct Host(Arc<NamespaceHolder>);

struct NamespaceHolder(Child);

impl Drop for NamespaceHolder {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    /// A host with only a loopback link, and empty CNI folders.
    pub fn new() -> Self {
        let mut command = Command::new(tool("unshare"));
        command.arg("--net");
        Self::set_up(command)
    }

    /// Another node's disk on this host's network, so that it reaches the same servers on loopback.
    pub fn sibling(&self) -> Self {
        let mut command = Command::new(tool("nsenter"));
        command.arg(format!("--net={}", self.namespace("net"))).arg(tool("unshare"));
        Self::set_up(command)
    }

    fn set_up(mut unshare: Command) -> Self {
        unshare.args(["--mount", "--propagation", "private", "sh", "-c", SET_UP]).env("PATH", PATH);
        let mut holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("unshare runs");
        let mut answer = String::new();
        BufReader::new(holder.stdout.take().expect("stdout is piped")).read_line(&mut answer).expect("an answer");
        assert_eq!(answer.trim(), "ready", "cannot make namespaces; the tests need root");
        Self(Arc::new(NamespaceHolder(holder)))
    }

    fn namespace(&self, kind: &str) -> String {
        format!("/proc/{}/ns/{kind}", self.0.0.id())
    }

    /// A command that runs on this host with a bare environment. It keeps its process id, and dies with the test.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(tool("nsenter"));
        command.env_clear().env("PATH", PATH);
        command.arg(format!("--net={}", self.namespace("net"))).arg(format!("--mount={}", self.namespace("mnt")));
        command.args(["setpriv", "--pdeathsig", "KILL"]).arg(program);
        command
    }

    /// Runs `work` on a thread that is on this host. So are the sockets, files, threads and plain commands that it makes.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespaces = ["net", "mnt"].map(|kind| File::open(self.namespace(kind)).expect("the host is up"));
        on_thread(|| {
            unshare(CloneFlags::CLONE_FS).expect("a root of the thread's own");
            namespaces.iter().for_each(|namespace| setns(namespace, CloneFlags::empty()).expect("the host is entered"));
            work()
        })
    }

    /// Runs a shell script, which must succeed, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("`{script}` failed with {error}"))
    }

    /// Runs a shell script with `-e`. Gives its stdout, or on failure all that it wrote.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        try_run(self.command("sh").args(["-ec", script]), "")
    }

    /// The output of `ip -json -details ARGS`.
    #[track_caller]
    pub fn ip(&self, args: &str) -> Value {
        match self.sh(&format!("ip -json -details {args}")).trim() {
            "" => Value::Array(Vec::new()),
            text => serde_json::from_str(text).expect("ip prints JSON"),
        }
    }

    /// The path by which the test reaches the host's `path`, which must not pass through an absolute link.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        let path = path.strip_prefix("/var/run").map_or_else(|_| path.to_owned(), |rest| Path::new("/run").join(rest));
        PathBuf::from(format!("/proc/{}/root{}", self.0.0.id(), path.display()))
    }

    /// Writes a file and its parents. Content that starts with `#!` is made executable.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let content = content.as_ref();
        // Through a child, since a descriptor open for writing here would leak into forks and make a script busy.
        let script = r#"mkdir -p "$(dirname "$1")"; cat >"$1~"; chmod "$2" "$1~"; mv "$1~" "$1""#;
        let mode = if content.starts_with(b"#!") { "755" } else { "644" };
        let writer = crate::process::feed(self.command("sh").args(["-ec", script, "sh", path, mode]), content);
        let output = writer.wait_with_output().expect("the writer ends");
        assert!(output.status.success(), "cannot write {path}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// A file's text, if it exists.
    pub fn read(&self, path: &str) -> Option<String> {
        std::fs::read_to_string(self.path(path)).ok()
    }

    /// Every file under a folder, relative to it and sorted.
    pub fn files(&self, dir: &str) -> Vec<String> {
        let listing = self.sh(&format!("[ ! -d '{dir}' ] || find '{dir}' ! -type d -printf '%P\\n' | sort"));
        listing.lines().map(Into::into).collect()
    }

    /// Links an executable into /opt/cni/bin under its own name, in place of any that is there.
    pub fn install(&self, executable: &Path) {
        let mode = std::fs::metadata(executable).unwrap_or_else(|error| panic!("{}: {error}", executable.display()));
        assert!(mode.permissions().mode() & 0o111 != 0, "{} is not executable", executable.display());
        self.sh(&format!("ln -sf '{}' /opt/cni/bin/", executable.display()));
    }

    /// Makes a network namespace, as a runtime does for a pod. `name` is also its container id and its pod's name.
    pub fn sandbox(&self, name: &str) -> Sandbox {
        self.sh(&format!("ip netns add {name}"));
        Sandbox { host: self.clone(), name: name.to_owned() }
    }

    /// Makes `count` namespaces at once, named `PREFIX0` and so on.
    pub fn sandboxes(&self, prefix: &str, count: usize) -> Vec<Sandbox> {
        let names: Vec<_> = (0..count).map(|index| format!("{prefix}{index}")).collect();
        let batch: String = names.iter().map(|name| format!("netns add {name}\n")).collect();
        try_run(self.command("ip").args(["-batch", "-"]), &batch).expect("the namespaces are made");
        names.into_iter().map(|name| Sandbox { host: self.clone(), name }).collect()
    }
}

/// A named network namespace on a [`Host`]. It lasts until [`Sandbox::destroy`] or the host's end.
#[derive(Clone)]
pub struct Sandbox {
    pub host: Host,
    pub name: String,
}

impl Sandbox {
    /// Its path on the host, as containerd would give it.
    pub fn netns(&self) -> String {
        format!("/var/run/netns/{}", self.name)
    }

    /// A command that runs in it.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host.command("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        command
    }

    /// Runs `work` on a thread that is in it.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.host.enter(|| {
            setns(File::open(self.netns()).expect("the sandbox exists"), CloneFlags::CLONE_NEWNET)
                .expect("it is entered");
            work()
        })
    }

    /// Runs a shell script in it, which must succeed, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|error| panic!("`{script}` in {} failed with {error}", self.name))
    }

    /// Runs a shell script in it. Gives its stdout, or on failure all that it wrote.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        try_run(self.command("sh").args(["-ec", script]), "")
    }

    /// The output of `ip -json -details ARGS` in it.
    #[track_caller]
    pub fn ip(&self, args: &str) -> Value {
        self.host.ip(&format!("-netns {} {args}", self.name))
    }

    /// The names of its links, without `lo` and the fall-back tunnels that some kernels put in every namespace.
    pub fn links(&self) -> Vec<String> {
        let links = self.ip("link");
        let ethernet = links.as_array().expect("a list").iter().filter(|link| link["link_type"] == "ether");
        let names = ethernet.filter_map(|link| link["ifname"].as_str());
        names.filter(|name| !matches!(*name, "gretap0" | "erspan0")).map(Into::into).collect()
    }

    /// A link's global addresses, as `address/length`.
    #[track_caller]
    pub fn addresses(&self, link: &str) -> Vec<String> {
        let shown = self.ip(&format!("address show dev {link}"));
        let all = shown[0]["addr_info"].as_array().expect("a list").iter();
        let global = all.filter(|address| address["scope"] == "global");
        global.map(|address| format!("{}/{}", address["local"].as_str().expect("text"), address["prefixlen"])).collect()
    }

    /// Removes the namespace with no DEL, as a crash would.
    pub fn destroy(&self) {
        self.host.sh(&format!("ip netns delete {}", self.name));
    }
}

fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
