//! Where a route gets certificates by ACME.

use std::path::PathBuf;

use qshield_crypto::Algorithm;
use qshield_net::address::ListenAddress;
use qshield_pki::SubjectName;

use super::settings::{Conflict, Listener, Mode, Protocol, Route, Url, conflict};

#[derive(Clone, Default, PartialEq)]
pub struct Acme {
    /// Absent where ACME is off.
    pub directory: Option<Url>,
    /// For the directory's own HTTPS. Empty for the system's roots.
    pub ca: Vec<PathBuf>,
    pub email: Option<String>,
    pub eab_kid: Option<String>,
    pub eab_key_file: Option<PathBuf>,
    /// Where to answer HTTP-01. Without it, the listener itself answers TLS-ALPN-01.
    pub http: Option<ListenAddress>,
    pub algorithm: Option<&'static Algorithm>,
}

impl Acme {
    pub(crate) fn is_on(&self) -> bool {
        self.directory.is_some()
    }

    pub fn directory(text: &str) -> Result<Url, &'static str> {
        let url: Url = text.parse()?;
        url.is_https().then_some(url).ok_or("an ACME directory's URL starts with https://")
    }

    pub fn email(text: &str) -> Result<String, String> {
        let address = text.trim().trim_start_matches("mailto:");
        let is_plain =
            address.bytes().all(|byte| byte.is_ascii_graphic() && !b",?<>".contains(&byte));
        match address.split_once('@') {
            Some((user, host)) if is_plain && !user.is_empty() && host.contains('.') => {
                Ok(address.to_owned())
            }
            _ => Err(format!("{text:?} isn't one e-mail address, such as ops@example.com")),
        }
    }
}

/// A listener for each `acme_http` address at which none of these redirects.
pub(crate) fn challenge_listeners(listeners: &[Listener]) -> Vec<Listener> {
    let mut added: Vec<Listener> = Vec::new();
    for secure in listeners {
        for listen in secure.acme_routes().filter_map(|route| route.tls.acme.http.as_ref()) {
            let redirects =
                listeners.iter().filter(|one| matches!(one.mode, Mode::Redirect { .. }));
            if !redirects.chain(&added).any(|one| one.listen == *listen) {
                added.push(Listener {
                    label: None,
                    listen: listen.clone(),
                    protocol: Protocol::Tcp,
                    accept_proxy: secure.accept_proxy.clone(),
                    mode: Mode::AcmeHttp,
                    intercepts: None,
                    mesh: None,
                    ..*secure
                });
            }
        }
    }
    added
}

impl Listener {
    pub(crate) fn acme_routes(&self) -> impl Iterator<Item = &Route> {
        let routes = if let Mode::Serve(routes) = &self.mode { &routes[..] } else { &[] };
        routes.iter().filter(|route| route.tls.acme.is_on())
    }
}

impl Route {
    /// Each gets a certificate of its own, so that adding one can't harm the rest.
    pub(crate) fn acme_names(&self) -> Vec<SubjectName> {
        let routed =
            self.sni.iter().filter(|name| !name.starts_with('*')).cloned().map(SubjectName::Dns);
        qshield_base::distinct(routed.chain(self.tls.names.clone()))
    }

    pub(super) fn check_acme(&self) -> Result<(), Conflict> {
        let acme = &self.tls.acme;
        let can_be_validated = |name: &SubjectName| match name {
            SubjectName::Dns(name) => !name.starts_with('*'),
            other => matches!(other, SubjectName::Ip(_)),
        };
        if *acme == Acme::default() {
            Ok(())
        } else if !acme.is_on() {
            conflict(
                "acme",
                "other ACME settings are given; give the URL of the CA's directory as well",
            )
        } else if self.acme_names().is_empty() {
            conflict(
                "acme",
                "there is no name to get a certificate for; give `name`, with no wildcard",
            )
        } else if !self.tls.names.iter().all(can_be_validated) {
            conflict(
                "name",
                "ACME can't validate a wildcard or a URI here; list each DNS name or IP address",
            )
        } else if acme.eab_kid.is_some() && acme.eab_key_file.is_none() {
            conflict("acme_eab_kid", "give its HMAC key in `acme_eab_key_file` as well")
        } else if acme.eab_kid.is_none() && acme.eab_key_file.is_some() {
            conflict("acme_eab_key_file", "give the key's ID in `acme_eab_kid` as well")
        } else {
            Ok(())
        }
    }
}
