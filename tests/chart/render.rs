//! What the chart renders, with no cluster.

use braid_testkit::{items, text};
use serde_json::{Value, json};

use crate::project::{self, VERSION, values};

pub struct Rendered(Vec<Value>);

fn try_render(values: &Value, flags: &str) -> Result<Rendered, String> {
    try_render_chart("charts/braid", values, flags)
}

fn try_render_chart(chart: &str, values: &Value, flags: &str) -> Result<Rendered, String> {
    let helm = format!("helm template rke2-multus {chart} -n kube-system -f - {flags}");
    let output = project::try_shell(&helm, &values.to_string())?;
    Ok(Rendered(serde_saphyr::from_multiple(&output).unwrap()))
}

pub fn render(values: &Value) -> Rendered {
    try_render(values, "").unwrap_or_else(|error| panic!("{error}"))
}

/// As for a cluster that has admission policies.
pub fn render_with_policies(values: &Value) -> Rendered {
    let flag = "--api-versions=admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy";
    try_render(values, flag).unwrap_or_else(|error| panic!("{error}"))
}

fn pod_template(object: &Value) -> Option<&Value> {
    ["/spec/template", "/spec/jobTemplate/spec/template"].iter().find_map(|path| object.pointer(path))
}

impl Rendered {
    pub fn find(&self, kind: &str, name: &str) -> Option<&Value> {
        self.0.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == name)
    }

    fn pods(&self) -> impl Iterator<Item = &Value> {
        self.0.iter().filter_map(pod_template).map(|template| &template["spec"])
    }

    pub fn containers(&self) -> impl Iterator<Item = &Value> {
        self.pods().flat_map(|pod| items(&pod["initContainers"]).chain(items(&pod["containers"])))
    }

    fn container(&self, name: &str) -> &Value {
        self.containers().find(|container| container["name"] == name).expect(name)
    }

    fn daemon_config(&self) -> Value {
        let map = self.find("ConfigMap", "rke2-multus-config").unwrap();
        serde_json::from_str(text(&map["data"]["daemon-config.json"])).unwrap()
    }
}

pub const WHEREABOUTS: &str = "rke2-multus-rke2-whereabouts";
pub const CONTROLLER: &str = "rke2-multus-rke2-whereabouts-braid-controller";
pub const DHCP: &str = "rke2-multus-dhcp-daemon";

/// Every workload switched on, with `more` on top.
pub fn everything(more: &Value) -> Value {
    let mut all =
        values(&["dhcp", "whereabouts"], &json!({"rke2-whereabouts": {"nodeSliceController": {"enabled": true}}}));
    project::merge(&mut all, more);
    all
}

pub fn each_mode(more: &Value) -> [Rendered; 3] {
    [json!({}), json!({"thickPlugin": {"enabled": false}}), json!({"nodeCleanup": true})].map(|mut mode| {
        project::merge(&mut mode, more);
        render(&everything(&mode))
    })
}

#[test]
fn the_chart_and_its_images_have_the_workspaces_version() {
    let chart = project::yaml(&project::shell("helm show chart charts/braid"));
    assert_eq!([&chart["version"], &chart["appVersion"]], [VERSION, VERSION]);
    for container in each_mode(&json!({})).iter().flat_map(Rendered::containers) {
        assert!(text(&container["image"]).ends_with(&format!(":{VERSION}")), "{container}");
    }
}

