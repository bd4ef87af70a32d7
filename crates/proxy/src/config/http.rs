//! What an operator asked of an HTTP route.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use super::http_quota::Quota;
use super::http_rule::{Admits, Rule};
use super::settings::{Conflict, Protocol, Route, Switched, conflict};

/// Their names in ALPN.
pub(crate) const HTTP1: &str = "http/1.1";
pub(crate) const HTTP2: &str = "h2";

/// Each is its default where not given.
#[derive(Clone, Default)]
pub struct Http {
    pub(crate) rules: Vec<Rule>,
    pub(crate) quotas: Vec<Quota>,
    pub(crate) tokens: Option<Tokens>,
    pub(crate) upstream_http: Option<UpstreamHttp>,
    pub(crate) reuse_after_body: Option<bool>,
    pub(crate) response_timeout: Option<Switched>,
}

#[derive(Clone)]
pub(crate) struct Tokens {
    pub(crate) keys: PathBuf,
    pub(crate) audience: String,
    pub(crate) lifetime: Duration,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum UpstreamHttp {
    /// HTTP/2 for gRPC, and HTTP/1.1 for the rest.
    #[default]
    Auto,
    Http1,
    Http2,
}

impl Http {
    /// Whether a client may come with no certificate: to use a token, or a public rule.
    pub(crate) fn admits_anonymous(&self) -> bool {
        self.tokens.is_some() || self.rules.iter().any(|rule| rule.admits == Admits::Anyone)
    }

    pub(crate) fn response_timeout(&self) -> Option<Duration> {
        self.response_timeout.map_or(Some(Duration::from_secs(60)), |timeout| timeout.0)
    }
}

impl Route {
    pub(crate) fn check_http(&self, protocol: Protocol, joined: bool) -> Result<(), Conflict> {
        let Self { tls, forward, http, .. } = self;
        let first = |faults: &[(&'static str, bool)]| {
            faults.iter().find(|fault| fault.1).map(|fault| fault.0)
        };
        let given = [
            ("rule", !http.rules.is_empty()),
            ("limit", !http.quotas.is_empty()),
            ("tokens", http.tokens.is_some()),
            ("upstream_http", http.upstream_http.is_some()),
            ("reuse_after_body", http.reuse_after_body.is_some()),
            ("response_timeout", http.response_timeout.is_some()),
        ];
        let need_clients = [
            ("rule", http.rules.iter().any(|rule| rule.admits != Admits::Anyone)),
            ("tokens", http.tokens.is_some()),
        ];
        if protocol != Protocol::Http {
            first(&given).map_or(Ok(()), |key| {
                conflict(key, "it would have no effect; give the listener protocol = \"http\"")
            })
        } else if let Some(key) = first(&need_clients).filter(|_| !tls.verifies_clients(joined)) {
            conflict(key, "no client could prove itself; give `client_ca` as well")
        } else if forward.to.is_empty() {
            conflict("to", "an HTTP route needs its service's address")
        } else if forward.send_proxy {
            conflict(
                "send_proxy",
                "clients share upstream connections; read X-Forwarded-For instead",
            )
        } else if tls.alpn.iter().any(|name| name != HTTP1 && name != HTTP2) {
            conflict("alpn", "an HTTP listener speaks h2 and http/1.1")
        } else if forward.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()) {
            conflict("upstream_tls", "in place of `alpn`, choose with `upstream_http`")
        } else {
            Ok(())
        }
    }
}

impl FromStr for UpstreamHttp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().trim_start_matches("http/") {
            "auto" => Ok(Self::Auto),
            "1.1" => Ok(Self::Http1),
            "2" => Ok(Self::Http2),
            _ => Err(format!("{text:?} isn't a version of HTTP; use auto, 1.1 or 2")),
        }
    }
}
