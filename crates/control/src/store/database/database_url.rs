//! PostgreSQL's URL, and how the server is verified.

use std::env;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;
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

/// libpq's, which sqlx doesn't know.
const OWN_PARAMETERS: [&str; 2] = ["target_session_attrs", "connect_timeout"];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HOSTS: usize = 16;

/// It has no `Debug`, and no error quotes it, since it may hold a password.
pub struct DatabaseUrl {
    hosts: Vec<PgConnectOptions>,
    connect_timeout: Duration,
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

    /// Also says whether it names a root.
    fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<(Self, bool)> {
        ensure!(
            text.starts_with("postgres://") || text.starts_with("postgresql://"),
            "give a URL that starts with postgres://, or leave it out for SQLite in the home"
        );
        let mut all =
            Self { hosts: Vec::new(), connect_timeout: CONNECT_TIMEOUT, is_verified: false };
        let mut names_root = false;
        for mut url in one_for_each_host(text)? {
            all.take_own_parameters(&mut url)?;
            let (options, is_verified, has_root) = Self::parse_one(url, &variable)?;
            // PgBouncer refuses a connection that sets this.
            all.hosts.push(options.extra_float_digits(None).disable_statement_logging());
            (all.is_verified, names_root) = (all.is_verified || is_verified, has_root);
        }
        Ok((all, names_root))
    }

    fn take_own_parameters(&mut self, url: &mut Url) -> Result<()> {
        let mut others = Vec::new();
        for (index, (name, value)) in url.query_pairs().into_owned().enumerate() {
            match &*name {
                // It writes, so it always looks for the primary.
                "target_session_attrs" => ensure!(
                    ["any", "read-write", "primary"].contains(&&*value),
                    "the control plane needs the primary; give target_session_attrs=read-write, or leave it out"
                ),
                "connect_timeout" => {
                    let seconds = value.parse().ok().filter(|seconds| (1..=60).contains(seconds));
                    self.connect_timeout =
                        Duration::from_secs(seconds.context("connect_timeout is 1 to 60 seconds")?);
                }
                _ if PARAMETERS.contains(&&*name) => others.push((name, value)),
                // By its place, since its name may be a piece of a password that wasn't escaped.
                _ => bail!(
                    "parameter {} of the URL isn't supported; use only {}",
                    index + 1,
                    [&PARAMETERS[..], &OWN_PARAMETERS].concat().join(", ")
                ),
            }
        }
        url.query_pairs_mut().clear().extend_pairs(others);
        Ok(())
    }

    /// Refuses a URL under which sqlx would check less than it says, or than libpq would. Also says whether
    /// the server is verified, and whether the URL names a root.
    fn parse_one(
        mut url: Url,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<(PgConnectOptions, bool, bool)> {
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
        Ok((PgConnectOptions::from_url(&url)?, is_verified, names_root))
    }

    pub(in crate::store) fn hosts(&self) -> &[PgConnectOptions] {
        &self.hosts
    }

    pub(in crate::store) fn connect_timeout(&self) -> Duration {
        self.connect_timeout
    }

    /// For a connection that failed.
    pub(crate) fn advice(&self) -> String {
        let tls = " and has TLS with a certificate for the URL's host; name its CA with sslrootcert=FILE, or give an sslmode to check less";
        let tls = if self.is_verified { tls } else { "" };
        format!("can't use PostgreSQL; check --database, and that the server is up{tls}")
    }
}

/// libpq takes several hosts either before the path, or as lists in `host`, `hostaddr` and `port`.
fn one_for_each_host(text: &str) -> Result<Vec<Url>> {
    let start = text.find("://").map_or(0, |at| at + 3);
    let end = text[start..].find(['/', '?']).map_or(text.len(), |at| start + at);
    let start = text[..end].rfind('@').map_or(start, |at| at + 1);
    let with_host =
        |host| Url::parse(&Zeroizing::new(format!("{}{host}{}", &text[..start], &text[end..])));
    let urls = text[start..end].split(',').map(with_host).collect::<Result<Vec<_>, _>>()?;

    let pairs = Vec::from_iter(urls[0].query_pairs().into_owned());
    let is_list = |name: &str| ["host", "hostaddr", "port"].contains(&name);
    let lengths =
        pairs.iter().filter(|(name, _)| is_list(name)).map(|(_, list)| list.split(',').count());
    let lengths = Vec::from_iter(lengths.chain([urls.len()]).filter(|length| *length > 1));
    let count = lengths.first().copied().unwrap_or(1);
    ensure!(
        lengths.iter().all(|length| *length == count),
        "the lists of hosts and ports differ in length; give one port, or one for each host"
    );
    ensure!(count <= MAX_HOSTS, "give at most {MAX_HOSTS} hosts");
    let nth = |index: usize| {
        let mut url = urls[index % urls.len()].clone();
        let own = pairs.iter().map(|(name, value)| match is_list(name) {
            true => (name, value.split(',').nth(index).unwrap_or(value)),
            false => (name, value.as_str()),
        });
        url.query_pairs_mut().clear().extend_pairs(own);
        url
    };
    Ok((0..count).map(nth).collect())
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

#[cfg(feature = "fuzzing")]
pub fn fuzz_url(text: &str) {
    let _ = DatabaseUrl::parse(text, |_| None);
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
            let is_full = matches!(url.hosts[0].get_ssl_mode(), PgSslMode::VerifyFull);
            assert_eq!(is_full, is_verified, "{rest}");
        }
        let mistyped = |name: &str| (name == "PGSSLMODE").then(|| "verify_full".to_owned());
        assert!(DatabaseUrl::parse("postgres://db.example/q", mistyped).is_err());
    }

    #[test]
    fn several_hosts_are_read_as_libpq_reads_them_and_each_is_verified_as_it_needs() {
        let hosts = |rest: &str| {
            let (url, _) = DatabaseUrl::parse(&format!("postgres://me:a,b@{rest}"), |_| None)?;
            let describe = |one: &PgConnectOptions| {
                format!("{}:{} {:?}", one.get_host(), one.get_port(), one.get_ssl_mode())
            };
            anyhow::Ok(Vec::from_iter(url.hosts.iter().map(describe)).join(", "))
        };
        for rest in [
            "localhost:1,b.example:2/q?target_session_attrs=read-write",
            "unused/q?host=localhost,b.example&port=1,2&connect_timeout=3",
        ] {
            assert_eq!(hosts(rest).unwrap(), "localhost:1 Prefer, b.example:2 VerifyFull");
        }
        assert_eq!(hosts("a,b/q?port=7").unwrap(), "a:7 VerifyFull, b:7 VerifyFull");
        for (rest, why) in [
            ("a,b/q?port=1,2,3", "differ in length"),
            ("a,b/q?target_session_attrs=standby", "needs the primary"),
            ("a/q?connect_timeout=0", "1 to 60"),
        ] {
            assert!(hosts(rest).unwrap_err().to_string().contains(why), "{rest}");
        }
    }
}
