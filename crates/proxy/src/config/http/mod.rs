//! What an operator asked of an HTTP route.

pub(crate) mod ambiguity;
pub(crate) mod headers;
pub(crate) mod path;
pub(crate) mod quota;
pub(crate) mod rule;

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use hyper::header::HeaderValue;
use qshield_net::address::ListenAddress;

use self::headers::HeaderEdits;
use self::quota::Quota;
use self::rule::{Admits, Prefix, Rule};
use super::settings::{
    Conflict, Forward, IpNet, Listener, Mode, Protocol, Route, Switched, conflict,
};

/// Their names in ALPN.
pub(crate) const HTTP1: &str = "http/1.1";
pub(crate) const HTTP2: &str = "h2";

const NOT_HTTP: &str =
    "it would have no effect; give the listener protocol = \"http\" (`--protocol http`)";

#[derive(Clone, Default)]
pub struct Http {
    pub(crate) rules: Vec<Rule>,
    pub(crate) quotas: Vec<Quota>,
    pub(crate) tokens: Option<Tokens>,
    pub(crate) trusted_proxy: Vec<IpNet>,
    pub(crate) forwarding: Forwarding,
    /// The longest prefix is first.
    pub(crate) paths: Vec<PathRoute>,
}

/// How requests are passed to an upstream. Each is its default where not given.
#[derive(Clone, Default)]
pub struct Forwarding {
    pub upstream_http: Option<UpstreamHttp>,
    pub reuse_after_body: Option<bool>,
    pub response_timeout: Option<Switched>,
    /// Beside WebSocket.
    pub allow_upgrade: Vec<HeaderValue>,
    pub request_headers: HeaderEdits,
    pub response_headers: HeaderEdits,
}

/// The requests under a prefix, which have an upstream or settings of their own.
#[derive(Clone)]
pub(crate) struct PathRoute {
    pub(crate) prefix: Prefix,
    pub(crate) forward: Forward,
    pub(crate) forwarding: Forwarding,
}

/// A cleartext listener that sends clients to an HTTP listener.
#[derive(Default)]
pub struct RedirectFrom {
    pub listen: Option<ListenAddress>,
    /// The HTTP listener's port, as clients see it.
    pub port: Option<NonZeroU16>,
}

#[derive(Clone)]
pub(crate) struct Tokens {
    pub(crate) keys: PathBuf,
    pub(crate) audience: String,
    pub(crate) lifetime: Duration,
}

#[derive(Clone, Copy, Default)]
pub enum UpstreamHttp {
    /// HTTP/2 for gRPC, and HTTP/1.1 for the rest.
    #[default]
    Auto,
    Http1,
    Http2,
}

impl Http {
    pub fn without_rules(trusted_proxy: Vec<IpNet>, forwarding: Forwarding) -> Self {
        Self { trusted_proxy, forwarding, ..Self::default() }
    }

    /// Whether a client may come with no certificate: to use a token, or a public rule.
    pub(crate) fn admits_anonymous(&self) -> bool {
        self.tokens.is_some() || self.rules.iter().any(|rule| rule.admits == Admits::Anyone)
    }
}

impl Forwarding {
    pub(crate) fn reuses_after_body(&self) -> bool {
        self.reuse_after_body.unwrap_or(false)
    }

    pub(crate) fn response_timeout(&self) -> Option<Duration> {
        self.response_timeout.map_or(Some(Duration::from_secs(60)), |timeout| timeout.0)
    }

    /// Checks it, and the upstream that it is for.
    pub(crate) fn check(&self, forward: &Forward) -> Result<(), Conflict> {
        if forward.to.is_empty() {
            conflict("to", "an HTTP route needs its service's address")
        } else if forward.send_proxy {
            conflict(
                "send_proxy",
                "clients share upstream connections; read X-Forwarded-For instead",
            )
        } else if forward.tls.as_ref().is_some_and(|tls| !tls.alpn.is_empty()) {
            conflict("upstream_tls", "in place of `alpn`, choose with `upstream_http`")
        } else if self.request_headers.hosts() > 1 {
            conflict("set_request_header", "a request has one host; keep one")
        } else {
            forward.check_health_check(Protocol::Http)
        }
    }
}