#[test]
fn each_switch_adds_and_removes_its_own_objects() {
    for (switch, kind, name) in [
        ("manifests.serviceAccount", "ServiceAccount", "multus"),
        ("manifests.clusterRole", "ClusterRole", "rke2-multus"),
        ("manifests.clusterRoleBinding", "ClusterRoleBinding", "rke2-multus"),
        ("manifests.configMap", "ConfigMap", "rke2-multus-config"),
        ("manifests.daemonSet", "DaemonSet", "rke2-multus"),
        ("manifests.dhcpDaemonSet", "DaemonSet", DHCP),
        ("rke2-whereabouts.enabled", "DaemonSet", WHEREABOUTS),
        ("whereabouts.enabled", "CronJob", "rke2-multus-rke2-whereabouts-reconciler"),
        ("whereabouts.serviceAccount.create", "ServiceAccount", WHEREABOUTS),
        ("whereabouts.nodeSliceController.enabled", "Deployment", "rke2-multus-rke2-whereabouts-controller"),
        ("services.enabled", "ClusterRoleBinding", "braid-services"),
        ("admission.enabled", "ClusterRoleBinding", "braid-admission"),
        ("admission.enabled", "ValidatingWebhookConfiguration", "braid"),
        ("whereabouts.controller.enabled", "ValidatingWebhookConfiguration", "braid"),
        ("whereabouts.serviceAccount.create", "ClusterRoleBinding", "braid-services"),
        ("whereabouts.serviceAccount.create", "ClusterRoleBinding", "braid-admission"),
        ("tenants.viewNetworks", "ClusterRole", "braid-view"),
        ("whereabouts.enabled", "RoleBinding", CONTROLLER),
        ("whereabouts.controller.enabled", "Deployment", CONTROLLER),
        ("whereabouts.controller.enabled", "RoleBinding", CONTROLLER),
        ("monitoring.podMonitor", "PodMonitor", "rke2-multus"),
        ("monitoring.alerts", "PrometheusRule", "rke2-multus"),
    ] {
        for on in [true, false] {
            let set = switch.rsplit('.').fold(json!(on), |value, key| json!({key: value}));
            assert_eq!(render(&everything(&set)).find(kind, name).is_some(), on, "{switch}={on}");
        }
    }
}

#[test]
fn each_workloads_selector_matches_only_its_own_pods() {
    let rendered = render(&everything(&json!({})));
    let workloads = || rendered.0.iter().filter(|object| pod_template(object).is_some());
    assert_eq!(workloads().count(), 6);
    for workload in workloads() {
        let Some(selector) = workload["spec"]["selector"]["matchLabels"].as_object() else { continue };
        let matched = workloads().filter(|other| {
            let labels = &pod_template(other).unwrap()["metadata"]["labels"];
            selector.iter().all(|(key, value)| labels[key] == *value)
        });
        assert_eq!(Vec::from_iter(matched.map(|other| &other["metadata"]["name"])), [&workload["metadata"]["name"]]);
    }
}

#[test]
fn by_default_multus_is_thick_and_has_only_the_controller_beside_it() {
    let rendered = render(&json!({}));
    let names: Vec<_> = rendered.containers().map(|container| text(&container["name"])).collect();
    assert_eq!(names, ["cni-plugins", "install-multus-binary", "kube-multus", "braid-controller"]);
    assert!(render(&json!({"whereabouts": {"enabled": true}})).find("DaemonSet", WHEREABOUTS).is_some());
}

#[test]
fn cni_conf_carries_into_the_daemons_file_and_daemon_conf_wins() {
    let cni_conf = json!({
        "namespaceIsolation": true, "globalNamespaces": "a,b", "masterCniFilename": "10-x.conf", "logToStderr": false,
        "additionalBinDir": "/opt/more", "readinessIndicatorFile": "/run/ready", "cniVersion": "1.0.0",
        "multusCniConfDir": "/host/etc/networks.d", "overrideNetworkName": true, "logLevel": "debug", "logFile": "/var/log/m",
    });
    let config = render(&json!({"config": {"cni_conf": cni_conf, "daemon_conf": {"logLevel": "error", "other": 0}}}))
        .daemon_config();
    let expected = json!({
        "namespaceIsolation": true, "globalNamespaces": "a,b", "multusMasterCNI": "10-x.conf", "logToStderr": false,
        "binDir": "/opt/more", "readinessindicatorfile": "/run/ready", "cniVersion": "1.0.0",
        "confDir": "/etc/networks.d", "overrideNetworkName": true, "logLevel": "error", "logFile": "/var/log/m", "other": 0,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&config[key], value, "{key}");
    }
}

