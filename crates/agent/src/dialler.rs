//! Reaching a control plane.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use qshield_fleet::Address;
use qshield_fleet::keys::KeyUpdate;
use qshield_fleet::names::CONTROL_PLANE;
use qshield_fleet::node::messages::{ALPN, FromControlPlane, HANDSHAKE_TIMEOUT, Request};
use qshield_net::framed::{self, Framed};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::{
    Client, ClientSettings, Failure, Policy, ServerName, TlsStream, connect_unverified,
};
use tokio::net::TcpStream;
use tokio::time::timeout;

const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Dialler(Client);

impl Dialler {
    /// Credentials that the policy forbids are passed over.
    pub(crate) fn new(
        policy: Policy,
        trust: Arc<TrustStore>,
        credentials: Vec<CertifiedKey>,
        alpn: &[&str],
    ) -> Result<Self> {
        let settings = ClientSettings {
            policy: Arc::new(policy),
            trust,
            server_name: ServerName::try_from(CONTROL_PLANE)?,
            credentials,
            resumption: false,
            alpn: alpn.iter().map(ToString::to_string).collect(),
            follows_fleet: false,
        };
        Ok(Self(Client::new(settings, &mut Vec::new())?))
    }

    /// Uses no lattice algorithm, for a caller that doesn't know yet whether the fleet has banned them.
    pub(crate) fn lattice_free(trust: Arc<TrustStore>, alpn: &[&str]) -> Result<Self> {
        Self::new(Policy::control_channel([]), trust, Vec::new(), alpn)
    }

    pub(crate) async fn dial(&self, address: &Address) -> Result<TlsStream<TcpStream>> {
        let dial = async {
            let socket = reach(address).await?;
            let handshake = timeout(HANDSHAKE_TIMEOUT, Box::pin(self.0.connect(socket)));
            anyhow::Ok(handshake.await.context("it didn't finish the handshake in time")??)
        };
        dial.await.with_context(|| address.to_string())
    }

    /// The first that answers. The error is the last one's, unless one wasn't trusted.
    pub(crate) async fn dial_any(&self, addresses: &[Address]) -> Result<TlsStream<TcpStream>> {
        let mut failure = anyhow::anyhow!("there is no address to dial");
        for address in addresses {
            match self.dial(address).await {
                Ok(stream) => return Ok(stream),
                Err(_) if is_untrusted(&failure) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// Asks whoever is at this address, so nothing in the answer counts until it has been verified.
pub(crate) async fn fetch_keys(address: &Address) -> Result<KeyUpdate> {
    let fetch = async {
        let (name, policy) = (ServerName::try_from(CONTROL_PLANE)?, Policy::control_channel([]));
        let stream = connect_unverified(reach(address).await?, name, &policy, &[ALPN]).await?;
        let mut channel = Framed::new(stream, framed::MAX_BYTES);
        channel.send(&Request::Keys).await?;
        match channel.receive().await? {
            FromControlPlane::Keys(update) => Ok(update),
            _ => anyhow::bail!("the control plane's answer makes no sense"),
        }
    };
    timeout(HANDSHAKE_TIMEOUT, Box::pin(fetch)).await.context("no answer")?
}

/// Whether a dial failed as it would after a rotation of the control plane's CAs.
pub(crate) fn is_untrusted(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<qshield_tls::Error>()
        .is_some_and(|tls| tls.failure == Failure::Certificate)
}

async fn reach(address: &Address) -> Result<TcpStream> {
    let socket = timeout(DIAL_TIMEOUT, TcpStream::connect(address.to_string()))
        .await
        .context("no answer")??;
    socket.set_nodelay(true)?;
    Ok(socket)
}

pub(crate) type Channel = Framed<TlsStream<TcpStream>>;