impl RedirectFrom {
    /// It must come right after `secure` among the listeners.
    pub fn listener_for(self, secure: &Listener) -> Result<Option<Listener>, Conflict> {
        let port = match (self.port, &secure.listen) {
            (Some(port), _) => port.get(),
            (None, ListenAddress::Tcp(address)) => address.port(),
            (None, ListenAddress::Unix(_)) => 0,
        };
        let Some(listen) = self.listen else {
            let unused =
                |_| conflict("redirect_port", "nothing redirects; give `redirect_from` too");
            return self.port.map_or(Ok(()), unused).map(|()| None);
        };
        if secure.protocol != Protocol::Http {
            conflict("redirect_from", NOT_HTTP)?;
        } else if port == 0 {
            conflict("redirect_from", "the listener has no fixed port; give `redirect_port` too")?;
        } else if listen == secure.listen && !listen.is_ephemeral() {
            conflict("redirect_from", "this is the listener's own address; use another port")?;
        }
        let redirect = Listener {
            label: secure.label.as_ref().map(|label| format!("{label} redirect")),
            listen,
            accept_proxy: secure.accept_proxy.clone(),
            mode: Mode::Redirect { port },
            intercepts: None,
            mesh: None,
            ..*secure
        };
        redirect.check(false).map(|()| Some(redirect))
    }
}

impl Route {
    /// Lets through whoever the handshake admits.
    pub fn allow_every_request(&mut self, joined: bool) {
        let is_verified = self.tls.verifies_clients(joined);
        let admits = if is_verified { Admits::Roles(vec![None]) } else { Admits::Anyone };
        self.http.rules = vec![Rule::for_everything(admits)];
    }

    pub(crate) fn forwards(&self) -> impl Iterator<Item = &Forward> {
        [&self.forward].into_iter().chain(self.http.paths.iter().map(|path| &path.forward))
    }

    pub(crate) fn check_http(&self, protocol: Protocol, joined: bool) -> Result<(), Conflict> {
        let Self { tls, forward, http, .. } = self;
        let forwarding = &http.forwarding;
        let first = |faults: &[(&'static str, bool)]| {
            faults.iter().find(|fault| fault.1).map(|fault| fault.0)
        };
        let given = [
            ("rule", !http.rules.is_empty()),
            ("limit", !http.quotas.is_empty()),
            ("tokens", http.tokens.is_some()),
            ("upstream_http", forwarding.upstream_http.is_some()),
            ("reuse_after_body", forwarding.reuse_after_body.is_some()),
            ("response_timeout", forwarding.response_timeout.is_some()),
            ("allow_upgrade", !forwarding.allow_upgrade.is_empty()),
            ("set_request_header", !forwarding.request_headers.set.is_empty()),
            ("remove_request_header", !forwarding.request_headers.remove.is_empty()),
            ("set_response_header", !forwarding.response_headers.set.is_empty()),
            ("remove_response_header", !forwarding.response_headers.remove.is_empty()),
            ("trusted_proxy", !http.trusted_proxy.is_empty()),
            ("path", !http.paths.is_empty()),
        ];
        let need_clients = [
            ("rule", http.rules.iter().any(|rule| rule.admits != Admits::Anyone)),
            ("tokens", http.tokens.is_some()),
        ];
        if protocol != Protocol::Http {
            first(&given).map_or(Ok(()), |key| conflict(key, NOT_HTTP))
        } else if let Some(key) = first(&need_clients).filter(|_| !tls.verifies_clients(joined)) {
            conflict(key, "no client could prove itself; give `client_ca` as well")
        } else if tls.alpn.iter().any(|name| name != HTTP1 && name != HTTP2) {
            conflict("alpn", "an HTTP listener speaks h2 and http/1.1")
        } else {
            forwarding.check(forward)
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
