//! `make demo`, on the executables that are already built.

use crate::project::try_shell;

#[test]
fn the_demo_pings_across_the_nodes_by_address_and_by_name_empties_the_pool_and_leaves_nothing() {
    let temporary = tempfile::tempdir().unwrap();
    let (dir, executables) = (temporary.path().display(), braid_testkit::built());
    let output = try_shell(&format!("TMPDIR={dir} make demo KEEP=0 EXECUTABLES={}", executables.display()), "")
        .unwrap_or_else(|error| panic!("{error}"));
    let containerd = std::env::var("CONTAINERD").unwrap_or_else(|_| "2".into());
    let version = if containerd.starts_with('/') { String::new() } else { format!("{containerd}.") };
    assert_eq!(output.matches(&format!("containerd://{version}")).count(), 2, "{output}");
    for address in ["192.168.50.10", "192.168.50.11"] {
        assert!(output.contains(&format!("net1  {address}/24")), "{output}");
        assert!(output.contains(&format!("bytes from {address}:")), "{output}");
    }
    assert!(output.contains("PING right.storage (192.168.50.1"), "{output}");
    assert!(output.contains(r#"Warning: network default/typo: key "ipam.range_strat" is ignored"#), "{output}");
    assert!(output.contains("192.168.50.0/24: 0 held"), "{output}");
    // The lab's folder goes last, once its processes and cgroups have.
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}
