//! The release files. Where the executables do not matter, small scripts stand in for them.

use std::path::Path;
use std::process::Command;

use braid_testkit::{items, text};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::project::{self, VERSION, shell, try_shell};
use crate::render::{Rendered, each_mode, everything, render};

const IMAGES: [&str; 3] = ["cni-plugins", "multus", "whereabouts"];

fn try_make_dist(dist: &Path, executables: &Path, variables: &str) -> Result<String, String> {
    let (dist, executables) = (dist.display(), executables.display());
    try_shell(&format!("make dist DIST={dist} EXECUTABLES={executables} {variables}"), "")
}

pub fn make_dist(dist: &Path, executables: &Path, variables: &str) {
    try_make_dist(dist, executables, variables).unwrap_or_else(|error| panic!("{error}"));
}

fn stand_ins() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    shell(&format!(
        "for name in kubectl-braid braid cni-plugins; do install <(echo $name) {}/$name; done",
        dir.path().display()
    ));
    dir
}

pub fn small_dist(variables: &str) -> TempDir {
    let dist = tempfile::tempdir().unwrap();
    make_dist(dist.path(), stand_ins().path(), variables);
    dist
}

/// The image's configuration, as skopeo reads it.
fn inspect(archive: &Path) -> Value {
    serde_json::from_str(&shell(&format!("skopeo inspect --config oci-archive:{}", archive.display()))).unwrap()
}

fn files_in(archive: &Path) -> Vec<String> {
    let archive = archive.display();
    let listing = shell(&format!(
        "for layer in $(tar -xOf {archive} manifest.json | jq -r '.[0].Layers[]'); do tar -xOf {archive} $layer | gzip -df | tar -t; done"
    ));
    listing.lines().map(|line| line.trim_start_matches('.').to_owned()).collect()
}

#[test]
fn two_builds_give_the_same_bytes() {
    let sums = [0, 1].map(|_| {
        let dist = small_dist("SOURCE_DATE_EPOCH=1700000000 REVISION=0123abc");
        shell(&format!("cd {}; sha256sum --quiet --check SHA256SUMS; cat SHA256SUMS", dist.path().display()))
    });
    assert_eq!(sums[0], sums[1]);
    assert_eq!(
        sums[0].lines().count(),
        12 + project::path("charts/braid/files/crds").read_dir().unwrap().count(),
        "{}",
        sums[0]
    );
}

#[test]
fn the_release_has_the_crds_and_every_page_example_and_chart_file_that_its_manual_links_to() {
    let dist = small_dist("");
    let links = shell(&format!("cd {}; grep -oE '\\]\\([^)#:]+[)#]' README.md docs/*.md", dist.path().display()));
    assert!(links.lines().count() > 50, "{links}");
    for (page, link) in links.lines().filter_map(|line| line.trim_end_matches([')', '#']).split_once(":](")) {
        // Those are for whoever works on the source.
        let is_source = ["../scripts/", "../tests/"].iter().any(|folder| link.starts_with(folder));
        assert!(is_source || dist.path().join(page).with_file_name(link).exists(), "{page} links to {link}");
    }
    let crds = shell(&format!("cat {}/crds/*", dist.path().display()));
    assert!(crds.contains("name: network-attachment-definitions.k8s.cni.cncf.io"));
    let readme = shell(&format!("helm show readme {}/braid-{VERSION}.tgz", dist.path().display()));
    assert!(readme.contains(&format!("helm install braid braid-{VERSION}.tgz")), "{readme}");
}

#[test]
fn executables_that_are_already_in_place_stay() {
    let dist = tempfile::tempdir().unwrap();
    let (path, built) = (dist.path().display(), stand_ins());
    shell(&format!("make build DIST={path} EXECUTABLES={}", built.path().display()));
    shell(&format!("make build DIST={path} EXECUTABLES={path}/bin/"));
    assert_eq!(std::fs::read_to_string(dist.path().join("bin/multus-shim")).unwrap(), "braid\n");
}

/// The digests of the image's layers, lowest first.
fn layers(dist: &Path, image: &str) -> Vec<Value> {
    items(&inspect(&dist.join(format!("images/{image}.tar")))["rootfs"]["diff_ids"]).cloned().collect()
}

