//! The webhook, as kubectl's user meets it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use braid_testkit::{ApiServer, braid, items, text, try_run, wait_for, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::site::{ACCOUNT, API, Controller, OWN, Site, helm, install, network};

const CONFIGURATION: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/braid";
const NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
const DRY_RUN: &str = "apply --validate=false --dry-run=server -f -";
const APPLY: &str = "apply --validate=false -f -";

fn definition(name: &str, config: &Value) -> Value {
    json!({"apiVersion": "k8s.cni.cncf.io/v1", "kind": "NetworkAttachmentDefinition", "metadata": {"name": name},
        "spec": {"config": config.to_string()}})
}

fn typo() -> Value {
    definition("typo", &json!({"type": "macvlan", "master": "eth1", "mdoe": "bridge"}))
}

fn pod(name: &str, networks: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": {NETWORKS: networks}},
        "spec": {"restartPolicy": "Always", "containers": [{"name": "main", "image": "none"}]}})
}

fn client_config() -> Value {
    API.must("GET", CONFIGURATION, None)["webhooks"][0]["clientConfig"].take()
}

fn reviews(controller: &Controller) -> u64 {
    controller.metric("admission_reviews_total")
}

impl Site {
    /// The warnings of an apply that succeeds.
    #[track_caller]
    fn warnings(&self, command: &str, object: &Value) -> Vec<String> {
        let output = self.kubectl(command, object).unwrap_or_else(|error| panic!("{error}"));
        output.lines().filter_map(|line| line.strip_prefix("Warning: ")).map(str::to_owned).collect()
    }

    /// The API server takes a moment to see a new certificate.
    fn wait_for_webhook(&self) {
        wait_until("the webhook", || {
            let (Ok(output) | Err(output)) = self.kubectl(DRY_RUN, &typo());
            output.contains("mdoe")
        });
    }
}

#[test]
fn apply_prints_what_lint_finds_in_networks_pods_and_workloads() {
    let site = Site::new("warned");
    site.create_network("storage", &["10.11.0.0/24"]);
    let controller = site.controller();
    site.wait_for_webhook();
    let mut on_host = pod("on-host", "storage");
    on_host["spec"]["hostNetwork"] = true.into();
    let mut with_device = definition("vf", &json!({"type": "sriov"}));
    with_device["metadata"]["annotations"] = json!({"k8s.v1.cni.cncf.io/resourceName": "example.com/vf"});
    assert_eq!(site.warnings(APPLY, &with_device), [""; 0]);
    let mut claiming = pod("claiming", "vf");
    claiming["spec"]["resourceClaims"] = json!([{"name": "vf", "resourceClaimTemplateName": "vf"}]);
    assert_eq!(site.warnings(APPLY, &claiming), [""; 0]);
    let on_services = definition("on-services", &network(&["10.43.0.0/25"]));
    wait_until("the cluster's ranges to be read", || !site.warnings(DRY_RUN, &on_services).is_empty());
    let mut by_ordinal = network(&["10.11.3.0/24"]);
    by_ordinal["ipam"]["by_ordinal"] = true.into();
    site.warnings(APPLY, &definition("replicas", &by_ordinal));
    let objects = [
        typo(),
        definition("broken", &network(&["10.11.1.0/33"])),
        definition("within", &network(&["10.11.0.0/25"])),
        pod("misspelt", "storaeg"),
        pod("greedy", r#"[{"name": "storage", "interface": "eth0", "bandwidth": {"ingressRate": 1}}]"#),
        pod("unreadable", "[{"),
        on_host,
        on_services,
        pod("no-replica", "replicas"),
        pod("no-device", "vf"),
    ];
    let each = objects.map(|object| site.warnings(APPLY, &object));
    assert!(each.iter().all(|warnings| !warnings.is_empty()), "{each:#?}");
    assert_eq!(each[0], [r#"network warned/typo: key "mdoe" is ignored; did you mean "mode"?"#]);

    let lint = format!("{} lint -n warned -o json || true", braid("kubectl-braid").display());
    let report = try_run(API.host().command("sh").env("KUBECONFIG", API.kubeconfig()).args(["-c", &lint]), "");
    let report: Value = serde_json::from_str(&report.unwrap()).unwrap();
    let linted = items(&report["findings"]).map(|finding| {
        let severity = if text(&finding["severity"]).eq_ignore_ascii_case("error") { "error: " } else { "" };
        format!("{}: {severity}{}", text(&finding["object"]), text(&finding["message"]))
    });
    let [mut linted, mut warned] = [linted.collect(), each.concat()];
    [&mut linted, &mut warned].into_iter().for_each(|lines| lines.sort());
    assert_eq!(warned, linted);

    let mut template = pod("", "storaeg");
    template["metadata"]["labels"] = json!({"app": "web"});
    let deployment = json!({"selector": {"matchLabels": {"app": "web"}}, "template": template});
    template["spec"]["restartPolicy"] = "Never".into();
    let job = json!({"template": template});
    let cron_job = json!({"schedule": "0 0 * * *", "jobTemplate": {"spec": job}});
    for (group, kind, spec) in
        [("apps", "Deployment", deployment), ("batch", "Job", job), ("batch", "CronJob", cron_job)]
    {
        let object =
            json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "web"}, "spec": spec});
        let expected = r#"warned/web: error: network warned/storaeg does not exist; did you mean "storage"?"#;
        assert_eq!(site.warnings(DRY_RUN, &object), [format!("{} {expected}", kind.to_lowercase())]);
    }

    let mut template = pod("", r#"[{"name": "storage", "mac": "02:00:00:00:00:01"}]"#);
    template["metadata"]["labels"] = json!({"app": "web"});
    let twins = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "twins"},
        "spec": {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}, "template": template}});
    assert!(site.warnings(DRY_RUN, &twins).concat().contains("each of its pods has MAC 02:00:00:00:00:01"));
    let mut moved = network(&["10.11.0.0/25"]);
    moved["master"] = "eth2".into();
    assert!(site.warnings(DRY_RUN, &definition("within", &moved)).concat().contains("master"), "an edit is checked");

    let together = [definition("new", &network(&["10.11.2.0/24"])), pod("prompt", "new")];
    assert_eq!(site.warnings(APPLY, &json!({"apiVersion": "v1", "kind": "List", "items": together})), [""; 0]);
    assert_eq!(site.warnings(APPLY, &pod("prompt", "new,nwe")).len(), 1, "a hot-plug is checked too");
    controller.stop();
}

