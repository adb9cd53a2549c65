//! `doctor` and `release` beside Braid's plugin, agent and controller, on a real API server with no kubelet.
//!
//! The commands read the whole cluster, so each test has a subnet of its own and keeps them to its namespace.

use braid_testkit::{braid, items, wait_for, wait_until};
use serde_json::{Value, json};

use crate::output::Output;
use crate::scene::*;
use crate::site::*;

pub fn run(scene: &Scene, arguments: &str) -> Output {
    Output::from_server(&API, &format!("{arguments} -n {}", scene.namespace))
}

/// The findings of these checks, each as its message, remedy and commands in one line.
pub fn findings(doctor: &Output, checks: &[&str]) -> Vec<String> {
    let report = doctor.json();
    let wanted = items(&report["findings"]).filter(|each| checks.iter().any(|check| each["check"] == *check));
    let line = |each: &Value| {
        let parts = [&each["message"], &each["remedy"]].into_iter().chain(items(&each["commands"]));
        parts.map(text).collect::<Vec<_>>().join(" | ")
    };
    wanted.map(line).collect()
}

pub fn redefine(scene: &Scene, config: &Value) {
    let path = format!("/apis/k8s.cni.cncf.io/v1/namespaces/{}/network-attachment-definitions/net", scene.namespace);
    API.must("PATCH", &path, Some(&json!({"spec": {"config": config.to_string()}})));
}

/// Writes what Multus and the kubelet would of a pod that has started.
pub fn report_running(scene: &Scene, name: &str, address: &str) {
    let asked = json!({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "net"}}});
    API.must("PATCH", &scene.pod_path(name), Some(&asked));
    scene.set_status(name, address);
    let started = json!({"status": {"phase": "Running", "podIP": "10.42.0.5", "podIPs": [{"ip": "10.42.0.5"}]}});
    API.must("PATCH", &format!("{}/status", scene.pod_path(name)), Some(&started));
}

#[test]
fn after_an_edit_of_network_name_doctor_blames_no_older_pod_and_still_finds_a_duplicate() {
    let (scene, mut config) = (Scene::new(), network(json!({"range": "10.1.0.0/24"})));
    let node = scene.node("a");
    let faults = || findings(&run(&scene, "doctor -o json"), &["duplicate", "unrecorded", "leak"]);
    scene.define(&config);
    assert_eq!(add(&scene.pod("older", &node, &config).call), "10.1.0.1/24");
    report_running(&scene, "older", "10.1.0.1");
    config["ipam"]["network_name"] = "blue".into();
    redefine(&scene, &config);
    assert_eq!(add(&scene.pod("newer", &node, &config).call), "10.1.0.2/24");
    report_running(&scene, "newer", "10.1.0.2");
    assert_eq!(faults(), [""; 0]);

    // Upstream issues the older pod's address again.
    scene.pod_object("twin", &node);
    scene.reserve("blue-10.1.0.1", "twin");
    report_running(&scene, "twin", "10.1.0.1");
    scene.pod_object("bare", &node);
    report_running(&scene, "bare", "10.1.0.9");
    let [duplicate, unrecorded] = <[String; 2]>::try_from(faults()).unwrap();
    let namespace = &scene.namespace;
    assert_mentions(&duplicate, &["10.1.0.1 (network_name blue) is in use", &format!("Leave it to {namespace}/older")]);
    assert!(duplicate.ends_with(&format!(": | kubectl delete pod -n {namespace} twin")), "{duplicate}");
    assert_mentions(&unrecorded, &["/bare uses 10.1.0.9"]);
}