/// Unpacks the image, and reads a file in it.
fn read_in(dist: &Path, image: &str, path: &str) -> String {
    let root = tempfile::tempdir().unwrap();
    let (root, archive) = (root.path().display(), format!("{}/images/{image}.tar", dist.display()));
    shell(&format!(
        "for layer in $(tar -xOf {archive} manifest.json | jq -r '.[0].Layers[]'); do tar -xOf {archive} $layer | tar -xzC {root}; done
        cat {root}{path}"
    ))
}

#[test]
fn the_images_stand_on_one_layer_that_has_the_shared_executable() {
    let dist = small_dist("");
    let [plugins, multus, whereabouts] = IMAGES.map(|image| layers(dist.path(), image));
    assert_eq!([&plugins[0], &whereabouts[0]], [&multus[0]; 2]);
    for (image, path, executable) in [
        ("multus", "/usr/src/multus-cni/bin/multus-daemon", "braid\n"),
        ("whereabouts", "/braid-controller", "braid\n"),
        ("cni-plugins", "/opt/cni/bin/dhcp", "braid\n"),
        ("cni-plugins", "/install-cnis", "cni-plugins\n"),
    ] {
        assert_eq!(read_in(dist.path(), image, path), executable, "{path}");
        let sbom = read_in(dist.path(), image, "/usr/share/braid/sbom.cdx.json");
        assert!(["multus", "dhcp", "reconciler"].iter().all(|part| sbom.contains(&format!("cargo/braid-{part}@"))));
        assert_eq!(sbom.contains("cargo/braid-cni-plugins@"), image == "cni-plugins");
        let licenses = read_in(dist.path(), image, "/usr/share/braid/THIRD-PARTY-LICENSES");
        assert!(licenses.contains(" tokio@") && licenses.contains("Copyright (c) Tokio Contributors"));
        assert!(!licenses.contains(" proptest@"), "only the tests link it");
    }
}

#[test]
fn the_separate_executables_of_the_first_release_can_still_be_packaged() {
    let (dist, built) = (tempfile::tempdir().unwrap(), stand_ins());
    let folder = built.path().display();
    shell(&format!("cd {folder}; rm braid; for name in multus dhcp; do install <(echo $name) $name; done"));
    let error = try_make_dist(dist.path(), built.path(), "").unwrap_err();
    assert!(error.contains(&format!("{folder}/braid is missing")), "{error}");
    shell(&format!("install <(echo whereabouts) {folder}/whereabouts"));
    make_dist(dist.path(), built.path(), "");
    assert_eq!(read_in(dist.path(), "multus", "/thin_entrypoint"), "multus\n");
    assert_eq!(read_in(dist.path(), "whereabouts", "/ip-control-loop"), "whereabouts\n");
    assert_eq!(read_in(dist.path(), "cni-plugins", "/opt/cni/bin/dhcp"), "dhcp\n");
}

#[test]
fn a_renamed_copy_is_the_plugin_that_its_name_mentions_or_else_thin_multus() {
    use std::os::unix::process::CommandExt;
    let run = |name: &str, arguments: &[&str]| {
        braid_testkit::try_run(Command::new(braid_testkit::braid("multus")).arg0(name).args(arguments), "").unwrap()
    };
    for (name, plugin) in [("whereabouts-v2", "whereabouts"), ("/opt/multus/my-dhcp", "dhcp"), ("meta", "meta")] {
        assert_eq!(run(name, &["--version"]), format!("{plugin} (Braid) {VERSION}\n"));
    }
    assert!(run("dhcp.new", &["daemon", "--help"]).contains("socketpath"));
}

