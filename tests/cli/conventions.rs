//! What users of kubectl expect of any of its commands.

use std::path::Path;

use braid_testkit::{ApiServer, braid, braid_dir, tool};
use serde_json::{Value, json};

use crate::output::Output;

#[test]
fn it_follows_kubectls_conventions() {
    let api = ApiServer::start();
    api.create_network("default", "slip", &json!({"type": "macvlan", "mastr": "eth1"}));
    api.create_network("kube-public", "fine", &json!({"type": "macvlan", "master": "eth1"}));
    api.create_pod("default", "web", "node1", &json!({"k8s.v1.cni.cncf.io/networks": "fine"}));
    let folder = tempfile::tempdir().unwrap();
    namespaces_and_formats(&api);
    kubeconfigs(&api, folder.path());
    terminals(&api);
    completion(&api, folder.path());
    a_tenants_rights(&api);
    kubectls_flags(&api);
    crate::status::follows_the_cluster(&api);

    api.kubectl(&["delete", "crd", "--all"]);
    Output::from_server(&api, "pools").exits(0).says("No network has a Whereabouts range.");
    Output::from_server(&api, "doctor").exits(1).says("no DaemonSet runs the Multus daemon");
    api.stop();
    for command in ["status", "check lan", "lint", "pools", "who 10.0.0.1", "pod web", "doctor", "release 10.0.0.1"] {
        let output = Output::from_server(&api, command).exits(2).says("error: the API server is unreachable");
        assert_eq!((output.out.as_str(), output.err.lines().count()), ("", 1), "{command}");
    }
    let client = format!("Client: {}", env!("CARGO_PKG_VERSION"));
    Output::from_server(&api, "version").exits(2).says(&client).says("error: the API server is unreachable");
    Output::from_server(&api, "version --client").exits(0).says(&client);
}

fn shell(api: &ApiServer, script: &str) -> Output {
    let mut shell = api.host().command("sh");
    let tools = tool("kubectl").with_file_name("");
    shell.env("PATH", format!("{}:{}:/usr/bin:/bin", braid_dir().display(), tools.display()));
    Output::of(shell.env("KUBECONFIG", api.kubeconfig()).args(["-c", script]), b"")
}

