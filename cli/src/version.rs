//! `version`: the releases of this command, of the cluster's components and of Kubernetes.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use braid_host::program::{FIPS_MODULE, VERSION, version_line};
use serde::Serialize;

use crate::components;
use crate::error::{Result, permitted};
use crate::output::{Page, Report, Severity, plain, remark};
use crate::session::Session;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VersionReport {
    client_version: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    fips_module: Option<&'static String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kubernetes_version: Option<String>,
    /// Absent if they may not be seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    components: Option<Vec<Row>>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    image: String,
    /// How many pods run each.
    versions: BTreeMap<String, usize>,
    #[serde(skip)]
    in_words: String,
}

/// The answer to `--version`, less the name that clap puts first.
pub(crate) fn after_name() -> &'static str {
    static LINE: LazyLock<String> = LazyLock::new(|| version_line(""));
    LINE.trim_start()
}

pub(crate) fn of_client() -> VersionReport {
    VersionReport {
        client_version: VERSION,
        fips_module: FIPS_MODULE.get(),
        kubernetes_version: None,
        components: None,
    }
}

pub(crate) async fn run(session: &Session) -> Result<VersionReport> {
    let server = session.request("read the server's version", session.client.apiserver_version()).await?;
    let components = permitted(components::load(session).await)?;
    if components.is_none() {
        remark(
            Severity::Warning,
            "you may not list the cluster's DaemonSets, so the components' versions are left out",
        );
    }
    let row = |component: components::Component| Row {
        name: component.name,
        versions: component.releases(),
        in_words: component.releases_in_words(),
        image: component.image,
    };
    let components = components.map(|all| all.into_iter().map(row).collect());
    Ok(VersionReport { kubernetes_version: Some(server.git_version), components, ..of_client() })
}

impl Report for VersionReport {
    fn write(&self, page: &mut Page) {
        let mut fields = vec![("Client", plain(self.client_version))];
        fields.extend(self.fips_module.map(|module| ("FIPS module", plain(module))));
        for row in self.components.iter().flatten() {
            fields.push((
                row.name,
                plain(if page.wide { format!("{}   {}", row.in_words, row.image) } else { row.in_words.clone() }),
            ));
        }
        if self.components.as_ref().is_some_and(Vec::is_empty) {
            fields.push(("Components", plain("not installed")));
        }
        fields.push(("Kubernetes", plain(self.kubernetes_version.as_deref().unwrap_or_default())));
        page.fields(fields);
    }
}
