//! The client's side of logging in.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use hyper::Request;
use hyper::header::{CONTENT_TYPE, HOST};
use qshield_net::address::UpstreamAddress;
use qshield_net::http1;
use qshield_pki::{CertifiedKey, Usage};
use qshield_tls::{Client, TlsStream};
use serde::de::DeserializeOwned;

use super::file_cache::{FileCache, Loader};
use crate::auth::challenge::{
    self, CHALLENGE_PATH, Challenge, EXPORTER_LABEL, PROOF_PATH, Proof, TOKEN_PATH,
};
use crate::auth::token::{Granted, PREFIX, decode, encode};
use crate::config::http::HTTP1;
use crate::config::settings::{CertificateFiles, ClientTls, Limits};
use crate::io::dial::{Origin, dial};
use crate::io::socket::Socket;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 64 << 10;

pub struct Fetch {
    pub gateway: UpstreamAddress,
    /// Its `certificates` are ignored in favour of `identity`.
    pub tls: ClientTls,
    pub identity: CertificateFiles,
    pub login: Login,
}

/// How a client proves its certificate.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Login {
    Challenge,
    MutualTls,
}

struct Channel {
    http: http1::Client<TlsStream<Socket>>,
    host: String,
}

impl Fetch {
    /// Also gives what is worth a warning.
    pub fn run(mut self, home: Option<&Path>) -> Result<(Granted, Vec<String>)> {
        let nothing = FileCache::default();
        let mut loader = Loader::new(home, true, FileCache::default(), &nothing);
        let credential = loader.credential(&self.identity, Usage::Client)?;
        self.tls.certificates =
            Vec::from_iter((self.login == Login::MutualTls).then(|| self.identity.clone()));
        let gateways = std::slice::from_ref(&self.gateway);
        let mut settings =
            loader.client_settings(&self.tls, gateways, false, &[HTTP1.to_owned()])?;
        let client = Client::new(settings.swap_remove(0), &mut loader.warnings)?.naming_its_cas();

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let granted = runtime
            .block_on(async {
                tokio::time::timeout(TIME_LIMIT, self.log_in(&client, &credential)).await
            })
            .unwrap_or_else(|_| Err(anyhow!("no token within {} seconds", TIME_LIMIT.as_secs())))
            .with_context(|| self.gateway.to_string())?;
        Ok((granted, loader.warnings))
    }

    async fn log_in(&self, client: &Client, credential: &CertifiedKey) -> Result<Granted> {
        let transport = dial(&self.gateway, Origin::Any, &Limits::default()).await;
        let stream = client.connect(Socket::new(transport.context("can't connect")?)).await?;
        let name = stream.session().server_name.clone().unwrap_or_default();
        let exporter = stream.exporter(EXPORTER_LABEL);
        let http = http1::Client::new(stream).await?;
        let is_ipv6 = name.contains(':');
        let mut channel =
            Channel { http, host: if is_ipv6 { format!("[{name}]") } else { name.to_string() } };

        let granted: Granted = match self.login {
            Login::MutualTls => channel.post(TOKEN_PATH, Vec::new()).await?,
            Login::Challenge => {
                let exporter =
                    exporter.context("a challenge needs TLS 1.3; use `--login mutual-tls`")?;
                let Challenge { nonce } = channel.post(CHALLENGE_PATH, Vec::new()).await?;
                let bytes = decode(&nonce).and_then(|bytes| bytes.try_into().ok());
                let message =
                    challenge::message(&name, &bytes.context("its nonce is malformed")?, &exporter);
                let signature = encode(&credential.key().sign(&message)?);
                let proof = Proof { chain: credential.chain_pem()?, nonce, signature };
                channel.post(PROOF_PATH, serde_json::to_vec(&proof)?).await?
            }
        };
        // Scripts put it in commands and headers.
        let token = granted.access_token.strip_prefix(PREFIX);
        if token.is_none_or(|rest| rest.split('.').any(|part| decode(part).is_none())) {
            bail!("its answer isn't a qshield token");
        }
        Ok(granted)
    }
}

impl Channel {
    async fn post<T: DeserializeOwned>(&mut self, path: &str, body: Vec<u8>) -> Result<T> {
        let request =
            Request::post(path).header(HOST, &self.host).header(CONTENT_TYPE, "application/json");
        let response = self.http.send(request.body(body.into())?, MAX_ANSWER_BYTES).await;
        let (status, bytes) = response.map_err(anyhow::Error::from_boxed)?;
        let unexpected = "it doesn't answer as a qshield route with `tokens` would";
        if status.is_success() {
            return serde_json::from_slice(&bytes).map_err(|_| anyhow!(unexpected));
        }
        let refusal: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        bail!("{}: {}", status, refusal["message"].as_str().unwrap_or(unexpected))
    }
}
