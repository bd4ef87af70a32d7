//! What every request shares.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderName};
use hyper::{Response, StatusCode};
use parking_lot::Mutex;
use qshield_fetch::Url;
use qshield_pki::ca::Ca;
use qshield_pki::{Crl, Usage, random};
use serde_json::Value;

use super::folder::{Account, BindingKey, Folder};
use super::metrics::Metrics;
use super::names::PermittedName;
use super::nonces::Nonces;
use super::order_book::OrderBook;
use super::problem::{Problem, Result};
use super::validator::Validator;

/// What the server issues, and to whom.
pub struct Rules {
    /// The CA is opened for each certificate, so that its commands work meanwhile.
    pub open_ca: Box<dyn Fn() -> anyhow::Result<Ca> + Send + Sync>,
    pub allow: Vec<PermittedName>,
    pub validator: Validator,
    pub usages: Vec<Usage>,
    pub lifetime: Duration,
}

pub(super) struct State {
    /// The scheme and the authority.
    base: String,
    pub(super) rules: Rules,
    pub(super) folder: Folder,
    pub(super) nonces: Nonces,
    pub(super) accounts: Mutex<Accounts>,
    pub(super) orders: Mutex<OrderBook>,
    pub(super) crl_path: PathBuf,
    pub(super) crls: Mutex<Option<Arc<PublishedCrls>>>,
    pub(super) metrics: Metrics,
}

#[derive(Default)]
pub(super) struct Accounts {
    pub(super) by_id: HashMap<String, Account>,
    pub(super) by_thumbprint: HashMap<String, String>,
}

pub(super) struct PublishedCrls {
    /// The file's inode and time.
    pub(super) stamp: (u64, SystemTime),
    pub(super) bytes: Bytes,
    pub(super) crls: Vec<Crl>,
}

/// An account in good standing, that signed this request.
pub(super) struct Caller {
    pub(super) id: String,
    pub(super) account: Account,
    pub(super) key: BindingKey,
}

/// An answer, without the headers that all have.
pub(super) struct Reply(pub(super) Response<Bytes>);

impl State {
    pub(super) fn new(url: &Url, rules: Rules, folder: Folder) -> anyhow::Result<Self> {
        let mut accounts = Accounts::default();
        folder.accounts()?.into_iter().for_each(|(id, account)| accounts.put(id, account));
        Ok(Self {
            base: format!("https://{}", url.authority()),
            crl_path: (rules.open_ca)()?.crl_path(),
            rules,
            folder,
            nonces: Nonces::new(&random()?),
            accounts: accounts.into(),
            orders: Mutex::default(),
            crls: Mutex::default(),
            metrics: Metrics::new(),
        })
    }

    /// `path` has no leading slash.
    pub(super) fn url(&self, path: impl std::fmt::Display) -> String {
        format!("{}/{path}", self.base)
    }
}

impl Accounts {
    pub(super) fn put(&mut self, id: String, account: Account) {
        if let Some(old) = self.by_id.get(&id) {
            self.by_thumbprint.remove(&old.jwk.thumbprint());
        }
        self.by_thumbprint.insert(account.jwk.thumbprint(), id.clone());
        self.by_id.insert(id, account);
    }
}

impl Reply {
    pub(super) fn empty() -> Self {
        Self(Response::default())
    }

    pub(super) fn new(content_type: &str, body: impl Into<Bytes>) -> Self {
        Self(Response::new(body.into())).header(CONTENT_TYPE, content_type)
    }

    pub(super) fn json(body: &Value) -> Self {
        Self::new("application/json", body.to_string())
    }

    pub(super) fn status(mut self, status: StatusCode) -> Self {
        *self.0.status_mut() = status;
        self
    }

    pub(super) fn header(mut self, name: HeaderName, value: impl ToString) -> Self {
        if let Ok(value) = value.to_string().parse() {
            self.0.headers_mut().append(name, value);
        }
        self
    }
}

/// 128 random bits.
pub(super) fn new_id() -> Result<String> {
    random::<16>().map(hex::encode).map_err(Problem::internal)
}

pub(super) fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}
