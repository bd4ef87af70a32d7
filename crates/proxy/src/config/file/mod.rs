//! The file that `qshield run` takes.

mod acme;
mod balancing;
mod http;
mod intercept;
mod links;

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::{Path, PathBuf};

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};
use qshield_net::address::{ListenAddress, UpstreamAddress};
use qshield_pki::{Pkcs11Uri, SubjectName};
use qshield_tls::PolicySource;

use super::links::Links;
use super::settings::{
    self, AccessLogTarget, CertificateFiles, ClientTls, Conflict, CrlSource, Forward, HealthCheck,
    Limits, Listener, Mode, Process, Protocol, RedirectFrom, Revocation, Route, ServerTls,
    Settings,
};

type Result<T> = std::result::Result<T, FileError>;

/// `joined` says whether the settings are for a node of a fleet.
pub(crate) fn read(path: &Path, joined: bool) -> Result<Settings> {
    toml_file::read(path, |root| parse(root, joined))
}

fn parse(mut root: Table<'_>, joined: bool) -> Result<Settings> {
    let process = Process {
        workers: root.one("workers", settings::workers)?,
        max_memory: root.one("max_memory", settings::max_memory)?,
        admin: listen_address(&mut root, "admin")?,
        access_log: root.one("access_log", str::parse)?.map(|target| match target {
            AccessLogTarget::File(path) => AccessLogTarget::File(root.resolve(&path)),
            other => other,
        }),
        shutdown_timeout: root.one("shutdown_timeout", toml_file::duration)?,
        passphrase_file: passphrase_file(&mut root)?,
        initial_window: root.one("initial_window", str::parse)?.unwrap_or_default(),
    };
    let servers = root.tables("serve")?.into_iter().map(|table| (table, true));
    let connectors = root.tables("connect")?.into_iter().map(|table| (table, false));
    let sidecar = root.table("intercept")?;
    root.finish()?;
    let intercept = sidecar.map(|table| intercept::read(table, joined)).transpose()?;

    let mut listeners: Vec<Listener> = Vec::new();
    let (mut addresses, mut labels) = (HashSet::new(), HashSet::new());
    for (mut table, serves) in servers.chain(connectors) {
        let (main, redirect) = listener(&mut table, serves, joined)?;
        let redirect = redirect.map(|redirect| ("redirect_from", redirect));
        for (key, new) in [("listen", main)].into_iter().chain(redirect) {
            if !new.listen.is_ephemeral() && !addresses.insert(new.listen.clone()) {
                let problem =
                    "another listener has this address; to share a port, use [[serve.route]]";
                return Err(table.error_at(key, problem));
            }
            if new.label.clone().is_some_and(|label| !labels.insert(label)) {
                return Err(table.error_at("label", "another listener has this label"));
            }
            listeners.push(new);
        }
    }
    if listeners.is_empty() && intercept.is_none() {
        return Err(
            root.error("no listeners; add a [[serve]], a [[connect]] or an [intercept] table")
        );
    }
    Ok(Settings { process, listeners, intercept })
}

/// With the one that redirects to it, if any.
fn listener(
    table: &mut Table<'_>,
    serves: bool,
    joined: bool,
) -> Result<(Listener, Option<Listener>)> {
    let listen = listen_address(table, "listen")?;
    let label = table.one("label", label)?;
    let protocol = table.one("protocol", str::parse)?.unwrap_or_default();
    let accept_proxy =
        table.list("accept_proxy", qshield_base::network::parse)?.unwrap_or_default();
    let resumption = table.one("resumption", switch)?.unwrap_or(true);
    let limits = limits(table)?;
    let mut redirect = RedirectFrom::default();
    if serves {
        redirect.listen = listen_address(table, "redirect_from")?;
        redirect.port = table.one("redirect_port", settings::check_port)?;
    }
    let mode = if serves { serve(table, protocol, joined)? } else { connect(table, joined)? };

    let listen =
        listen.ok_or_else(|| table.error("`listen` is missing; give the address to listen on"))?;
    let listener = Listener {
        label,
        listen,
        intercepts: None,
        mesh: None,
        protocol,
        accept_proxy,
        resumption,
        limits,
        mode,
    };
    locate(table, listener.check(joined))?;
    let redirect = locate(table, redirect.listener_for(&listener))?;
    Ok((listener, redirect))
}