#[test]
fn other_pods_never_reach_it_and_it_says_nothing_of_another_namespaces_networks() {
    let site = Site::new("tenant");
    API.create_network("default", "private", &network(&["10.12.0.0/24"]));
    let controller = site.controller();
    site.wait_for_webhook();
    let asking = |namespace: &str, name: &str| {
        let item =
            json!({"namespace": namespace, "name": name, "ips": ["10.12.0.5/24"], "bandwidth": {"ingressRate": 1}});
        pod("curious", &json!([item]).to_string())
    };
    assert_eq!(site.warnings(&format!("{DRY_RUN} -n default"), &asking("default", "private")).len(), 2);
    for name in ["private", "privat", "absent"] {
        assert_eq!(site.warnings(DRY_RUN, &asking("default", name)), [""; 0]);
    }
    let warnings = site.warnings(APPLY, &asking("tenant", "private"));
    assert!(
        matches!(&warnings[..], [only] if only.contains("does not exist") && !only.contains("default")),
        "{warnings:?}"
    );

    let reads = || {
        let requests = API.requests_of(&format!("system:serviceaccount:{OWN}:{ACCOUNT}"));
        requests.iter().filter(|request| *request == "get network-attachment-definitions").count()
    };
    let (before, absent) = (reads(), Vec::from_iter((0..200).map(|number| format!("absent{number}"))));
    site.warnings(DRY_RUN, &pod("greedy", &absent.join(",")));
    assert!((1..=8).contains(&(reads() - before)), "one review made {} reads", reads() - before);

    let before = reviews(&controller);
    API.create_pod("tenant", "plain", "node1", &json!({}));
    API.create_pod("tenant", "annotated", "node1", &json!({"other": "text"}));
    API.create_pod(OWN, "own", "node1", &json!({NETWORKS: "absent"}));
    API.must("PATCH", &site.path("pods", "curious"), Some(&json!({"metadata": {"labels": {"an": "edit"}}})));
    assert_eq!(reviews(&controller), before);

    // Only a caller that can read the configuration knows the path.
    let config = client_config();
    API.host().write("/run/bundle.pem", BASE64.decode(text(&config["caBundle"])).unwrap());
    let cluster_ip = API.kubectl(&["get", "service", "-n", OWN, "braid-admission", "-o=jsonpath={.spec.clusterIP}"]);
    let status = |path: &str, body: &str| {
        let host = format!("braid-admission.{OWN}.svc");
        let flags =
            format!("-s -o /dev/null -w '%{{http_code}}' --cacert /run/bundle.pem --resolve {host}:443:{cluster_ip}");
        API.host().sh(&format!("curl {flags} -d '{body}' https://{host}{path}"))
    };
    let review = json!({"request": {"uid": "1", "kind": {"kind": "Pod"}, "namespace": "default", "object": pod("p", "private")}});
    let (review, path) = (review.to_string(), text(&config["service"]["path"]));
    assert_eq!([status("/", &review), status(path, "{"), status(path, &review)], ["404", "400", "200"]);
    controller.stop();
}

