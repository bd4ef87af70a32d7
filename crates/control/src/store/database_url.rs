//! PostgreSQL's URL, and how the server is verified.

use std::env;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use sqlx::ConnectOptions;
use sqlx::any::AnyConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use zeroize::Zeroizing;

/// sqlx skips a parameter that it doesn't know, and logs its value.
const PARAMETERS: [&str; 12] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
];

/// It has no `Debug`, and no error quotes it, since it may hold a password.
pub struct DatabaseUrl {
    url: Zeroizing<String>,
    is_verified: bool,
}

impl DatabaseUrl {
    /// Call it before the process starts a thread: if the URL names a root, this hides the system's.
    pub fn prepare(text: &str) -> Result<Self> {
        let (url, names_root) = Self::parse(text, |name| env::var(name).ok())?;
        if names_root {
            // sqlx adds `sslrootcert` to the system's roots, and has no setting to leave those out.
            qshield_sys::set_environment(&[("SSL_CERT_FILE", "/dev/null"), ("SSL_CERT_DIR", "")])?;
        }
        Ok(url)
    }

    /// Refuses a URL under which sqlx would check less than it says, or than libpq would.
    fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<(Self, bool)> {
        ensure!(
            text.starts_with("postgres://") || text.starts_with("postgresql://"),
            "give a URL that starts with postgres://, or leave it out for SQLite in the home"
        );
        let mut url = text.parse::<AnyConnectOptions>()?.database_url;
        // By its place, since its name may be a piece of a password that wasn't escaped.
        if let Some(index) = url.query_pairs().position(|(name, _)| !PARAMETERS.contains(&&*name)) {
            let (place, known) = (index + 1, PARAMETERS.join(", "));
            bail!("parameter {place} of the URL isn't supported; use only {known}");
        }
        let setting = |name: &str| {
            let given = url.query_pairs().filter(|(key, _)| key == name).last();
            let given = given.map(|(_, value)| value.into_owned());
            given.or_else(|| variable(&format!("PG{}", name.to_uppercase())))
        };
        let names_root = setting("sslrootcert").is_some();
        let is_local = is_local(&PgConnectOptions::from_url(&url)?, setting("hostaddr"));
        let mode = match setting("sslmode").filter(|mode| !mode.is_empty()) {
            Some(mode) => mode.parse()?,
            None if is_local && !names_root => PgSslMode::Prefer,
            None => {
                url.query_pairs_mut().append_pair("sslmode", "verify-full");
                PgSslMode::VerifyFull
            }
        };
        match mode {
            PgSslMode::VerifyCa => bail!(
                "sslmode=verify-ca takes a certificate for any name, and without sslrootcert from any public CA; use verify-full"
            ),
            PgSslMode::Allow | PgSslMode::Prefer | PgSslMode::Require if names_root => {
                bail!(
                    "a root certificate is named, and only sslmode=verify-full checks it; use that"
                )
            }
            _ => {}
        }
        let is_verified = matches!(mode, PgSslMode::VerifyFull);
        Ok((Self { url: String::from(url).into(), is_verified }, names_root))
    }

    pub(crate) fn expose(&self) -> &str {
        &self.url
    }

    /// For a connection that failed.
    pub(crate) fn advice(&self) -> String {
        let tls = " and has TLS with a certificate for the URL's host; name its CA with sslrootcert=FILE, or give an sslmode to check less";
        let tls = if self.is_verified { tls } else { "" };
        format!("can't use PostgreSQL; check --database, and that the server is up{tls}")
    }
}

/// Whether the connection stays on this host. `hostaddr` is dialled in place of the host.
fn is_local(options: &PgConnectOptions, hostaddr: Option<String>) -> bool {
    let is_loopback = |text: &str| {
        let ip = text.trim_matches(['[', ']']).parse::<IpAddr>();
        ip.is_ok_and(|ip| ip.to_canonical().is_loopback())
    };
    let host = options.get_host();
    match hostaddr {
        Some(address) => is_loopback(&address),
        None => {
            let is_socket = options.get_socket().is_some() || host.starts_with('/');
            is_socket || host.eq_ignore_ascii_case("localhost") || is_loopback(host)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_another_host_is_verified_unless_a_mode_is_given() {
        for (rest, variable, is_verified) in [
            ("db.example/q", None, true),
            ("10.0.0.1/q", None, true),
            ("localhost.example/q", None, true),
            ("localhost/q?host=db.example", None, true),
            ("localhost/q?hostaddr=10.0.0.1", None, true),
            ("localhost/q", Some(("PGHOSTADDR", "10.0.0.1")), true),
            ("localhost/q?sslrootcert=ca.crt", None, true),
            ("db.example/q", Some(("PGSSLMODE", "")), true),
            ("db.example/q", Some(("PGSSLMODE", "require")), false),
            ("db.example/q?sslmode=disable", None, false),
            ("localhost/q", None, false),
            ("127.0.0.1:5433/q", None, false),
            ("[::1]/q", None, false),
            ("%2Frun%2Fpostgresql/q", None, false),
            ("db.example/q?host=/run/postgresql", None, false),
        ] {
            let read =
                |name: &str| variable.filter(|one| one.0 == name).map(|one| one.1.to_owned());
            let (url, _) =
                DatabaseUrl::parse(&format!("postgres://me:secret@{rest}"), read).unwrap();
            assert_eq!(url.expose().ends_with("sslmode=verify-full"), is_verified, "{rest}");
        }
        let mistyped = |name: &str| (name == "PGSSLMODE").then(|| "verify_full".to_owned());
        assert!(DatabaseUrl::parse("postgres://db.example/q", mistyped).is_err());
    }
}
