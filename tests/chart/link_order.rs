//! The linker of release builds, on a small program that stands in for `braid`.

use crate::project::{shell, try_shell};

const PROGRAM: &str = r#"
#[inline(never)]
fn show<T: std::fmt::Display>(value: T) { println!("{value}") }
fn main() { show(1_u8); show('a'); show(true) }
"#;

/// Links the program by that list, and gives its functions from the lowest address up.
fn functions(list: &[&str], variables: &str) -> Vec<String> {
    let project = tempfile::tempdir().unwrap();
    let folder = project.path().display();
    std::fs::write(project.path().join("braid.rs"), PROGRAM).unwrap();
    let script = format!(
        "install -D scripts/link-in-order.sh {folder}/scripts/link-in-order.sh
         cd {folder}; mkdir images; gzip >images/hot-functions.gz
         {variables} rustc braid.rs -Copt-level=s -Cstrip=symbols -Cextra-filename=-0f \
             -Ctarget-feature=+crt-static -Csymbol-mangling-version=v0 -Clinker=scripts/link-in-order.sh"
    );
    try_shell(&script, &(list.join("\n") + "\n")).unwrap();
    assert_eq!(shell(&format!("{folder}/braid-0f")), "1\na\ntrue\n");
    let listed = shell(&format!("nm --numeric-sort --demangle --format=just-symbols {folder}/braid-0f"));
    listed.lines().map(str::to_owned).collect()
}

#[test]
fn functions_are_linked_in_the_order_of_the_list_and_a_name_that_is_gone_is_passed_over() {
    let mut wanted = ["braid::show::<bool>", "malloc", "braid::show::<u8>", "braid::show::<char>"];
    for _ in 0..2 {
        let mut found = functions(&[&["braid::renamed"], &wanted[..]].concat(), "KEEP_SYMBOLS=1");
        found.retain(|name| wanted.contains(&name.as_str()));
        assert_eq!(found, wanted);
        wanted.reverse();
    }
}

#[test]
fn the_executable_is_stripped_unless_its_symbols_are_asked_for() {
    assert_eq!(functions(&["malloc"], ""), [""; 0]);
}