#[test]
fn force_leaves_a_running_sticky_pod_its_address_and_renumber_gives_its_successor_another() {
    for (prefix, has_controller) in [("10.2.0", false), ("10.3.0", true)] {
        let (scene, config) = (Scene::new(), network(json!({"range": format!("{prefix}.0/24"), "sticky": true})));
        scene.define(&config);
        let (_controller, node) = (has_controller.then(|| scene.controller()), scene.node("a"));
        let labels = json!({"app": "db"});
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "c", "image": "none"}]}});
        let set =
            json!({"metadata": {"name": "db"}, "spec": {"selector": {"matchLabels": labels}, "template": template}});
        let set = API.must("POST", &format!("/apis/apps/v1/namespaces/{}/statefulsets", scene.namespace), Some(&set));
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "controller": true,
            "uid": set["metadata"]["uid"]});
        let start = || {
            let pod = scene.pod("db-0", &node, &config);
            API.must("PATCH", &pod.path, Some(&json!({"metadata": {"ownerReferences": [owner]}})));
            (pod.attach().trim_end_matches("/24").to_owned(), pod)
        };
        let replace = |pod: Pod| {
            pod.call.del();
            pod.force_delete();
            start()
        };
        let (old, pod) = start();
        let (release, renumber) = (format!("release {old}"), format!("release {old} --renumber"));
        let offer = format!("run `kubectl braid {renumber}`");
        run(&scene, &release).exits(1).says(&offer);
        for flags in ["--force --dry-run", "--force"] {
            run(&scene, &format!("{release} {flags}")).exits(0).says("agent claims the address again").says(&offer);
        }
        run(&scene, &format!("who {old} -o json")).says(r#""state": "Sticky""#);
        let agent = node.agent();
        agent.wait_for_log(&format!("the records of {old}"));
        run(&scene, &format!("who {old} -o json")).says(r#""state": "InUse""#);
        assert_eq!((pod.interface(), scene.events()), ((true, vec![format!("{old}/24")]), vec![]));

        run(&scene, &format!("{renumber} --force")).exits(2).says("cannot be used with");
        run(&scene, &format!("{renumber} --dry-run")).exits(0).says(&format!("Would mark {old}"));
        let (kept, pod) = replace(pod);
        assert_eq!(kept, old);

        run(&scene, &renumber).exits(0).says("Its pod keeps it until you delete the pod");
        pod.call.must("CHECK");
        let (new, pod) = replace(pod);
        assert_ne!(new, old);
        assert_eq!(scene.reserved(), [new.as_str()]);
        wait_until("the old address's entry to go", || scene.entries().into_values().eq([pod.sandbox.name.clone()]));
        assert_eq!(replace(pod).0, new);

        let plain = scene.pod("web", &node, &config).attach();
        run(&scene, &format!("release {plain} --renumber")).exits(1).says("is not sticky");
    }
}

/// Stands in for ADDs on nodes that leave the pool to the controller, by storing their reservations.
///
/// Many share a revision, which a watch that resumes would skip, so no controller may run meanwhile.
fn store_mirrored_reservations(scene: &Scene, template: &Value, offsets: std::ops::Range<u16>) {
    let (mut template, expected) = (template.clone(), scene.reserved().len() + offsets.len());
    let owner = &mut template["metadata"]["annotations"]["whereabouts.braid/v1"];
    let mut ownership: Value = serde_json::from_str(&text(owner)).unwrap();
    ownership["mirrored"] = true.into();
    *owner = ownership.to_string().into();
    let reservation = |offset: u16| {
        let ([third, last], mut object) = (offset.to_be_bytes(), template.clone());
        let metadata = object["metadata"].as_object_mut().unwrap();
        metadata.retain(|key, _| key != "resourceVersion" && key != "managedFields");
        metadata["name"] = format!("10.4.{third}.{last}").into();
        metadata["uid"] = format!("{}-{offset}", scene.namespace).into();
        object
    };
    API.store(RESERVATIONS, offsets.map(reservation));
    wait_until("the reservations", || scene.reserved().len() == expected);
}