pub(crate) fn limits(table: &mut Table<'_>) -> Result<Limits> {
    Ok(Limits {
        handshake_timeout: table.one("handshake_timeout", settings::timeout)?,
        dial_timeout: table.one("dial_timeout", settings::timeout)?,
        idle_timeout: table.one("idle_timeout", str::parse)?,
        write_timeout: table.one("write_timeout", str::parse)?,
        keepalive: table.one("keepalive", str::parse)?,
        max_connections: table.one("max_connections", str::parse)?,
        mss: table.one("mss", str::parse)?,
    })
}

fn serve(table: &mut Table<'_>, protocol: Protocol, joined: bool) -> Result<Mode> {
    let defaults = route(table, &Route::default(), joined)?;
    let route_tables = table.tables("route")?;
    table.finish()?;

    let mut routes: Vec<Route> = Vec::new();
    let mut names = HashSet::new();
    for mut table in route_tables {
        let sni = table.list("sni", sni)?;
        let mut route = route(&mut table, &defaults, joined)?;
        table.finish()?;
        route.sni = sni.ok_or_else(|| {
            table.error("`sni` is missing; give the names that this route serves")
        })?;
        if let Some(name) = route.sni.iter().find(|name| names.contains(*name)) {
            return Err(table.error_at("sni", format_args!("another route already has {name}")));
        }
        locate(&table, route.check(protocol, joined))?;
        names.extend(route.sni.clone());
        routes.push(route);
    }
    // Beside routes, a listener without an upstream of its own refuses every other name.
    if routes.is_empty() || !defaults.forward.to.is_empty() {
        locate(table, defaults.check(protocol, joined))?;
        routes.push(defaults);
    } else if !defaults.http.paths.is_empty() {
        let problem = "routes don't inherit these; write [[serve.route.path]] under each route";
        return Err(table.error_at("path", problem));
    }
    Ok(Mode::Serve(routes))
}

/// Reads the keys that a listener and its routes share. What is left out comes from `inherited`.
fn route(table: &mut Table<'_>, inherited: &Route, joined: bool) -> Result<Route> {
    let Route { tls, forward, http, .. } = inherited.clone();
    let own_certificates = certificates(table)?;
    let acme = acme::read(table, tls.acme.clone(), own_certificates.is_some())?;
    let names = if own_certificates.is_some() { Vec::new() } else { tls.names.clone() };
    let (allow, client_ca) = (table.list("allow", str::parse)?, paths(table, "client_ca")?);
    // These are one choice, so a route that makes it drops what it inherited of the other.
    let public = table.one("public", switch)?;
    let (tls, public) = match public {
        Some(true) => (
            ServerTls {
                allow: Vec::new(),
                client_ca: Vec::new(),
                revocation: Revocation::default(),
                ..tls
            },
            true,
        ),
        Some(false) => (tls, false),
        None => {
            let public = tls.public && allow.is_none() && client_ca.is_none();
            (tls, public)
        }
    };
    let tls = ServerTls {
        policy: policy(table)?.or(tls.policy),
        certificates: own_certificates.unwrap_or(tls.certificates),
        acme,
        names: table.list("name", str::parse)?.unwrap_or(names),
        client_ca: client_ca.unwrap_or(tls.client_ca),
        revocation: revocation(table, tls.revocation)?,
        allow: allow.unwrap_or(tls.allow),
        public,
        alpn: table.list("alpn", settings::alpn)?.unwrap_or(tls.alpn),
        links: links::read(table, tls.links)?,
    };
    let forward = self::forward(table, forward, joined)?;
    let http = http::read(table, http, &forward, joined)?;
    Ok(Route { sni: Vec::new(), tls, forward, http })
}