#[test]
fn the_clusters_ranges_reach_multus_in_both_modes() {
    let mut values = json!({"clusterRoutes": ["10.0.0.0/8", "fd00::/8"],
        "global": {"clusterCIDR": "10.42.0.0/16,fd00:42::/56", "serviceCIDR": "10.43.0.0/16", "clusterDNS": "10.43.0.10"}});
    let daemon = render(&values).daemon_config();
    values["thickPlugin"] = json!({"enabled": false});
    let thin = render(&values);
    let args: Vec<_> = thin.containers().flat_map(|container| items(&container["args"])).map(text).collect();
    for (key, flag, value) in [
        ("clusterCIDR", "cluster-cidr", "10.42.0.0/16,fd00:42::/56"),
        ("serviceCIDR", "service-cidr", "10.43.0.0/16"),
        ("clusterDNS", "cluster-dns", "10.43.0.10"),
        ("clusterRoutes", "cluster-routes", "10.0.0.0/8,fd00::/8"),
    ] {
        assert_eq!(daemon[key], value);
        assert!(args.contains(&format!("--{flag}={value}").as_str()), "{args:?}");
    }
    assert!(
        try_render(&json!({"clusterRoutes": ["0.0.0.0/0"]}), "").is_err_and(|error| error.contains("clusterRoutes"))
    );
}

#[test]
fn a_change_of_configuration_restarts_the_pods() {
    for config_map in [true, false] {
        let template = |level: &str| {
            let rendered = render(
                &json!({"manifests": {"configMap": config_map}, "config": {"daemon_conf": {"logLevel": level}}}),
            );
            rendered.find("DaemonSet", "rke2-multus").unwrap()["spec"]["template"].clone()
        };
        assert_ne!(template("debug"), template("error"));
    }
}

#[test]
fn pod_resources_reach_multus_in_both_modes() {
    let [thick, thin, _] = each_mode(&json!({"pod": {"resources": {"enabled": true}}}));
    for container in [thick.container("kube-multus"), thin.container("kube-rke2-multus")] {
        assert_eq!(container["resources"]["limits"]["memory"], "1024Mi");
    }
}

#[test]
fn the_values_that_rke2_injects_are_accepted_and_its_registry_goes_before_every_image() {
    let global = json!({"global": {
        "clusterCIDR": "10.42.0.0/16,fd00:42::/56", "clusterCIDRv4": "10.42.0.0/16", "clusterCIDRv6": "fd00:42::/56",
        "clusterDNS": "10.43.0.10", "clusterDomain": "cluster.local", "serviceCIDR": "10.43.0.0/16",
        "rke2DataDir": "/var/lib/rancher/rke2", "systemDefaultIngressClass": "traefik", "prime": {"enabled": false},
        "systemDefaultRegistry": "registry.test:5000", "cattle": {"systemDefaultRegistry": "registry.test:5000"},
    }});
    for container in each_mode(&global).iter().flat_map(Rendered::containers) {
        assert!(text(&container["image"]).starts_with("registry.test:5000/braid/"), "{container}");
    }
}

#[test]
fn a_private_registry_and_its_secret_reach_every_pod_whatever_registry_rke2_injects() {
    let secrets = json!([{"name": "pull"}]);
    let values = json!({
        "global": {"systemDefaultRegistry": "rke2.test"}, "imageRegistry": "own.test/team/", "imagePullSecrets": secrets,
    });
    for rendered in each_mode(&values) {
        assert!(rendered.pods().all(|pod| pod["imagePullSecrets"] == secrets));
        for container in rendered.containers() {
            assert!(text(&container["image"]).starts_with("own.test/team/braid/"), "{container}");
        }
    }
}