#[test]
fn it_refuses_only_what_the_chart_asks_it_to_and_nothing_while_it_is_frozen_dead_or_uninstalled() {
    let site = Site::new("refused");
    let broken = definition("broken", &network(&["10.13.0.0/33"]));
    let controller = site.controller_with(9634, &["--admission-refuse=errors"]);
    site.wait_for_webhook();
    assert_eq!(site.warnings(APPLY, &typo()).len(), 1);
    site.kubectl("delete -f -", &typo()).unwrap();
    let refusal = site.kubectl(APPLY, &broken).unwrap_err();
    assert!(refusal.contains("denied the request: network refused/broken: error: "), "{refusal}");
    controller.stop();

    let registered = client_config();
    install(&json!({"admission": {"refuse": "warnings", "timeoutSeconds": 1}}));
    assert_eq!(client_config(), registered, "an upgrade keeps the certificates and the path");
    let mut controller = site.controller();
    wait_until("a refusal", || site.kubectl(DRY_RUN, &typo()).is_err_and(|refusal| refusal.contains("mdoe")));
    let all_pass = || {
        [&broken, &pod("lost", "absent")].iter().for_each(|object| assert_eq!(site.warnings(DRY_RUN, object), [""; 0]));
    };
    controller.process.signal(Signal::SIGSTOP);
    all_pass();
    controller.process.kill();
    all_pass();

    try_run(helm().args(["uninstall", "braid"]), "").unwrap();
    let left = API.kubectl(&["get", "validatingwebhookconfigurations,validatingadmissionpolicies", "-oname"]);
    all_pass();
    install(&json!({}));
    assert_eq!(left, "");
}

#[test]
fn a_replica_that_does_not_lead_serves_renews_its_certificate_and_restores_a_wiped_bundle() {
    let site = Site::new("replicas");
    let leader = site.controller_with(9700, &["--admission-address=127.0.0.1:9701"]);
    ["leader", "admission_registered"].iter().for_each(|metric| leader.wait_for_metric(metric, 1));
    let follower = site.controller_with(9634, &["--admission-certificate-seconds=6"]);
    // Each new connection of curl's checks the certificate, where the API server might still use an old one.
    let cluster_ip = API.kubectl(&["get", "service", "-n", OWN, "braid-admission", "-o=jsonpath={.spec.clusterIP}"]);
    let is_trusted = |address: &str| {
        API.host().write("/run/bundle.pem", BASE64.decode(text(&client_config()["caBundle"])).unwrap());
        let curl =
            format!("curl -s --cacert /run/bundle.pem --connect-to ::{address} https://braid-admission.{OWN}.svc");
        API.host().try_sh(&curl).is_ok()
    };
    let both_are_trusted = || is_trusted("127.0.0.1:9701") && is_trusted(&format!("{cluster_ip}:443"));
    wait_until("two renewals", || follower.process.log().matches("renewed the certificate").count() >= 2);
    wait_until("both to be trusted after the first certificate has expired", both_are_trusted);
    site.wait_for_webhook();
    assert_eq!(follower.metric("leader"), 0);

    let mut wiped = API.must("GET", CONFIGURATION, None)["webhooks"].take();
    for webhook in wiped.as_array_mut().unwrap() {
        webhook["clientConfig"] = json!({"service": {"namespace": OWN, "name": "braid-admission"}});
    }
    API.must("PATCH", CONFIGURATION, Some(&json!({"webhooks": wiped})));
    wait_until("both to be trusted again", both_are_trusted);
    site.wait_for_webhook();
    [leader, follower].into_iter().for_each(Controller::stop);
}

#[test]
fn a_port_that_is_taken_stops_only_admission() {
    let site = Site::new("taken");
    let controller = site.controller_with(9634, &["--admission-address=127.0.0.1:9634"]);
    controller.process.wait_for_log("cannot serve admission on 127.0.0.1:9634");
    controller.wait_for_metric("leader", 1);
    controller.stop();
}

#[test]
fn the_controllers_account_can_change_no_webhooks_rules_or_address() {
    let _site = Site::new("narrowed");
    let token = API.kubectl(&["create", "token", "--namespace", OWN, ACCOUNT]);
    // kubectl would read the object first, which the account may not.
    let change = |field: &str, value: Value| {
        let mut curl = API.host().command("curl");
        curl.args(["-s", "--fail-with-body", "-XPATCH", "-HContent-Type: application/json-patch+json", "-d@-"]);
        curl.args(["--oauth2-bearer", token.trim(), "--cacert"]).arg(API.ca_file());
        let operation = json!([{"op": "add", "path": format!("/webhooks/1/{field}"), "value": value}]);
        try_run(curl.arg(format!("{}{CONFIGURATION}?dryRun=All", ApiServer::URL)), &operation.to_string())
    };
    for (field, value) in [
        ("rules/0/resources", json!(["configmaps"])),
        ("failurePolicy", json!("Fail")),
        ("matchConditions", json!([])),
        ("clientConfig/service/namespace", json!("default")),
    ] {
        let refusal = wait_for("the policy", || change(field, value.clone()).err());
        assert!(refusal.contains("may change only each webhook's caBundle and path"), "{refusal}");
    }
    change("clientConfig/caBundle", json!("YQ==")).unwrap();
}
