//! Listing one kind of object, a page at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::Client;
use kube::api::{GetParams, ListParams};
use kube::core::Request;
use qshield_findings::{ClusterItem, Exposure, Kind, Status};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

const PAGE_SIZE: u32 = 500;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Several times what Kubernetes supports of any kind.
const MAX_PAGES: usize = 2000;
const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;

pub(super) struct Lister<'a> {
    pub(super) client: &'a Client,
    pub(super) namespace: Option<&'a str>,
    pub(super) found: &'a mut dyn FnMut(ClusterItem),
    pub(super) objects: u64,
}

pub(super) struct Query {
    /// Such as `/apis/apps/v1`.
    pub(super) api: &'static str,
    pub(super) plural: &'static str,
    pub(super) params: ListParams,
}

/// Only the fields that a scan looks at are kept.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) name: String,
    pub(super) namespace: String,
    pub(super) annotations: BTreeMap<String, String>,
    pub(super) owner_references: Vec<Owner>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Owner {
    pub(super) kind: String,
    pub(super) name: String,
    pub(super) controller: bool,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: PageMetadata,
}

#[derive(Deserialize)]
struct PageMetadata {
    #[serde(default, rename = "continue")]
    next: String,
}

impl Query {
    pub(super) fn all(api: &'static str, plural: &'static str) -> Self {
        Self { api, plural, params: ListParams::default() }
    }
}

impl Metadata {
    /// As a finding's path, such as `shop/ingress/web`.
    pub(super) fn path(&self, kind: &str) -> String {
        format!("{}/{kind}/{}", self.namespace, self.name)
    }
}

impl Lister<'_> {
    /// A list in a mistyped namespace succeeds, and would pass for a clean result.
    pub(super) async fn check_namespace(&self) -> Result<()> {
        let Some(name) = self.namespace else { return Ok(()) };
        let request = Request::new("/api/v1/namespaces").get(name, &GetParams::default())?;
        match in_time(self.client.request::<IgnoredAny>(request)).await? {
            Err(kube::Error::Api(status)) if status.code == NOT_FOUND => {
                bail!("the cluster has no namespace {name}; `kubectl get namespaces` lists them")
            }
            // Any other failure shows in the first list.
            _ => Ok(()),
        }
    }

    /// What it may not list becomes an `unread` finding. Says whether it could.
    pub(super) async fn each<T: DeserializeOwned>(
        &mut self,
        query: Query,
        mut read: impl FnMut(T) -> Vec<ClusterItem>,
    ) -> Result<bool> {
        let Query { api, plural, params } = query;
        let scope = self.namespace.map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        let url = Request::new(format!("{api}{scope}/{plural}"));
        let mut params = params.limit(PAGE_SIZE);
        for _ in 0..MAX_PAGES {
            let page: Page<T> = match in_time(self.client.request(url.list(&params)?)).await? {
                Err(kube::Error::Api(status)) if status.code == FORBIDDEN => {
                    self.record_forbidden(plural);
                    return Ok(false);
                }
                // A custom resource that this cluster doesn't have.
                Err(kube::Error::Api(status))
                    if status.code == NOT_FOUND && api.starts_with("/apis/") =>
                {
                    return Ok(true);
                }
                Err(kube::Error::Api(status)) => bail!(
                    "can't list {plural}: the API server answered {} ({}); check `kubectl get {plural}`",
                    status.code,
                    status.message
                ),
                page => page.with_context(|| {
                    format!("can't list {plural}; check that `kubectl get {plural}` works")
                })?,
            };
            for object in page.items.into_iter().flatten() {
                self.objects += 1;
                read(object).into_iter().for_each(&mut self.found);
            }
            if page.metadata.next.is_empty() {
                return Ok(true);
            }
            params = params.continue_token(&page.metadata.next);
        }
        bail!("the list of {plural} doesn't end; scan fewer of them with --namespace")
    }

    fn record_forbidden(&mut self, plural: &str) {
        (self.found)(ClusterItem::Exposure(Exposure {
            path: format!("{}/{plural}", self.namespace.unwrap_or("*")),
            kind: Kind::Unread,
            status: Status::Unknown,
            evidence: plural.to_owned(),
            reason: format!("this account isn't allowed to list {plural}"),
            replacement: None,
        }));
    }
}

async fn in_time<T>(request: impl Future<Output = T>) -> Result<T> {
    let answer = tokio::time::timeout(REQUEST_TIMEOUT, request).await;
    answer.ok().context("the API server didn't answer in a minute; check `kubectl version`")
}