fn namespaces_and_formats(api: &ApiServer) {
    let run = |arguments: &str| Output::from_server(api, arguments);
    run("lint").exits(0).says("No findings in 0 networks and 0 pods.");
    run("lint -n kube-public").exits(0).says("No findings in 1 network");
    run("-n default lint").exits(1).says(r#"network default/fine does not exist; did you mean "kube-public/fine"?"#);
    let report = run("lint -A -o json").exits(1).json();
    let slip = r#"key "mastr" is ignored; did you mean "master"?"#;
    assert_eq!(
        report["findings"][0],
        json!({"severity": "warning", "object": "network default/slip", "message": slip})
    );
    assert_eq!(serde_saphyr::from_str::<Value>(&run("lint -A -oyaml").out).unwrap(), report);

    run("pod web").exits(1).says("error: there is no pod web in namespace kube-system; try -n or -A");
    run("pod pod/web -A").exits(1).says("default/fine yes Waiting <none> <none>");
    run("pod ../web").exits(2).says("its namespace with -n");
    run("who 10.0.0").exits(2).says("expected an address");
    run("pools -o xml").exits(2).says("possible values: json, yaml, wide");
}

fn kubeconfigs(api: &ApiServer, folder: &Path) {
    let more = json!({"contexts": [{"name": "apps", "context": {"cluster": "test", "user": "client"}}]});
    std::fs::write(folder.join("more"), more.to_string()).unwrap();
    std::fs::write(folder.join("broken"), "users: [{user: {token: hush}}\n").unwrap();
    let (at, own) = (folder.display(), api.kubeconfig().display().to_string());
    shell(api, &format!("KUBECONFIG={own}:{at}/absent:{at}/more kubectl braid --context apps lint"))
        .exits(1)
        .says("slip");
    shell(api, &format!("KUBECONFIG={at}/broken kubectl-braid lint --kubeconfig {own}")).exits(0);
    shell(api, "kubectl braid lint --context nope").exits(2).says(r#"no context "nope"; it has [test]"#);
    let broken = shell(api, &format!("kubectl-braid lint --kubeconfig {at}/broken")).exits(2);
    assert!(!broken.says("broken is not a valid kubeconfig").err.contains("hush"));
}

fn terminals(api: &ApiServer) {
    let has_colour = |script: &str| shell(api, script).exits(1).says("mastr").out.contains('\u{1b}');
    let on_terminal = "TERM=xterm script -qec 'kubectl-braid lint -A' /dev/null";
    assert!(has_colour(on_terminal));
    assert!(!has_colour(&format!("NO_COLOR=1 {on_terminal}")));
    assert!(!has_colour("TERM=xterm kubectl-braid lint -A"));
    assert_eq!(shell(api, "kubectl-braid lint -A | true").err, "");
}

fn completion(api: &ApiServer, folder: &Path) {
    std::os::unix::fs::symlink(braid("kubectl-braid"), folder.join("kubectl_complete-braid")).unwrap();
    for (words, expected) in [
        ("do", "doctor"),
        ("release --d", "--dry-run"),
        ("pools -o y", "yaml"),
        ("lint -n kube-p", "kube-public"),
        ("lint --context ''", "test"),
        ("pod -n default ''", "web"),
        ("check -nkube-public --insecure-skip-tls-verify ''", "fine"),
        ("who -n kube-public ''", "fine"),
        ("status --user ''", "client"),
    ] {
        let offered = shell(api, &format!("PATH=$PATH:{} kubectl __completeNoDesc braid {words}", folder.display()));
        assert_eq!(offered.out, format!("{expected}\n:4\n"), "{words}");
    }
    shell(api, "kubectl-braid completion bash | bash -c '. /dev/stdin; complete -p kubectl-braid'").exits(0);
}

fn a_tenants_rights(api: &ApiServer) {
    let resources = "--resource=pods,network-attachment-definitions.k8s.cni.cncf.io";
    api.kubectl(&["create", "serviceaccount", "tenant"]);
    api.kubectl(&["create", "role", "tenant", "--verb=list", resources]);
    api.kubectl(&["create", "rolebinding", "tenant", "--role=tenant", "--serviceaccount=default:tenant"]);
    let kubeconfig = api.kubeconfig_with("tenant", api.kubectl(&["create", "token", "tenant"]).trim());
    let run = |command: &str| {
        Output::from_server(api, &format!("{command} -n default --kubeconfig {}", kubeconfig.display()))
    };
    braid_testkit::wait_until("the tenant's rights", || run("lint").status == 1);
    run("lint").says("2 findings in 1 network and 1 pod.");
    run("pod web").exits(1).says("default/fine yes Waiting").says("warning: events is forbidden");
    run("doctor").exits(2).says("this command must read the whole cluster, and you may not. Within one namespace");
    run("version").exits(0).says("Kubernetes: v1.").says("the components' versions are left out");
    run("status")
        .exits(1)
        .says("Not shown: components, storage, ranges, rollback")
        .says("default/slip macvlan <none> 0 0")
        .says("error: network default/fine is lacking in web");
}

/// The tenant may list pods in `default`, and nothing elsewhere.
fn kubectls_flags(api: &ApiServer) {
    let run = |arguments: &str| Output::from_server(api, arguments);
    api.kubectl(&["create", "rolebinding", "team", "--role=tenant", "--group=team"]);
    braid_testkit::wait_until("the group's rights", || {
        run("lint -n default --as ann --as-group a --as-group team").status == 1
    });
    run("lint -n default --as ann --as-uid 7").exits(2).says(r#"User "ann" cannot list"#);
    run("lint --as-group team").exits(2).says("pass --as too");
    run("lint --token wrong").exits(2).says("unauthorized");
    run("lint --user nobody").exits(2).says(r#"no user "nobody"; it has [client]"#);
    run("lint --tls-server-name other.test").exits(2).says("certificate");
    run("lint --tls-server-name other.test --insecure-skip-tls-verify").exits(0);

    let server = api.kubectl(&["config", "view", "-o", "jsonpath={.clusters[0].cluster.server}"]);
    let (authority, token) = (api.ca_file(), ApiServer::TOKEN);
    let flags = format!("-s {server} --token {token} --certificate-authority {}", authority.display());
    shell(api, &format!("KUBECONFIG=/absent kubectl braid lint {flags}")).exits(1).says("mastr");

    let silent = api.host().enter(|| std::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let output = run(&format!("pools --server {} --request-timeout 300ms", silent.local_addr().unwrap()));
    output.exits(2).says("did not answer within --request-timeout=300ms");
}