/// Reads the keys about an upstream. What is left out comes from `forward`.
fn forward(table: &mut Table<'_>, forward: Forward, joined: bool) -> Result<Forward> {
    let upstream_tls = table.table("upstream_tls")?.map(|mut table| {
        let tls = client_tls(&mut table, forward.tls.clone().unwrap_or_default(), joined)?;
        table.finish().map(|()| tls)
    });
    Ok(Forward {
        to: upstreams(table)?.unwrap_or(forward.to),
        balance: table.one("balance", str::parse)?.unwrap_or(forward.balance),
        health_check: balancing::health_check(table, forward.health_check)?,
        tls: upstream_tls.transpose()?.or(forward.tls),
        send_proxy: table.one("send_proxy", switch)?.unwrap_or(forward.send_proxy),
        links: Links::default(),
    })
}

fn connect(table: &mut Table<'_>, joined: bool) -> Result<Mode> {
    let to = upstreams(table)?;
    let balance = table.one("balance", str::parse)?.unwrap_or_default();
    let health_check = balancing::health_check(table, HealthCheck::default())?;
    let tls = client_tls(table, ClientTls::default(), joined)?;
    let links = links::read(table, Links::default())?;
    let send_proxy = table.one("send_proxy", switch)?.unwrap_or(false);
    let public = table.one("public", switch)?.unwrap_or(false);
    table.finish()?;
    let to = to.ok_or_else(|| table.error("`to` is missing; give the server's HOST:PORT"))?;
    locate(table, links.check_dialling(&tls, joined))?;
    Ok(Mode::Connect {
        forward: Box::new(Forward { to, balance, health_check, tls: Some(tls), send_proxy, links }),
        public,
    })
}

fn client_tls(table: &mut Table<'_>, inherited: ClientTls, joined: bool) -> Result<ClientTls> {
    // These two are one choice, so a route that sets either drops what it inherited of the other.
    let (ca, system_roots) = match (paths(table, "ca")?, table.one("system_roots", switch)?) {
        (None, None) => (inherited.ca, inherited.system_roots),
        (None, Some(false)) => (inherited.ca, false),
        (ca, system_roots) => (ca.unwrap_or_default(), system_roots.unwrap_or(false)),
    };
    let tls = ClientTls {
        policy: policy(table)?.or(inherited.policy),
        server_name: table.one("server_name", settings::server_name)?.or(inherited.server_name),
        ca,
        system_roots,
        revocation: revocation(table, inherited.revocation)?,
        certificates: certificates(table)?.unwrap_or(inherited.certificates),
        alpn: table.list("alpn", settings::alpn)?.unwrap_or(inherited.alpn),
    };
    locate(table, tls.check(joined))?;
    Ok(tls)
}

pub(crate) fn revocation(table: &mut Table<'_>, inherited: Revocation) -> Result<Revocation> {
    let sources = table.list("crl", str::parse)?;
    let resolve = |source| match source {
        CrlSource::File(path) => CrlSource::File(table.resolve(&path)),
        url => url,
    };
    Ok(Revocation {
        crl: sources.map_or(inherited.crl, |all| all.into_iter().map(resolve).collect()),
        issuers: paths(table, "crl_issuer")?.unwrap_or(inherited.issuers),
        refresh: table.one("crl_refresh", toml_file::duration)?.or(inherited.refresh),
        grace: table.one("crl_grace", toml_file::duration)?.or(inherited.grace),
    })
}

