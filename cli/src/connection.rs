//! kubectl's flags for reaching a cluster, and the client that they and the kubeconfig describe.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use kube::client::Body;
use kube::config::{AuthInfo, Cluster, Context, KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::config::{NamedAuthInfo, NamedCluster, NamedContext};
use kube::{Client, Config};

use crate::error::{Error, Result};
use crate::output::listed;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "Options as in kubectl")]
pub(crate) struct Connection {
    /// The kubeconfig to use, in place of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The user or service account to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// The UID to impersonate
    #[arg(long, global = true, value_name = "UID")]
    as_uid: Option<String>,
    /// How long to wait for each request, such as 5s or 2m; 0 keeps the usual limits
    #[arg(long, global = true, value_name = "DURATION", value_parser = crate::options::duration)]
    request_timeout: Option<Duration>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    user: Option<String>,
    /// The API server's address
    #[arg(short, long, global = true, value_name = "URL", hide_short_help = true)]
    server: Option<String>,
    /// A bearer token
    #[arg(long, global = true, value_name = "TOKEN", hide_short_help = true)]
    token: Option<String>,
    /// The certificate of the server's authority
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    certificate_authority: Option<PathBuf>,
    /// The client's certificate
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    client_certificate: Option<PathBuf>,
    /// The client's key
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    client_key: Option<PathBuf>,
    /// The name that the server's certificate must have
    #[arg(long, global = true, value_name = "NAME", hide_short_help = true)]
    tls_server_name: Option<String>,
    /// Do not verify the server's certificate
    #[arg(long, global = true, value_name = "BOOL", hide_short_help = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure_skip_tls_verify: Option<bool>,
}

impl Connection {
    /// Makes no request.
    pub(crate) async fn client(&self) -> Result<Client> {
        let mut config = match (self.kubeconfig()?, &self.server) {
            (None, None) => self.in_pod()?,
            (file, _) => {
                let chosen = self.choose(file.unwrap_or_default())?;
                Config::from_custom_kubeconfig(chosen, &KubeConfigOptions::default()).await.map_err(unusable)?
            }
        };
        self.identify(&mut config.auth_info)?;
        config.accept_invalid_certs = self.insecure_skip_tls_verify.unwrap_or(config.accept_invalid_certs);
        config.tls_server_name = self.tls_server_name.clone().or(config.tls_server_name);
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.default_retry = false;
        let client = Client::try_from(config).map(braid_cluster::with_limits).map_err(unusable)?;
        Ok(match self.request_timeout() {
            Some(timeout) => with_timeout(client, timeout),
            None => client,
        })
    }

    pub(crate) fn request_timeout(&self) -> Option<Duration> {
        self.request_timeout.filter(|timeout| !timeout.is_zero())
    }