#[test]
fn a_large_pool_is_a_finding_only_while_it_is_not_mirrored_or_is_too_large_for_a_rollback() {
    let (scene, mut config) = (Scene::new(), network(json!({"range": "10.4.0.0/16"})));
    let large_pools = || findings(&run(&scene, "doctor -o json"), &["large-pool"]).join("\n");
    let kubeconfig = kubeconfig_without_leases(&scene);
    let large_pools_without_leases = || {
        let mut command = API.host().command(braid("kubectl-braid"));
        command.env("KUBECONFIG", &kubeconfig).args(["doctor", "-o", "json", "-n", &scene.namespace]);
        findings(&Output::of(&mut command, b""), &["large-pool"]).join("\n")
    };
    let wait_for_finding = |words: &str| wait_for(words, || Some(large_pools()).filter(|found| found.contains(words)));
    scene.define(&config);
    scene.running("first", &scene.node("a"), &config);
    let template = scene.reservation("10.4.0.1").unwrap();
    store_mirrored_reservations(&scene, &template, 2..501);
    let mut controller = scene.controller();
    scene.wait_for_hint("10.4.0.0-16", |hint| hint["mirrored"] == true);
    wait_until("the mirror", || scene.entries().len() == 500);
    assert_eq!([large_pools(), large_pools_without_leases()], ["", ""]);

    for (key, value, words) in [
        ("storage", json!("pool"), [r#""storage" is "pool" in"#, r#"Set "storage": "auto""#]),
        ("enable_overlapping_ranges", json!(false), [r#""enable_overlapping_ranges" is false in"#, "Remove that key"]),
    ] {
        let mut edited = config.clone();
        edited["ipam"][key] = value;
        redefine(&scene, &edited);
        assert_mentions(&large_pools(), &[words[0], words[1], "has 500 entries", "kubectl edit net-attach-def"]);
    }
    redefine(&scene, &config);
    let labels = json!({"metadata": {"labels": {"name": "whereabouts"}}});
    API.create_pod(&scene.namespace, "upstream", "elsewhere", &json!({}));
    API.must("PATCH", &scene.pod_path("upstream"), Some(&labels));
    wait_for_finding("does not mirror it, because pod upstream runs upstream's Whereabouts");
    force_delete(&scene.pod_path("upstream"));
    controller.terminate();
    wait_for_finding("no braid-controller mirrors it");

    // Sandbox IDs as long as these bring a pool to its limit in bytes with few entries.
    let mut long = template;
    let owner = &mut long["metadata"]["annotations"]["whereabouts.braid/v1"];
    let mut ownership: Value = serde_json::from_str(&text(owner)).unwrap();
    ownership["holder"]["id"] = "a".repeat(20_000).into();
    *owner = ownership.to_string().into();
    [501..540, 540..580].into_iter().for_each(|offsets| store_mirrored_reservations(&scene, &long, offsets));
    let mut controller = scene.controller();
    assert_mentions(&wait_for_finding("a rollback to upstream is not possible"), &["bring the pool below 10000"]);
    config["ipam"]["storage"] = "per-address".into();
    redefine(&scene, &config);
    assert_eq!(large_pools(), "");

    // Every command of the other tests would read these.
    controller.terminate();
    [RESERVATIONS, "ippools"].into_iter().for_each(|plural| _ = API.must("DELETE", &scene.path(plural), None));
}

/// For a user with the permissions that the manual requires for `doctor`.
fn kubeconfig_without_leases(scene: &Scene) -> std::path::PathBuf {
    let (namespace, user) = (&scene.namespace, format!("--serviceaccount={}:doctor", scene.namespace));
    let resources = "pods,nodes,events,daemonsets,statefulsets,network-attachment-definitions,ippools";
    API.kubectl(&["create", "serviceaccount", "doctor", "-n", namespace]);
    API.kubectl(&[
        "create",
        "clusterrole",
        "doctor",
        "--verb=get,list",
        &format!("--resource={resources},{RESERVATIONS}"),
    ]);
    API.kubectl(&["create", "clusterrolebinding", "doctor", "--clusterrole=doctor", &user]);
    API.kubeconfig_with("doctor", API.kubectl(&["create", "token", "doctor", "-n", namespace]).trim())
}