#[test]
fn each_image_has_labels_an_sbom_no_shell_and_every_command_that_the_chart_runs_in_it() {
    let dist = small_dist("");
    let rendered = each_mode(&json!({}));
    let mut checked = 0;
    for image in IMAGES {
        let archive = dist.path().join(format!("images/{image}.tar"));
        let labels = &inspect(&archive)["config"]["Labels"];
        assert_eq!(labels["org.opencontainers.image.version"], VERSION);
        assert_eq!(labels["org.opencontainers.image.licenses"], "Apache-2.0");

        let files = files_in(&archive);
        assert!(!files.iter().any(|file| file.ends_with("/sh")), "{files:?}");
        assert!(files.contains(&"/usr/share/braid/sbom.cdx.json".to_owned()));
        let sbom: Value = serde_json::from_slice(&std::fs::read(archive.with_extension("cdx.json")).unwrap()).unwrap();
        assert!(items(&sbom["components"]).any(|part| text(&part["purl"]).starts_with("pkg:cargo/serde_json@")));
        assert!(!items(&sbom["components"]).any(|part| part["name"] == "proptest"));
        assert!(
            items(&sbom["components"]).any(|part| part["name"] == "glibc" && text(&part["version"]).starts_with("2."))
        );

        let name = shell(&format!("tar -xOf {} manifest.json | jq -j '.[0].RepoTags[0]'", archive.display()));
        for container in rendered.iter().flat_map(Rendered::containers).filter(|container| container["image"] == name) {
            assert!(files.iter().any(|file| container["command"][0] == *file), "{container}");
            checked += 1;
        }
    }
    assert_eq!(checked, rendered.iter().flat_map(Rendered::containers).count());
}

#[test]
fn every_executable_answers_to_each_of_its_names_outside_the_checkout() {
    let dist = tempfile::tempdir().unwrap();
    let (dist, executables) = (dist.path().display(), braid_testkit::built());
    shell(&format!("make build DIST={dist} EXECUTABLES={}", executables.display()));
    let answers = shell(&format!("cd {dist}/bin; for name in *; do echo $name $(./$name --version 2>&1); done"));
    assert!(answers.lines().count() > 30, "{answers}");
    for line in answers.lines() {
        assert!(line.ends_with(&format!("(Braid) {VERSION}")), "{line}");
    }
}

#[test]
fn a_program_that_another_releases_chart_starts_says_so_first_even_if_it_cannot_read_the_flags() {
    let rendered = [true, false].map(|thick| render(&everything(&json!({"thickPlugin": {"enabled": thick}}))));
    for container in rendered.iter().flat_map(Rendered::containers) {
        assert!(items(&container["env"]).any(|variable| variable["name"] == "BRAID_CHART_VERSION"), "{container}");
        let mut words = items(&container["command"]).map(text);
        let mut program = Command::new(braid_testkit::braid(words.next().unwrap().rsplit('/').next().unwrap()));
        program.args(words).arg("--from-the-future").env("BRAID_CHART_VERSION", "99.0.0");
        let error = braid_testkit::try_run(&mut program, "").unwrap_err();
        let expected = format!("this image is Braid {VERSION} but the chart is for 99.0.0");
        assert!(error.lines().next().unwrap().contains(&expected), "{program:?}: {error}");
    }
}

#[test]
fn images_can_stand_on_another_base_of_the_same_architecture() {
    let work = tempfile::tempdir().unwrap();
    let dir = work.path().display();
    shell(&format!("mkdir {dir}/empty; tests/lab/lab.sh build-image lab.test/base:1 {dir}/empty {dir}/base.tar"));
    let dist = small_dist(&format!("BASE={dir}/base.tar"));
    let archive = dist.path().join("images/multus.tar");
    let config = inspect(&archive);
    assert_eq!(items(&config["rootfs"]["diff_ids"]).count(), 3);
    assert_eq!(config["config"]["Env"], json!(["PATH=/bin:/usr/bin"]));
    assert!(config["config"]["Cmd"].is_null(), "the base's command would become our arguments");
    let files = files_in(&archive);
    assert!(["/bin/sh", "/thin_entrypoint"].iter().all(|file| files.contains(&(*file).to_owned())));

    let other = if config["architecture"] == "amd64" { "arm64" } else { "amd64" };
    let error =
        try_make_dist(dist.path(), stand_ins().path(), &format!("BASE={dir}/base.tar ARCH={other}")).unwrap_err();
    assert!(error.contains(&format!("the base image is not for {other}")), "{error}");
}

/// Runs a script after `make push` to a registry on loopback.
fn after_push(dist: &Path, script: &str) -> String {
    let dir = dist.display();
    let config = json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": format!("{dir}/registry")}}, "http": {"addr": "127.0.0.1:5000"}});
    std::fs::write(dist.join("registry.yml"), config.to_string()).unwrap();
    let script = format!(
        "ip link set lo up
        docker-registry serve {dir}/registry.yml &>/dev/null &
        curl --noproxy '*' -s --retry 100 --retry-connrefused --retry-delay 1 127.0.0.1:5000/v2/ >/dev/null
        make -s push DIST={dir} REGISTRY=127.0.0.1:5000 SKOPEO_ARGS=--dest-tls-verify=false
        {script}"
    );
    try_shell("unshare --net --pid --kill-child bash -e", &script).unwrap_or_else(|error| panic!("{error}"))
}