pub(crate) fn certificates(table: &mut Table<'_>) -> Result<Option<Vec<CertificateFiles>>> {
    let chains = paths(table, "cert")?;
    let keys = table.list("key", |key| Ok::<_, Infallible>(PathBuf::from(key)))?;
    let place = |key: PathBuf| if Pkcs11Uri::is(&key) { key } else { table.resolve(&key) };
    let keys = keys.map(|keys| keys.into_iter().map(place).collect());
    let pairs = CertificateFiles::pair(chains.unwrap_or_default(), keys.unwrap_or_default());
    let (mut pairs, passphrase_file) = (locate(table, pairs)?, passphrase_file(table)?);
    if pairs.is_empty() && passphrase_file.is_some() {
        return Err(table.error_at(
            "passphrase_file",
            "put it beside `cert`, or at the top of the file for every key",
        ));
    }
    pairs.iter_mut().for_each(|pair| pair.passphrase_file.clone_from(&passphrase_file));
    Ok(Some(pairs).filter(|pairs| !pairs.is_empty()))
}

fn passphrase_file(table: &mut Table<'_>) -> Result<Option<PathBuf>> {
    Ok(table.one("passphrase_file", str::parse::<PathBuf>)?.map(|path| table.resolve(&path)))
}

pub(crate) fn policy(table: &mut Table<'_>) -> Result<Option<PolicySource>> {
    Ok(table.one("policy", str::parse)?.map(|policy| match policy {
        PolicySource::File(path) => PolicySource::File(table.resolve(&path)),
        built_in => built_in,
    }))
}

pub(crate) fn paths(table: &mut Table<'_>, key: &'static str) -> Result<Option<Vec<PathBuf>>> {
    let paths = table.list(key, |path| Ok::<_, Infallible>(PathBuf::from(path)))?;
    Ok(paths.map(|paths| paths.iter().map(|path| table.resolve(path)).collect()))
}

fn listen_address(table: &mut Table<'_>, key: &'static str) -> Result<Option<ListenAddress>> {
    Ok(table.one(key, str::parse)?.map(|address| match address {
        ListenAddress::Unix(path) => ListenAddress::Unix(table.resolve(&path)),
        tcp => tcp,
    }))
}

fn upstreams(table: &mut Table<'_>) -> Result<Option<Vec<UpstreamAddress>>> {
    let addresses = table.list("to", str::parse)?;
    let resolve = |address| match address {
        UpstreamAddress::Unix(path) => UpstreamAddress::Unix(table.resolve(&path)),
        tcp => tcp,
    };
    Ok(addresses.map(|addresses| addresses.into_iter().map(resolve).collect()))
}

pub(crate) fn locate<T>(table: &Table<'_>, checked: std::result::Result<T, Conflict>) -> Result<T> {
    checked.map_err(|Conflict(key, problem)| table.error_at(key, problem))
}

pub(crate) fn switch(text: &str) -> std::result::Result<bool, String> {
    text.to_ascii_lowercase().parse().map_err(|_| format!("write true or false, not {text:?}"))
}

fn sni(text: &str) -> std::result::Result<String, String> {
    match text.parse() {
        Ok(SubjectName::Dns(name)) => Ok(name),
        _ => Err(format!("{text:?} isn't a host name, such as api.example or *.example")),
    }
}

