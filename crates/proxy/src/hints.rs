//! Start-up hints: how to reach a listener whose certificates come from the local CA.

use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use qshield_crypto::Algorithm;
use qshield_crypto::algorithm::{self as alg, X25519MLKEM768};
use qshield_net::address::ListenAddress;
use qshield_pki::LocalCa;
use qshield_tls::{PolicySource, Server};

use crate::config::settings::{Listener, Mode, Protocol, Route};
use crate::state::service::Service;

const CURL_TIMEOUT: Duration = Duration::from_secs(2);
/// The port that the suggested `connect` listens on.
const CONNECT_PORT: u16 = 9080;

static CURL_IS_POST_QUANTUM: LazyLock<bool> =
    LazyLock::new(|| curl_version().is_some_and(|version| has_openssl_3_5(&version)));

/// The lines to log. The first command among them works with the curl that is installed.
pub(crate) fn for_listener(
    home: &Path,
    address: &ListenAddress,
    listener: &Listener,
    service: &Service,
) -> Vec<String> {
    let (Some(root), Mode::Serve(routes)) = (service.local_root, &listener.mode) else {
        return Vec::new();
    };
    let bundle = quote(&LocalCa::bundle_path(home).to_string_lossy());
    let mut hints = vec![format!(
        "no certificate was given, so the local CA made them; clients trust {bundle}"
    )];
    let local = routes
        .iter()
        .zip(&service.routes)
        .filter(|(route, ready)| route.tls.names_no_certificate() && !ready.requires_qkd());
    let first = local.min_by_key(|(route, _)| !route.sni.is_empty());
    let Some((route, Some(server))) = first.map(|(route, ready)| (route, &ready.server)) else {
        return hints;
    };
    let name = route.sni.first().map_or("localhost".to_owned(), |name| name.replace('*', "www"));
    let mut connect = connect_command(address, &name, route, &bundle);
    let client_files = if route.tls.client_ca.is_empty() { "" } else { " --cert FILE --key FILE" };
    connect += client_files;

    let tcp = match address {
        ListenAddress::Tcp(tcp) if listener.protocol != Protocol::Postgres => *tcp,
        _ => {
            let postgres = listener.protocol == Protocol::Postgres;
            let protocol = if postgres { " --protocol postgres" } else { "" };
            hints.push(format!("any client can connect through this: {connect}{protocol}"));
            return hints;
        }
    };
    let curl = |flags: &str| curl_command(tcp, &name, &format!("{bundle}{client_files}{flags}"));
    let takes_old_clients = accepts(server, &alg::X25519, &[&alg::ECDSA_P256]);
    match new_curl_flags(server) {
        _ if takes_old_clients => hints.push(format!("try it: {}", curl(""))),
        Some(flags) if *CURL_IS_POST_QUANTUM => hints.push(format!("try it: {}", curl(&flags))),
        flags => {
            let which = if flags.is_some() { "the installed curl" } else { "curl" };
            hints.push(format!(
                "{which} can't connect under policy {}, so go through `connect`; try it: \
                 {connect} & curl --retry 3 --retry-connrefused http://127.0.0.1:{CONNECT_PORT}/",
                server.policy().name()
            ));
            hints.extend(flags.map(|flags| {
                format!("a curl on OpenSSL 3.5 or later connects directly: {}", curl(&flags))
            }));
        }
    }
    if takes_old_clients || accepts(server, &X25519MLKEM768, COMMON_SIGNATURES) {
        let root = LocalCa::root_path(home, root);
        hints.push(format!(
            "for Chromium, import {} at chrome://certificate-manager",
            root.display()
        ));
    }
    hints
}

/// Those that both Chromium and OpenSSL 3.5 accept from a server.
const COMMON_SIGNATURES: &[&Algorithm] =
    &[&alg::ML_DSA_44, &alg::ML_DSA_65, &alg::ML_DSA_87, &alg::ECDSA_P256, &alg::ECDSA_P384];

fn accepts(server: &Server, group: &Algorithm, signatures: &[&Algorithm]) -> bool {
    server.policy().key_exchange().contains(&group)
        && server.credentials().any(|chain| signatures.contains(&chain.key().algorithm()))
}

/// What a curl on OpenSSL 3.5 needs to connect, if it can. By default it offers only one hybrid.
fn new_curl_flags(server: &Server) -> Option<String> {
    if accepts(server, &X25519MLKEM768, COMMON_SIGNATURES) {
        return Some(String::new());
    }
    let mut groups = server.policy().key_exchange().iter();
    groups
        .find(|group| **group != &alg::X25519HQC3 && accepts(server, group, COMMON_SIGNATURES))
        .map(|group| format!(" --curves {}", group.name()))
}

fn curl_command(address: SocketAddr, name: &str, flags: &str) -> String {
    let redirect = match local_target(address) {
        target if target == format!("{name}:{}", address.port()) => String::new(),
        target => format!(" --connect-to {}", quote(&format!("::{target}"))),
    };
    format!("curl --cacert {flags}{redirect} https://{name}:{}/", address.port())
}

fn connect_command(address: &ListenAddress, name: &str, route: &Route, bundle: &str) -> String {
    let to = match address {
        ListenAddress::Tcp(address) => local_target(*address),
        ListenAddress::Unix(_) => address.to_string(),
    };
    let mut command =
        format!("qshield connect --listen {CONNECT_PORT} --to {} --ca {bundle}", quote(&to));
    if !to.starts_with(&format!("{name}:")) {
        command += &format!(" --server-name {name}");
    }
    match &route.tls.policy {
        Some(PolicySource::BuiltIn(policy)) => format!("{command} --policy {}", policy.name()),
        Some(PolicySource::File(file)) => {
            let file = std::path::absolute(file).unwrap_or_else(|_| file.clone());
            format!("{command} --policy {}", quote(&file.to_string_lossy()))
        }
        None => command,
    }
}

/// The address at which a client on this host reaches the listener.
fn local_target(address: SocketAddr) -> String {
    if address.ip().is_unspecified() || address.ip() == std::net::Ipv4Addr::LOCALHOST {
        return format!("localhost:{}", address.port());
    }
    address.to_string()
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).unwrap_or_default().into_owned()
}

fn curl_version() -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args(["--disable", "--version"]).stdin(Stdio::null()).stderr(Stdio::null());
    let (mut child, start) = (curl.stdout(Stdio::piped()).spawn().ok()?, Instant::now());
    while child.try_wait().ok()?.is_none() {
        if start.elapsed() > CURL_TIMEOUT {
            let _ = child.kill();
            let _ = child.wait();
            return None;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    std::io::read_to_string(child.stdout?).ok()
}

/// A TLS library that curl doesn't use by default is in parentheses, and doesn't count.
fn has_openssl_3_5(curl_version: &str) -> bool {
    let openssl = curl_version.split_whitespace().find_map(|word| word.strip_prefix("OpenSSL/"));
    let numbers = openssl.unwrap_or_default().split('.').map_while(|part| part.parse::<u32>().ok());
    numbers.ge([3, 5])
}
