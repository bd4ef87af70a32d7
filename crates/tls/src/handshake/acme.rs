//! Both ends of ACME's TLS-ALPN-01 (RFC 8737).
//!
//! Its handshake carries nothing and protects nothing, so no policy applies. Neither function gives
//! out a stream, so a connection that came this way can go no further.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{Connection, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::hello::send_queued_alert;
use super::peek::connect_unverified;
use crate::offload::Signing;
use crate::stream::{self, poll_send};
use crate::{Error, Failure, Hello, Policy};

pub const ALPN: &str = "acme-tls/1";

/// Shows this certificate, whose key is in PKCS#8, and closes.
pub async fn answer<IO: AsyncRead + AsyncWrite + Unpin>(
    hello: Hello<IO>,
    certificate: Vec<u8>,
    key: Vec<u8>,
) -> Result<(), Error> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let key = provider.key_provider.load_private_key(PrivatePkcs8KeyDer::from(key).into())?;
    let shown = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.into()], key));
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(shown));
    config.alpn_protocols = vec![ALPN.into()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;

    let Hello { mut io, accepted, .. } = hello;
    let connection = match accepted.into_connection(Arc::new(config)) {
        Ok(connection) => Box::new(connection.into()),
        Err((error, alert)) => {
            send_queued_alert(&mut io, alert).await;
            return Err(error.into());
        }
    };
    let no_turn = |_: &Connection| None::<std::future::Ready<()>>;
    let (mut connection, _) =
        stream::handshake(&mut io, connection, Signing::Quick, no_turn).await?;
    connection.send_close_notify();
    // A validator may hang up as soon as it has the certificate.
    let _ = std::future::poll_fn(|cx| poll_send(&mut io, &mut connection, cx)).await;
    let _ = io.shutdown().await;
    Ok(())
}

/// Gives the certificate that a server shows for this protocol, unverified.
pub async fn ask<IO: AsyncRead + AsyncWrite + Unpin>(
    io: IO,
    name: ServerName<'static>,
) -> Result<CertificateDer<'static>, Error> {
    let policy = Policy::named("compatible").map_err(|why| Error::new(Failure::Policy, why))?;
    let mut stream = connect_unverified(io, name, &policy, &[ALPN]).await?;
    let _ = stream.shutdown().await;
    let shown = stream.connection().peer_certificates().and_then(<[_]>::first);
    let shown = shown.filter(|_| stream.alpn() == Some(ALPN.as_bytes())).cloned();
    shown.ok_or_else(|| {
        Error::new(Failure::Policy, "the server didn't agree to the protocol acme-tls/1")
    })
}