#[test]
fn wrong_values_are_refused_by_name() {
    for (wrong, message) in [
        (json!({"config": {"cni_conf": {"namespaceIsolation": "yes"}}}), "namespaceIsolation"),
        (json!({"config": {"cni_conf": {"globalNamespaces": ["a"]}}}), "globalNamespaces"),
        (json!({"config": {"cni_conf": {"binDir": "opt/cni"}}}), "binDir"),
        (json!({"whereabouts": {"storage": "pools"}}), "storage"),
        (json!({"whereabouts": {"controller": {"replicas": "two"}}}), "replicas"),
        (json!({"admission": {"refuse": true}}), "refuse"),
        (json!({"ports": {"controller": 0}}), "controller"),
        (json!({"rke2-whereabouts": {"reconciler": {"unreachableNodeTimeout": "soon"}}}), "unreachableNodeTimeout"),
        (json!({"tolerations": {"operator": "Exists"}}), "tolerations"),
        (
            json!({"thickPlugin": {"enabled": false}, "dynamicNetworksController": {"enabled": true}}),
            "set thickPlugin.enabled",
        ),
        (json!({"cniplugins": {"image": {"tag": "v1.9.1-build20260819"}}}), "cniplugins.image names upstream's image"),
        (
            json!({"thickPlugin": {"image": {"repository": "rancher/hardened-multus-thick"}}}),
            "thickPlugin.image names upstream's",
        ),
    ] {
        let error = try_render(&wrong, "").err().unwrap_or_else(|| panic!("{wrong} was accepted"));
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_switch_left_blank_is_off_and_a_path_left_blank_stays_within_the_daemons_mounts() {
    let switches = |off: Value| {
        render(
            &json!({"thickPlugin": {"enabled": off}, "manifests": {"dhcpDaemonSet": off}, "whereabouts": {"enabled": off}}),
        )
    };
    assert_eq!(switches(json!(null)).0, switches(json!(false)).0);
    for blank in [json!(null), json!("")] {
        let paths = json!({"chrootDir": blank, "socketDir": blank, "cniConfigDir": blank});
        let config = render(&json!({"config": {"daemon_conf": paths}})).daemon_config();
        assert_eq!(config, render(&json!({})).daemon_config());
    }
}

#[test]
fn upstreams_values_that_have_no_use_here_are_accepted() {
    let unused = json!({
        "replicaCount": 1, "manifests": {"customResourceDefinition": true}, "image": {"tag": "v4.3.0-build20260819"},
        "dhcpDaemonSet": {"image": {"repository": "rancher/mirrored-library-busybox", "tag": "1.36.1"}},
        "dynamicNetworksController": {"sockets": {"containerd": "/run/k3s/containerd/containerd.sock"}},
        "config": {"cni_conf": {"masterCniFilename": null}},
    });
    assert!(render(&everything(&unused)).containers().eq(render(&everything(&json!({}))).containers()));
}

#[test]
fn only_the_multus_daemon_is_privileged_and_every_container_is_confined() {
    for container in each_mode(&json!({})).iter().flat_map(Rendered::containers) {
        let context = &container["securityContext"];
        assert_eq!(context["readOnlyRootFilesystem"], true, "{container}");
        assert!(container["resources"]["requests"]["memory"].is_string(), "{container}");
        assert_eq!(context["privileged"] == true, container["name"] == "kube-multus", "{container}");
        if context["privileged"] != true {
            assert_eq!(context["capabilities"]["drop"], json!(["ALL"]), "{container}");
            let has_mounts = container["volumeMounts"].is_array();
            assert_eq!(context["seLinuxOptions"]["type"] == "spc_t", has_mounts, "{container}");
            assert_eq!(context["runAsNonRoot"] == true, !has_mounts, "{container}");
        }
    }
}

#[test]
fn the_dhcp_daemon_may_only_create_events_and_starts_without_an_account_if_the_chart_makes_none() {
    let name = "rke2-multus-dhcp";
    let pod = |rendered: &Rendered| rendered.find("DaemonSet", DHCP).unwrap()["spec"]["template"]["spec"].clone();
    let rendered = render(&everything(&json!({})));
    let rules = &rendered.find("ClusterRole", name).unwrap()["rules"];
    assert_eq!(*rules, json!([{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}]));
    assert_eq!(pod(&rendered)["serviceAccountName"], name);

    let rendered = render(&everything(&json!({"manifests": {"serviceAccount": false}})));
    assert!(rendered.find("ClusterRoleBinding", name).is_none() && pod(&rendered)["serviceAccountName"].is_null());
    assert_eq!(pod(&rendered)["automountServiceAccountToken"], false);
}

#[test]
fn the_token_that_lies_on_every_node_lists_pods_and_nodes_only_for_upstreams_sake() {
    for upstream in [true, false] {
        let rendered = render(&everything(&json!({"whereabouts": {"upstreamNodes": upstream}})));
        let rules = &rendered.find("ClusterRole", WHEREABOUTS).unwrap()["rules"];
        for (verb, resource) in [("list", "pods"), ("watch", "pods"), ("list", "nodes")] {
            let has = |list: &Value, word: &str| items(list).any(|item| item == word);
            let may = items(rules).any(|rule| has(&rule["verbs"], verb) && has(&rule["resources"], resource));
            assert_eq!(may, upstream, "{verb} {resource}");
        }
    }
}

#[test]
fn a_privileged_agent_as_upstreams_values_ask_is_a_valid_container() {
    let rendered = render(&everything(&json!({"rke2-whereabouts": {"securityContext": {"privileged": true}}})));
    let context = &rendered.container("rke2-whereabouts")["securityContext"];
    assert_eq!((&context["privileged"], context.get("allowPrivilegeEscalation")), (&json!(true), None));
}

#[test]
fn nothing_can_leave_a_release_stuck_and_nothing_needs_the_pod_network() {
    for rendered in each_mode(&json!({})) {
        for object in &rendered.0 {
            let metadata = &object["metadata"];
            assert!(
                metadata["finalizers"].is_null() && metadata["annotations"]["helm.sh/hook"].is_null(),
                "{metadata}"
            );
            assert!(!object["rules"].to_string().contains('*'), "{object}");
        }
        assert!(rendered.pods().all(|pod| pod["hostNetwork"] == true));
    }
}

#[test]
fn the_reconciler_is_a_small_job_every_five_minutes_that_keeps_off_dead_nodes() {
    let rendered = render(&everything(&json!({"whereabouts": {"fullnameOverride": "w".repeat(63)}})));
    let job = rendered.0.iter().find(|object| object["kind"] == "CronJob").unwrap();
    assert!(text(&job["metadata"]["name"]).len() <= 52);
    assert_eq!([&job["spec"]["schedule"], &job["spec"]["concurrencyPolicy"]], ["*/5 * * * *", "Forbid"]);
    let reconciler = rendered.container("reconciler");
    assert_eq!(reconciler["resources"]["limits"], json!({"cpu": "100m", "memory": "50Mi"}));
    assert!(!reconciler["args"].to_string().contains("unreachable"), "freeing on a timeout is opt-in");
    for toleration in items(&job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["tolerations"]) {
        assert!(!["", "node.kubernetes.io/unreachable"].contains(&text(&toleration["key"])), "{toleration}");
    }
}

#[test]
fn the_controller_follows_its_values_and_is_told_only_of_an_explicit_upstream_or_slice_controller() {
    let usual = render(&json!({"whereabouts": {"enabled": true}}));
    let args = json!([
        "--metrics-address=:9634",
        "--log-level=info",
        "--log-format=text",
        "--services",
        "--admission-address=:9635",
        "--admission-refuse=never"
    ]);
    assert_eq!(usual.container("braid-controller")["args"], args);
    let storage = json!({"name": "WHEREABOUTS_STORAGE", "value": "auto"});
    assert!(items(&usual.container("rke2-whereabouts")["env"]).any(|variable| *variable == storage));

    let controller = json!({"replicas": 2, "logLevel": "debug", "resources": {"limits": {"memory": "1Gi"}}});
    let changed = render(&everything(&json!({
        "services": {"enabled": false}, "admission": {"refuse": "errors"},
        "ports": {"controller": 9000, "admission": 9001}, "logFormat": "json", "whereabouts": {"upstreamNodes": true, "controller": controller},
    })));
    let container = changed.container("braid-controller");
    let args = [
        "--metrics-address=:9000",
        "--log-level=debug",
        "--log-format=json",
        "--upstream-nodes",
        "--node-slices=false",
        "--admission-address=:9001",
        "--admission-refuse=errors",
    ];
    assert_eq!(container["args"], json!(args));
    assert_eq!(container["ports"], json!([{"name": "metrics", "containerPort": 9000}]));
    assert_eq!(container["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(changed.find("Deployment", CONTROLLER).unwrap()["spec"]["replicas"], 2);
}

#[test]
fn the_controller_is_placed_like_the_reconciler_and_writes_only_in_its_own_namespace() {
    let rendered = render(&everything(&json!({"whereabouts": {"nodeSelector": {"role": "network"}}})));
    let pod = |kind, name: &str| &pod_template(rendered.find(kind, name).unwrap()).unwrap()["spec"];
    let (controller, reconciler) =
        (pod("Deployment", CONTROLLER), pod("CronJob", &format!("{WHEREABOUTS}-reconciler")));
    for key in ["nodeSelector", "tolerations", "priorityClassName"] {
        assert!(!controller[key].is_null() && controller[key] == reconciler[key], "{key}");
    }
    assert_eq!(controller["serviceAccountName"], CONTROLLER);
    for rule in items(&rendered.find("ClusterRole", CONTROLLER).unwrap()["rules"]) {
        assert!(items(&rule["verbs"]).all(|verb| ["get", "list", "watch"].contains(&text(verb))), "{rule}");
    }
}

#[test]
fn without_whereabouts_the_controller_goes_where_multus_goes_whatever_whereabouts_values_say() {
    let unused = json!({"namespaceOverride": "pools", "nodeSelector": {"no": "node"}, "serviceAccount": {"create": false},
        "image": {"repository": "rancher/hardened-whereabouts", "tag": "v0.9.2-build20260819"}});
    let own = json!({"key": "dedicated", "operator": "Exists"});
    let rendered =
        render(&json!({"rke2-whereabouts": unused, "labels": {"nodeSelector": {"a": "b"}}, "tolerations": [own]}));
    let deployment = rendered.find("Deployment", CONTROLLER).unwrap();
    let pod = &deployment["spec"]["template"]["spec"];
    assert_eq!([&deployment["metadata"]["namespace"], &pod["serviceAccountName"]], ["kube-system", CONTROLLER]);
    assert_eq!(pod["nodeSelector"], json!({"a": "b", "kubernetes.io/os": "linux"}));
    assert_eq!(pod["tolerations"][0], own);
    assert_eq!(pod["containers"][0]["image"], format!("localhost/braid/whereabouts:{VERSION}"));
    assert!(rendered.find("ServiceAccount", CONTROLLER).is_some() && rendered.find("Role", CONTROLLER).is_none());

    let neither = json!({"services": {"enabled": false}, "admission": {"enabled": false}});
    for values in [neither, json!({"manifests": {"clusterRole": false}}), json!({"nodeCleanup": true})] {
        let is_its = |object: &Value| object["metadata"]["labels"]["app.kubernetes.io/component"] == "controller";
        assert!(!render(&values).0.iter().any(is_its), "{values}");
    }
}

#[test]
fn without_whereabouts_the_controllers_image_lies_beside_that_of_multus_unless_it_is_named() {
    let image = |values: Value| render(&values).container("braid-controller")["image"].clone();
    let multus = json!({"repository": "own.test/net/braid-multus", "tag": "7"});
    assert_eq!(image(json!({"thickPlugin": {"image": multus}})), "own.test/net/braid-whereabouts:7");
    assert_eq!(image(json!({"thickPlugin": {"enabled": false}, "image": multus})), "own.test/net/braid-whereabouts:7");
    let named = json!({"image": {"repository": "other.test/ipam", "tag": "8"}});
    assert_eq!(image(json!({"thickPlugin": {"image": multus}, "whereabouts": named})), "other.test/ipam:8");
}

/// `helm upgrade --reuse-values` renders the templates with the defaults of the release that is installed.
#[test]
fn values_that_lack_every_key_since_the_last_release_give_the_usual_controller_and_neither_new_feature() {
    let folder = tempfile::tempdir().unwrap();
    let chart = folder.path().join("braid");
    let mut defaults = project::yaml(&project::shell("cat charts/braid/values.yaml"));
    for (parent, keys) in [
        (
            "",
            &[
                "clusterRoutes",
                "imageRegistry",
                "repair",
                "holdNewNodes",
                "services",
                "admission",
                "tenants",
                "nodeRestriction",
            ][..],
        ),
        ("/global", &["clusterCIDR", "serviceCIDR", "clusterDNS"]),
        ("/rke2-whereabouts", &["controller", "ipamClaimCRD"]),
        ("/ports", &["controller", "admission"]),
    ] {
        let parent = defaults.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        keys.iter().for_each(|key| drop(parent.remove(*key).unwrap()));
    }
    project::shell(&format!("cp -r charts/braid {}", chart.display()));
    std::fs::write(chart.join("values.yaml"), defaults.to_string()).unwrap();
    let controller = |rendered: &Rendered| rendered.find("Deployment", CONTROLLER).cloned();
    let upgraded = |values: &Value| controller(&try_render_chart(&chart.to_string_lossy(), values, "").unwrap());

    assert_eq!(upgraded(&json!({})), None);
    let rendered = try_render_chart(&chart.to_string_lossy(), &json!({}), "").unwrap();
    assert!(rendered.find("ValidatingAdmissionPolicy", "braid-own-pods").is_some());
    for is_on in [false, true] {
        let values =
            json!({"whereabouts": {"enabled": true}, "services": {"enabled": is_on}, "admission": {"enabled": is_on}});
        assert_eq!(upgraded(&values).unwrap(), controller(&render(&values)).unwrap());
    }
}

#[test]
fn the_controller_keeps_no_node_from_being_scaled_away() {
    let rendered = render(&json!({"whereabouts": {"podAnnotations": {"own": "text"}}}));
    let annotations = &rendered.find("Deployment", CONTROLLER).unwrap()["spec"]["template"]["metadata"]["annotations"];
    assert_eq!(*annotations, json!({"own": "text", "cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}));
}

#[test]
fn services_are_isolated_as_pods_are_in_either_mode() {
    let config = json!({"cni_conf": {"namespaceIsolation": true}, "daemon_conf": {"globalNamespaces": "a, b"}});
    for (is_thick, globals) in [(true, "a, b"), (false, "default")] {
        let rendered = render(&json!({"thickPlugin": {"enabled": is_thick}, "config": config}));
        let args: Vec<_> = items(&rendered.container("braid-controller")["args"]).map(text).collect();
        assert_eq!(args[5..7], ["--namespace-isolation", &format!("--global-namespaces={globals}")]);
    }
}

#[test]
fn every_webhook_fails_open_soon_and_there_is_none_where_its_conditions_would_be_dropped() {
    let rendered = render(&json!({"admission": {"refuse": "warnings"}}));
    let webhooks = &rendered.find("ValidatingWebhookConfiguration", "braid").unwrap()["webhooks"];
    let policies = items(webhooks).map(|webhook| json!([webhook["failurePolicy"], webhook["timeoutSeconds"]]));
    assert_eq!(Vec::from_iter(policies), vec![json!(["Ignore", 2]); 5]);
    let old = try_render(&json!({}), "--kube-version=1.27.9+rke2r1").unwrap();
    assert!(
        old.find("ValidatingWebhookConfiguration", "braid").is_none() && old.find("Deployment", CONTROLLER).is_some()
    );
}

#[test]
fn repair_is_on_unless_it_is_turned_off() {
    let is_off =
        |values: Value| render(&values).find("DaemonSet", "rke2-multus").unwrap().to_string().contains("--no-repair");
    assert!(is_off(json!({"repair": {"enabled": false}})));
    for values in [json!({}), json!({"repair": null}), json!({"repair": {"enabled": null}})] {
        assert!(!is_off(values));
    }
}

#[test]
fn nodes_are_restricted_from_kubernetes_1_30_on_and_only_under_the_charts_own_accounts() {
    for (values, flags, pods, addresses) in [
        (json!({}), "", true, true),
        (json!({"nodeRestriction": null}), "--kube-version=1.30.0+rke2r1", true, true),
        (json!({}), "--kube-version=1.29.15+rke2r1", false, false),
        (json!({"nodeRestriction": {"enabled": false}}), "", false, false),
        (json!({"manifests": {"serviceAccount": false}}), "", false, true),
        (json!({"whereabouts": {"serviceAccount": {"create": false}}}), "", true, false),
        (json!({"whereabouts": {"enabled": false}}), "", true, false),
    ] {
        let rendered = try_render(&everything(&values), flags).unwrap();
        for kind in ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"] {
            let names = ["braid-own-pods", "braid-own-reservations", "braid-pool-entries"];
            let found = names.map(|name| rendered.find(kind, name).is_some());
            assert_eq!(found, [pods, addresses, addresses], "{values} {flags}");
        }
    }
}

#[test]
fn trusted_nodes_get_the_pods_that_no_policy_binds_and_the_agents_still_go_everywhere() {
    let rendered = render(&everything(&json!({"nodeRestriction": {"trustedNodes": {"trusted": "true"}}})));
    for object in &rendered.0 {
        let Some(selector) = pod_template(object).map(|template| &template["spec"]["nodeSelector"]) else { continue };
        assert_eq!(selector["trusted"] == "true", object["kind"] != "DaemonSet", "{}", object["metadata"]["name"]);
        assert_eq!(selector["kubernetes.io/os"], "linux");
        let affinity = pod_template(object).unwrap()["spec"]["affinity"].to_string();
        assert_eq!(affinity.contains("node-role.kubernetes.io/control-plane"), object["kind"] != "DaemonSet");
    }
}