pub(crate) fn label(text: &str) -> std::result::Result<String, &'static str> {
    if (1..=64).contains(&text.chars().count()) && !text.contains(char::is_control) {
        Ok(text.to_owned())
    } else {
        Err("give 1 to 64 characters on one line")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(text: &str) -> std::result::Result<Settings, String> {
        toml_file::parse(Path::new("etc/q.toml"), text, |root| parse(root, false))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn routes_inherit_what_they_leave_out() {
        let read = settings(
            "[[serve]]\nlisten = 443\nclient_ca = 'ca.crt'\nallow = 'a'\nsend_proxy = true\n\
             [[serve.route]]\nsni = 'X.test'\nto = ['unix:x.sock', 'db:1']\nallow = ['b', 'c']",
        );
        let Mode::Serve(routes) = &read.unwrap().listeners[0].mode else { panic!("not serving") };
        let [route] = &routes[..] else { panic!("other names should have no route") };
        assert_eq!(route.sni, ["x.test"]);
        assert_eq!(route.tls.client_ca, [Path::new("etc/ca.crt")]);
        assert_eq!(route.tls.allow, ["b".parse().unwrap(), "c".parse().unwrap()]);
        assert_eq!(route.forward.to[0].to_string(), "unix:etc/x.sock");
        assert!(route.forward.send_proxy);
    }

    #[test]
    fn a_routes_upstream_tls_keeps_the_listeners_policy_and_ca() {
        let read = settings(
            "[[serve]]\nlisten = 1\nupstream_tls = { policy = 'cnsa2', ca = 'ca.crt' }\n\
             [[serve.route]]\nsni = 'a'\nto = 2\nupstream_tls.server_name = 'b'",
        );
        let tls = read.unwrap().listeners[0].forwards()[0].tls.clone().unwrap();
        assert_eq!(tls.policy.unwrap().load().unwrap().name(), "cnsa2");
        assert_eq!(tls.ca, [Path::new("etc/ca.crt")]);
    }

    #[test]
    fn mistakes_name_the_line_and_the_fix() {
        for (text, expected) in [
            ("", "1: no listeners"),
            ("[[server]]", "1: unknown key `server` (did you mean `serve`?)"),
            ("[[serve]]\nlisen = 1", "2: unknown key `lisen` (did you mean `listen`?)"),
            (
                "[[serve]]\nlisten = 1\nclient-ca = 'c'",
                "3: unknown key `client-ca` (did you mean `client_ca`?)",
            ),
            ("\n[[serve]]\nto = 1", "2: `listen` is missing"),
            ("[[serve]]\nlisten = 1\nallow = 'a'", "3: `allow`: names prove nothing without a CA"),
            ("[[serve]]\nlisten = 1\nclient_ca = 'c'\nallow = []", "4: `allow` is empty"),
            (
                "[[serve]]\nlisten = 1\npolicy = 'hybird'",
                "3: `policy`: no built-in policy is named \"hybird\" (did you mean `hybrid`?)",
            ),
            (
                "[[serve]]\nlisten = 1\ncert = ['a', 'b']\nkey = 'k'",
                "4: `key`: 1 for 2 certificates",
            ),
            (
                "[[serve]]\nlisten = 1\n[[connect]]\nlisten = 1\nto = 2",
                "4: `listen`: another listener",
            ),
            ("[[connect]]\nlisten = 1\nto = 1", "3: `to`: this is the listener's own address"),
            (
                "[[connect]]\nlisten = 1\nto = 'localhost:1'",
                "3: `to`: this is the listener's own address",
            ),
            ("[[connect]]\nlisten = 1", "1: `to` is missing"),
            ("[[connect]]\nlisten = 1\nbalance = 'random'", "3: `balance`: write failover, "),
            ("[[connect]]\nlisten = 1\nhealth_check = 'http'", "3: `health_check`: write tcp, "),
            (
                "[[connect]]\nlisten = 1\nto = 2\nhealth_check_fall = 2",
                "4: `health_check_fall`: nothing is checked",
            ),
            (
                "[[serve]]\nlisten = 1\nto = 2\nhealth_check = 'tls'",
                "4: `health_check`: the upstream is reached in cleartext",
            ),
            (
                "[[serve]]\nlisten = 1\nto = 2\nprotocol = 'postgres'\nhealth_check = '/up'",
                "5: `health_check`: PostgreSQL doesn't speak HTTP",
            ),
            (
                "[[serve]]\nlisten = 1\n[[serve.route]]\nsni = 'a'\n[[serve.route]]\nsni = 'A'",
                "6: `sni`: another route already has a",
            ),
            (
                "[[serve]]\nlisten = 1\nto = 2\n[serve.upstream_tls]\nCA = 'c'",
                "5: unknown key `CA` (did you mean `ca`?)",
            ),
        ] {
            let error = settings(text).err().unwrap();
            assert!(error.starts_with(&format!("etc/q.toml:{expected}")), "{error}");
        }
    }
}
