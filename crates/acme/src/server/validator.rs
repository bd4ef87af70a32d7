//! Checking a challenge, only ever at addresses in the operator's networks.

use std::net::SocketAddr;
use std::time::Duration;

use hyper::Request;
use ipnet::IpNet;
use qshield_fetch::Url;
use qshield_net::address::canonical;
use qshield_pki::{Certificate, Fingerprint, SubjectName};
use qshield_tls::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::problem::{Problem, Result};
use crate::protocol::{ChallengeKind, HTTP_PATH, validation_name};

const TIME_LIMIT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: usize = 4;
const MAX_BODY_BYTES: usize = 4 << 10;
/// RFC 8737's extension, which holds a hash of the key authorization.
const ACME_IDENTIFIER: &str = "1.3.6.1.5.5.7.1.31";

pub struct Validator {
    pub networks: Vec<IpNet>,
    pub http_port: u16,
    pub tls_port: u16,
}

pub(super) struct Challenge {
    pub(super) kind: ChallengeKind,
    pub(super) name: SubjectName,
    pub(super) token: String,
    pub(super) thumbprint: String,
}

impl Validator {
    pub(super) async fn check(&self, challenge: &Challenge) -> Result<()> {
        let Challenge { kind, name, token, thumbprint } = challenge;
        let expected = format!("{token}.{thumbprint}");
        let whole = async {
            match kind {
                ChallengeKind::Http => {
                    let stream = self.connect(name, self.http_port).await?;
                    check_http(stream, name, self.http_port, token, &expected).await
                }
                ChallengeKind::TlsAlpn => {
                    check_tls(self.connect(name, self.tls_port).await?, name, &expected).await
                }
            }
        };
        let late = format!("{name} gave no answer within {} seconds", TIME_LIMIT.as_secs());
        timeout(TIME_LIMIT, Box::pin(whole))
            .await
            .unwrap_or_else(|_| Err(Problem::new("connection", late)))
    }

    /// It dials the very addresses that it checked, so DNS can't change in between.
    async fn connect(&self, name: &SubjectName, port: u16) -> Result<TcpStream> {
        let found = lookup_host((name.to_string(), port)).await;
        let found = found
            .map_err(|why| Problem::new("dns", format_args!("can't look up {name}: {why}")))?;
        let is_permitted = |to: &SocketAddr| {
            !to.ip().is_unspecified()
                && self.networks.iter().any(|network| network.contains(&to.ip()))
        };
        let mut problem =
            format!("{name} has no address in the networks that this CA validates in");
        for address in found.map(canonical).filter(is_permitted).take(MAX_ADDRESSES) {
            match timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
                .await
                .map_err(Into::into)
                .flatten()
            {
                Ok(stream) => return Ok(stream),
                Err(why) => problem = format!("can't connect to {name} at {address}: {why}"),
            }
        }
        Err(Problem::new("connection", problem))
    }
}

/// No message quotes the answer, or a client could read other services through us.
async fn check_http(
    stream: TcpStream,
    name: &SubjectName,
    port: u16,
    token: &str,
    expected: &str,
) -> Result<()> {
    let host = if name.to_string().contains(':') { format!("[{name}]") } else { name.to_string() };
    let port = if port == 80 { String::new() } else { format!(":{port}") };
    let url: Url =
        format!("http://{host}{port}{HTTP_PATH}{token}").parse().map_err(Problem::malformed)?;
    let response = qshield_fetch::exchange(stream, &url, Request::default(), MAX_BODY_BYTES).await;
    let response =
        response.map_err(|why| Problem::new("connection", format_args!("{url}: {why:#}")))?;
    let problem = match response.status() {
        hyper::StatusCode::OK if response.body().trim_ascii_end() == expected.as_bytes() => {
            return Ok(());
        }
        hyper::StatusCode::OK => "something other than the key authorization".to_owned(),
        status if status.is_redirection() => format!("{status}, and redirects aren't followed"),
        status => status.to_string(),
    };
    Err(Problem::new("incorrectResponse", format_args!("{url} answered {problem}")))
}

async fn check_tls(stream: TcpStream, name: &SubjectName, expected: &str) -> Result<()> {
    let server_name = ServerName::try_from(validation_name(name)).map_err(Problem::malformed)?;
    let shown = qshield_tls::acme::ask(stream, server_name).await;
    let shown = shown.map_err(|why| Problem::new("tls", format_args!("{name}: {why}")))?;
    // An OCTET STRING of 32 bytes.
    let digest = [&[4, 32][..], &Fingerprint::of(expected.as_bytes()).0].concat();
    let is_right = |leaf: Certificate| {
        leaf.has_only_name(name) && leaf.critical_extension(ACME_IDENTIFIER) == Some(&digest[..])
    };
    let wrong = format!(
        "{name} didn't show a certificate with that name alone and the key authorization's hash"
    );
    let is_valid = Certificate::from_der(shown).is_ok_and(is_right);
    is_valid.then_some(()).ok_or_else(|| Problem::new("incorrectResponse", wrong))
}
