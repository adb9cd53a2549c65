//! Where the executables under test, their peers and the tools are.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Each line is an image, a binary that cargo builds with those that it has replaced, and the paths that it has there.
const IMAGE_CONTENTS: &str = include_str!("../../../images/contents");

/// The checkout's root.
pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("the kit is in tests/kit")
}

/// The folder of Braid's binaries: `BRAID_EXECUTABLES`, or else where cargo built them. The tests do not build them.
pub fn built() -> PathBuf {
    if let Some(chosen) = std::env::var_os("BRAID_EXECUTABLES") {
        return chosen.into();
    }
    let own = std::env::current_exe().expect("the test's own path");
    own.ancestors().skip(1).find(|dir| !dir.ends_with("deps")).expect("a target folder").to_owned()
}

/// A folder with a link for each of Braid's executables, fit to be a `CNI_PATH`.
pub fn braid_dir() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    DIR.get_or_init(|| {
        let dir = built().join("by-name");
        std::fs::create_dir_all(&dir).expect("a folder for the links");
        for (binary, name) in names() {
            // An earlier build may have left a link to another binary, and other suites may be using the folder.
            let (target, link) = (Path::new("..").join(binary), dir.join(name));
            if std::fs::read_link(&link).ok().as_ref() != Some(&target) {
                let aside = built().join(format!(".by-name-{}", std::process::id()));
                let linked = std::os::unix::fs::symlink(target, &aside).and_then(|()| std::fs::rename(&aside, link));
                linked.unwrap_or_else(|error| panic!("cannot link {name}: {error}"));
            }
        }
        dir
    })
}

/// Each binary, with each name that it answers to.
fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let in_images = IMAGE_CONTENTS.lines().filter(|line| !line.starts_with('#')).flat_map(|line| {
        let mut words = line.split_whitespace().skip(1);
        let mut choices = words.next().unwrap_or_default().split('|');
        let current = choices.clone().next().unwrap_or_default();
        let binary = choices.find(|binary| built().join(binary).exists()).unwrap_or(current);
        words.filter_map(move |path| Some((binary, path.rsplit_once('/')?.1)))
    });
    in_images.chain([("kubectl-braid", "kubectl-braid")])
}

/// One of Braid's executables, by the name that users know.
pub fn braid(name: &str) -> PathBuf {
    let path = braid_dir().join(name);
    assert!(path.exists(), "{name} is not built; run cargo build --workspace");
    path
}

/// The folder of the Go reference plugins: `BRAID_GO_PLUGINS`, or else the ones that set-up installed.
pub fn go_plugins_dir() -> PathBuf {
    if let Some(chosen) = std::env::var_os("BRAID_GO_PLUGINS") {
        return chosen.into();
    }
    [cache().join("conda/lib/cni"), cache().join("cni"), "/usr/lib/cni".into()]
        .into_iter()
        .find(|dir| dir.join("bridge").exists())
        .expect("the Go reference plugins are not installed; run make setup")
}

/// A tool, from what set-up installed or else from `PATH`.
pub fn tool(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    [cache().join("conda/bin"), cache().join("bin")]
        .into_iter()
        .chain(std::env::split_paths(&path))
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|dir| dir.join(name))
        .find(|candidate| candidate.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run make setup"))
}

/// The folder into which set-up unpacked a package that must not be installed.
pub fn unpacked(name: &str) -> PathBuf {
    let folder = cache().join("unpacked").join(name);
    assert!(folder.is_dir(), "{name} is not unpacked; run make setup");
    folder
}

fn cache() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").expect("HOME is set")).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("braid")
}