#[test]
fn one_command_pushes_the_images_under_the_names_that_the_chart_then_uses() {
    let rendered = render(&everything(&json!({"global": {"systemDefaultRegistry": "127.0.0.1:5000"}})));
    let images: Vec<_> = rendered.containers().map(|container| text(&container["image"])).collect();
    let script = format!(
        "for image in {}; do skopeo inspect --tls-verify=false --format '{{{{.Os}}}}' docker://$image; done",
        images.join(" ")
    );
    assert_eq!(after_push(small_dist("").path(), &script), "linux\n".repeat(images.len()));
}

/// Each stand-in holds its architecture and `words`.
fn stand_ins_for_both_architectures(words: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    shell(&format!(
        "for file in {}/{{amd64,arm64}}/{{kubectl-braid,braid,cni-plugins}}; do
            install -D <(echo $(basename $(dirname $file)) {words}) $file
        done",
        dir.path().display()
    ));
    dir
}

#[test]
fn a_fips_build_for_two_architectures_is_pushed_as_one_index_under_the_tag_of_its_own_chart() {
    let dist = tempfile::tempdir().unwrap();
    let dir = dist.path().display();
    make_dist(dist.path(), stand_ins_for_both_architectures("AWS-LC FIPS").path(), "FIPS=1 ARCH='amd64 arm64'");
    let script = format!(
        "image=$(helm template {dir}/braid-{VERSION}-fips.tgz --set imageRegistry=127.0.0.1:5000 | grep -om1 '127.*/multus:[^\"]*')
        echo $image
        for arch in amd64 arm64; do
            skopeo --override-arch $arch copy --quiet --src-tls-verify=false docker://$image dir:{dir}/$arch
            tar -xzOf {dir}/$arch/$(jq -r '.layers[0].digest[7:]' {dir}/$arch/manifest.json)
        done"
    );
    assert_eq!(
        after_push(dist.path(), &script),
        format!("127.0.0.1:5000/braid/multus:{VERSION}-fips\namd64 AWS-LC FIPS\narm64 AWS-LC FIPS\n")
    );
    for sbom in ["kubectl-braid", "images/multus", "images/whereabouts", "images/cni-plugins"] {
        let sbom = std::fs::read_to_string(dist.path().join(format!("{sbom}.cdx.json"))).unwrap();
        // Another minor version is another module, with a certificate of its own or none: see docs/fips.md.
        assert!(sbom.contains("cargo/aws-lc-fips-sys@0.14.") && !sbom.contains("cargo/ring@"), "{sbom}");
    }
}

