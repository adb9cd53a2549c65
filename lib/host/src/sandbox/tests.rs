use std::os::unix::fs::symlink;

use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;

use super::nsid::HostNamespace;
use super::*;

/// A node's file system, with the directory `/netns` and no /proc.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        fs::create_dir(node.path("netns")).unwrap();
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn root(&self) -> HostRoot {
        HostRoot::at(self.0.path())
    }

    fn cover_boot_id(&self, id: &str) {
        fs::create_dir_all(self.path("proc/sys/kernel/random")).unwrap();
        fs::write(self.path("proc/sys/kernel/random/boot_id"), id).unwrap();
    }

    /// A namespace that the returned file alone holds, as if it had been captured at `/netns/a`.
    fn nameless(&self) -> (File, SandboxIdentity) {
        let create = || {
            nix::sched::unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let held = std::thread::spawn(create).join().unwrap();
        let captured = SandboxIdentity::capture(&HostRoot::default(), &path_of(&held)).unwrap();
        (held, SandboxIdentity { netns: "/netns/a".into(), ..captured })
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

/// Runs a test on a network of its own, which stands for the host's.
fn on_a_host(test: impl FnOnce(Node) + Send + 'static) {
    let run = || {
        nix::sched::unshare(CloneFlags::CLONE_NEWNET).unwrap();
        test(Node::new());
    };
    std::thread::spawn(run).join().unwrap();
}

/// As release 0.1.0 stored it.
fn first_format(sandbox: &SandboxIdentity) -> SandboxIdentity {
    SandboxIdentity { boot_source: None, nsid: None, ..sandbox.clone() }
}

#[test]
fn a_nameless_namespace_is_alive_until_its_last_holder_lets_go_though_no_process_is_seen() {
    on_a_host(|node| {
        let (held, sandbox) = node.nameless();
        assert_eq!(sandbox.liveness(&node.root()), Liveness::Alive);
        drop(held);
        // The thread that made it may not have ended yet.
        let is_gone = |_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            sandbox.liveness(&node.root()) == Liveness::Gone
        };
        assert!((0..3000).any(is_gone));
    });
}

#[test]
fn an_id_is_out_of_the_kernels_way_and_follows_the_cookie() {
    on_a_host(|node| {
        let (_held, sandbox) = node.nameless();
        assert_eq!(sandbox.nsid.unwrap().id as u64, (1 << 30) + sandbox.cookie.unwrap() % (1 << 30));
    });
}

#[test]
fn a_path_that_has_come_to_lead_to_another_namespace_tells_nothing_of_the_cookie() {
    on_a_host(|node| {
        let (held, sandbox) = node.nameless();
        assert_eq!(sandbox.cookie_matches(&path_of(&held)), Some(true));
        assert_eq!(sandbox.cookie_matches(netns::CURRENT.as_ref()), None);
    });
}

#[test]
fn with_no_usable_id_and_no_view_of_processes_a_missing_name_proves_nothing() {
    on_a_host(|node| {
        let (_held, sandbox) = node.nameless();
        let elsewhere = Nsid { id: 7, host: HostNamespace::Inode(1) };
        for blind in [first_format(&sandbox), SandboxIdentity { nsid: Some(elsewhere), ..sandbox }] {
            assert_eq!(blind.liveness(&node.root()), Liveness::Unknown);
        }
    });
}

#[test]
fn a_thread_or_a_descriptor_that_is_seen_keeps_a_namespace_alive_and_leads_to_it() {
    on_a_host(|node| {
        symlink("/proc", node.path("proc")).unwrap();
        let (held, sandbox) = node.nameless();
        let root = node.root();
        let check = || {
            assert_eq!(first_format(&sandbox).liveness(&root), Liveness::Alive);
            assert_eq!(first_format(&sandbox).open(&root).unwrap().metadata().unwrap().ino(), sandbox.inode);
        };
        check();
        setns(held, CloneFlags::CLONE_NEWNET).unwrap();
        check();
    });
}

#[test]
fn a_second_name_keeps_a_namespace_alive_unless_it_is_known_to_be_a_newer_ones() {
    on_a_host(|node| {
        let (held, sandbox) = node.nameless();
        symlink(path_of(&held), node.path("netns/b")).unwrap();
        let newer = sandbox.cookie.map(|cookie| cookie + 1);
        let verdicts = [sandbox.cookie, newer, None]
            .map(|cookie| SandboxIdentity { cookie, ..sandbox.clone() }.liveness(&node.root()));
        assert_eq!(verdicts, [Liveness::Alive, Liveness::Gone, Liveness::Unknown]);
    });
}

#[test]
fn an_id_or_a_path_that_has_passed_to_another_namespace_is_not_taken_for_ours() {
    on_a_host(|node| {
        let (held, successor) = node.nameless();
        symlink(path_of(&held), node.path("netns/a")).unwrap();
        let sandbox = SandboxIdentity { inode: 1, ..successor };
        assert_eq!(sandbox.liveness(&node.root()), Liveness::Gone);
        assert!(sandbox.open(&node.root()).is_none());
    });
}

#[test]
fn boot_ids_prove_a_reboot_only_if_they_have_the_same_source() {
    let (node, container) = (Node::new(), Some(BootSource::Container));
    let compare = |id: &str, source| boot::compare(&node.root(), id, source);
    let (kernels, _) = boot::current(&HostRoot::default()).unwrap();
    assert_eq!(compare("other", Some(BootSource::Kernel)), Boot::Later);
    assert_eq!([compare("other", container), compare("other", None)], [Boot::Unknown; 2]);
    node.cover_boot_id("lxc\n");
    assert_eq!(boot::current(&node.root()).unwrap(), ("lxc".to_owned(), BootSource::Container));
    assert_eq!([compare("lxc", container), compare("lxc", None), compare(&kernels, None)], [Boot::Same; 3]);
    assert_eq!([compare("other", container), compare("other", None)], [Boot::Later; 2]);
}

#[test]
fn the_first_format_is_judged_by_the_nodes_own_boot_id() {
    on_a_host(|node| {
        let (_held, sandbox) = node.nameless();
        let old = SandboxIdentity { boot_id: "lxc".into(), ..first_format(&sandbox) };
        assert_eq!(old.liveness(&node.root()), Liveness::Unknown);
        node.cover_boot_id("lxc");
        assert_eq!(old.liveness(&node.root()), Liveness::Unknown);
        node.cover_boot_id("restarted");
        assert_eq!(old.liveness(&node.root()), Liveness::Gone);
    });
}