    /// The flags with which another command reaches the same cluster as the same user. A token is never repeated.
    pub(crate) fn flags(&self) -> Vec<String> {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let given = [
            ("kubeconfig", path(&self.kubeconfig)),
            ("context", self.context.clone()),
            ("cluster", self.cluster.clone()),
            ("user", self.user.clone()),
            ("server", self.server.clone()),
            ("certificate-authority", path(&self.certificate_authority)),
            ("client-certificate", path(&self.client_certificate)),
            ("client-key", path(&self.client_key)),
            ("tls-server-name", self.tls_server_name.clone()),
            ("insecure-skip-tls-verify", self.insecure_skip_tls_verify.map(|skip| skip.to_string())),
            ("as", self.as_user.clone()),
            ("as-uid", self.as_uid.clone()),
        ];
        let groups = self.as_group.iter().map(|group| ("as-group", Some(group.clone())));
        given.into_iter().chain(groups).filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))).collect()
    }

    /// The merged files, if there are any. Only a file that the flag names has to exist.
    pub(crate) fn kubeconfig(&self) -> Result<Option<Kubeconfig>> {
        let paths: Vec<PathBuf> = match (&self.kubeconfig, std::env::var_os("KUBECONFIG")) {
            (Some(path), _) => vec![path.clone()],
            (None, Some(paths)) if !paths.is_empty() => std::env::split_paths(&paths).collect(),
            _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        let mut merged: Option<Kubeconfig> = None;
        for path in paths {
            merged = match Kubeconfig::read_from(&path).and_then(|file| merged.clone().unwrap_or_default().merge(file))
            {
                Ok(more) => Some(more),
                Err(KubeconfigError::ReadConfig(source, _)) => match (source.kind(), &self.kubeconfig) {
                    (ErrorKind::NotFound, None) => continue,
                    _ => return Err(Error::Read { path, source }),
                },
                // The parser's message quotes the file, token and all.
                Err(_) => return Err(Error::Kubeconfig(format!("{} is not a valid kubeconfig", path.display()))),
            };
        }
        Ok(merged)
    }

    fn in_pod(&self) -> Result<Config> {
        let needs_file = [&self.context, &self.cluster, &self.user].iter().any(|flag| flag.is_some());
        let mut config = Config::incluster().ok().filter(|_| !needs_file).ok_or_else(|| {
            Error::Kubeconfig("there is no kubeconfig; set KUBECONFIG, or pass --kubeconfig".to_owned())
        })?;
        config.root_cert_file = self.certificate_authority.clone().or(config.root_cert_file);
        Ok(config)
    }

    /// A kubeconfig with just the context, cluster and user that the flags choose.
    fn choose(&self, file: Kubeconfig) -> Result<Kubeconfig> {
        let contexts: Vec<_> = file.contexts.into_iter().map(|each| (each.name, each.context)).collect();
        let mut context = match self.context.as_ref().or(file.current_context.as_ref()).filter(|name| !name.is_empty())
        {
            Some(name) => named("context", name, &contexts)?,
            None if self.server.is_some() || self.cluster.is_some() => Context::default(),
            None => {
                let known = listed(contexts.iter().map(|(name, _)| name), ", ");
                return Err(Error::Kubeconfig(format!(
                    "the kubeconfig has no current context; pass --context with one of [{known}]"
                )));
            }
        };
        let clusters: Vec<_> = file.clusters.into_iter().map(|each| (each.name, each.cluster)).collect();
        let mut cluster = match self.cluster.as_ref().unwrap_or(&context.cluster) {
            name if name.is_empty() => Cluster::default(),
            name => named("cluster", name, &clusters)?,
        };
        let users: Vec<_> = file.auth_infos.into_iter().map(|each| (each.name, each.auth_info)).collect();
        let user = match &self.user {
            Some(name) => named("user", name, &users)?,
            None => context.user.as_ref().and_then(|name| named("user", name, &users).ok()).unwrap_or_default(),
        };
        if let Some(server) = &self.server {
            cluster.server = Some(if server.contains("://") { server.clone() } else { format!("https://{server}") });
        }
        if let Some(path) = &self.certificate_authority {
            cluster.certificate_authority = Some(path.display().to_string());
            (cluster.certificate_authority_data, cluster.insecure_skip_tls_verify) = (None, None);
        }
        let name = "chosen".to_owned();
        (context.cluster, context.user) = (name.clone(), Some(name.clone()));
        Ok(Kubeconfig {
            contexts: vec![NamedContext { name: name.clone(), context: Some(context), ..Default::default() }],
            clusters: vec![NamedCluster { name: name.clone(), cluster: Some(cluster), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo { name: name.clone(), auth_info: Some(user), ..Default::default() }],
            current_context: Some(name),
            ..Kubeconfig::default()
        })
    }

    fn identify(&self, user: &mut AuthInfo) -> Result<()> {
        if let Some(token) = &self.token {
            user.token = Some(token.clone().into());
            (user.token_file, user.exec, user.auth_provider, user.username, user.password) = Default::default();
        }
        if let Some(path) = &self.client_certificate {
            (user.client_certificate, user.client_certificate_data) = (Some(path.display().to_string()), None);
        }
        if let Some(path) = &self.client_key {
            (user.client_key, user.client_key_data) = (Some(path.display().to_string()), None);
        }
        user.impersonate = self.as_user.clone().or(user.impersonate.take());
        user.impersonate_uid = self.as_uid.clone().or(user.impersonate_uid.take());
        if !self.as_group.is_empty() {
            user.impersonate_groups = Some(self.as_group.clone());
        }
        if user.impersonate.is_none() && (self.as_uid.is_some() || !self.as_group.is_empty()) {
            return Err(Error::Usage("--as-group and --as-uid need a user to impersonate; pass --as too".to_owned()));
        }
        Ok(())
    }
}

fn named<T: Clone + Default>(kind: &str, name: &str, all: &[(String, Option<T>)]) -> Result<T> {
    all.iter().find(|(known, _)| known == name).map(|(_, found)| found.clone().unwrap_or_default()).ok_or_else(|| {
        let known = listed(all.iter().map(|(name, _)| name), ", ");
        Error::Kubeconfig(format!("the kubeconfig has no {kind} {name:?}; it has [{known}]"))
    })
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::Kubeconfig(format!("the kubeconfig cannot be used: {error}"))
}

/// The limit is in the client, so that it also holds for the libraries' requests. No command watches.
fn with_timeout(client: Client, timeout: Duration) -> Client {
    let namespace = client.default_namespace().to_owned();
    let send = move |request| {
        let client = client.clone();
        let whole = async move {
            let mut response = client.send(request).await?;
            *response.body_mut() = std::mem::replace(response.body_mut(), Body::empty()).collect_bytes().await?.into();
            Ok(response)
        };
        async move {
            let late =
                || kube::Error::Service(format!("it did not answer within --request-timeout={timeout:?}").into());
            tokio::time::timeout(timeout, whole).await.unwrap_or_else(|_| Err(late()))
        }
    };
    Client::new(tower::service_fn(send), namespace)
}