#[test]
fn executables_of_another_kind_than_was_asked_for_are_not_packaged() {
    let (dist, fips) = (tempfile::tempdir().unwrap(), stand_ins_for_both_architectures("AWS-LC FIPS"));
    let other = if cfg!(target_arch = "aarch64") { "ARCH=amd64" } else { "ARCH=arm64" };
    for (executables, variables, expected) in [
        (braid_testkit::built(), other, "braid is not for a"),
        (fips.path().join("amd64"), "", "braid is a FIPS build"),
        (fips.path().join("amd64"), "FIPS=yes", "it must be 1 or 0"),
        (fips.path().to_owned(), "FIPS=1 ARCH='amd64 s390x'", "ARCH is s390x"),
        (fips.path().to_owned(), "FIPS=1 ARCH='amd64 amd64'", "names amd64 twice"),
        (braid_testkit::built(), "FIPS=1", "braid is not a FIPS build"),
    ] {
        let error = try_make_dist(dist.path(), &executables, variables).unwrap_err();
        assert!(error.contains(expected), "{variables}: {error}");
    }
    assert_eq!(dist.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_fips_chart_cannot_start_a_plain_image() {
    let run = |name| {
        let mut program = Command::new(braid_testkit::braid(name));
        braid_testkit::try_run(program.arg("--version").env("BRAID_CHART_VERSION", format!("{VERSION}-fips")), "")
    };
    for name in ["multus-daemon", "install_multus", "ip-control-loop", "braid-controller", "dhcp"] {
        assert!(run(name).unwrap_err().contains("this image is not a FIPS build"), "{name}");
    }
    run("install-cnis").expect("it has no TLS, and is the same in both builds");
}

#[test]
fn a_release_comes_from_a_clean_commit_whose_versions_agree_and_has_a_checksum_for_each_file() {
    let (work, built) = (tempfile::tempdir().unwrap(), stand_ins_for_both_architectures(""));
    let (copy, built) = (work.path().display(), built.path().display());
    let git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false";
    shell(&format!(
        "git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -c | tar -xC {copy}
        cd {copy}; printf '# Changes\\n## {VERSION}\\n[New](docs/multus.md#repair).\\n## 0.0.1\\nOld.\\n' >CHANGELOG.md
        git init -q; git add .; {git} commit -qm first; git branch good"
    ));
    let release = |change: &str| {
        let script = format!("cd {copy}; git reset -q --hard good; git clean -qf; {change}");
        try_shell(&format!("{script}; make -s release DIST={copy}/dist EXECUTABLES={built}"), "")
    };
    let commit = |edit: &str| format!("{edit}; {git} commit -qam edit");
    for (change, expected) in [
        ("touch stray".to_owned(), "?? stray"),
        (commit("sed -i 's/^appVersion: .*/appVersion: 9.9.9/' charts/braid/Chart.yaml"), "appVersion is 9.9.9"),
        (commit("sed -i 2d CHANGELOG.md"), "CHANGELOG.md begins with 0.0.1"),
        (commit("sed -i 3d CHANGELOG.md"), "CHANGELOG.md says nothing"),
        (commit(&format!("git tag v{VERSION}; echo >>README.md")), "the tag of another commit"),
    ] {
        let error = release(&change).unwrap_err();
        assert!(error.contains(expected), "{change}: {error}");
    }
    assert!(!work.path().join("dist").exists());

    release("true").unwrap();
    let in_release = |script: &str| shell(&format!("cd {copy}/dist/release-{VERSION}; export LC_ALL=C; {script}"));
    assert_eq!(in_release("sha256sum --check SHA256SUMS | cut -d: -f1"), in_release("ls | grep -v SHA256SUMS"));
    assert_eq!(in_release("cat kubectl-braid-*-linux-*"), "amd64\narm64\n");
    assert_eq!(in_release("cat *-notes.md"), format!("## {VERSION}\nNew.\n"));
    assert!(in_release("cat *-third-party-licenses.txt").contains(" clap_complete@"));
    assert_eq!(in_release("cat *-notes.md"), format!("## {VERSION}\nNew.\n"));
    assert!(in_release("cat kubectl-braid-*.cdx.json").contains("cargo/clap_complete@"));
    assert_eq!(
        in_release("ls ..; tar -xzOf *-dist.tar.gz --wildcards '*/bin/arm64/kubectl-braid'"),
        format!("release-{VERSION}\narm64\n")
    );
}

#[test]
fn the_helmchart_manifests_carry_the_chart_and_never_uninstall_it() {
    let dist = small_dist("");
    let chart = std::fs::read(dist.path().join(format!("braid-{VERSION}.tgz"))).unwrap();
    for (distribution, name, conf_dir) in
        [("rke2", "rke2-multus", "/etc/cni/net.d"), ("k3s", "multus", "/var/lib/rancher/k3s/agent/etc/cni/net.d")]
    {
        let manifest =
            project::yaml(&std::fs::read_to_string(dist.path().join(distribution).join("braid.yaml")).unwrap());
        let spec = &manifest["spec"];
        assert_eq!([&manifest["metadata"]["name"], &spec["failurePolicy"]], [name, "abort"]);
        let content = base64::Engine::decode(&base64::engine::general_purpose::STANDARD, text(&spec["chartContent"]));
        assert_eq!(content.unwrap(), chart);
        let template = format!("helm template {name} {}/braid-{VERSION}.tgz -f -", dist.path().display());
        assert!(try_shell(&template, text(&spec["valuesContent"])).unwrap().contains(&format!("path: \"{conf_dir}\"")));
    }
}
