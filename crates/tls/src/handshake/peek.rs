//! Unverified handshakes, for the scanner, the kubelet's probes, a fleet's signed key sets, and ACME's validation.

use std::io::{Read, Write};
use std::sync::{Arc, OnceLock};

use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use qshield_pki::Usage;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ClientConnection, Connection, DigitallySignedStruct, Error, SignatureScheme,
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::groups::provider;
use crate::offload::Signing;
use crate::stream::{self, Polled, pending_if_blocked, poll_send};
use crate::{PROBE_MARK, Policy, Session, TlsStream};

/// Keeps the chain, and verifies nothing.
#[derive(Debug)]
struct Collector {
    takes_post_quantum: bool,
    /// Otherwise it fails the handshake at the chain.
    finishes: bool,
    chain: OnceLock<Vec<Vec<u8>>>,
}

/// Gives the chain, leaf first and unverified. `group` must be one that qshield implements.
pub async fn peek_at_chain(
    io: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
    group: &'static Algorithm,
    takes_post_quantum: bool,
) -> Option<Vec<Vec<u8>>> {
    let collector =
        Arc::new(Collector { takes_post_quantum, finishes: false, chain: OnceLock::new() });
    exchange(io, name, group, collector.clone(), b"").await;
    collector.chain.get().cloned()
}

/// Gives the first byte of an unverified server's answer, so `request` must hold no secret.
pub async fn peek_at_answer(
    io: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
    group: &'static Algorithm,
    request: &[u8],
) -> Option<u8> {
    let collector = Collector { takes_post_quantum: true, finishes: true, chain: OnceLock::new() };
    exchange(io, name, group, Arc::new(collector), request).await
}

/// Whatever the server's certificate: for a program in the caller's own pod, or an answer that is signed.
pub async fn connect_unverified<IO: AsyncRead + AsyncWrite + Unpin>(
    mut io: IO,
    name: ServerName<'static>,
    policy: &Policy,
    alpn: &[&str],
) -> Result<TlsStream<IO>, crate::Error> {
    let collector = Collector { takes_post_quantum: true, finishes: true, chain: OnceLock::new() };
    let mut config =
        ClientConfig::builder_with_provider(provider(policy, policy.key_exchange(), false))
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(collector))
            .with_no_client_auth();
    config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
    let connection = Box::new(ClientConnection::new(Arc::new(config), name)?.into());
    let no_turn = |_: &Connection| None::<std::future::Ready<()>>;
    let (connection, retried) =
        stream::handshake(&mut io, connection, Signing::Quick, no_turn).await?;
    let session = Session::of(&connection, Usage::Client, retried)?;
    Ok(TlsStream::new(io, connection, session))
}

async fn exchange(
    mut io: impl AsyncRead + AsyncWrite + Unpin,
    name: ServerName<'static>,
    group: &'static Algorithm,
    collector: Arc<Collector>,
    request: &[u8],
) -> Option<u8> {
    let config = ClientConfig::builder_with_provider(provider(&Policy::default(), &[group], false))
        .with_protocol_versions(&[&rustls::version::TLS13])
        .ok()?
        .dangerous()
        .with_custom_certificate_verifier(collector)
        .with_no_client_auth();
    let mut connection: Connection = ClientConnection::new(Arc::new(config), name).ok()?.into();
    connection.writer().write_all(request).ok()?;
    let mut answer = [0];
    while connection.reader().read_exact(&mut answer).is_err() {
        std::future::poll_fn(|cx| poll_send(&mut io, &mut connection, cx)).await.ok()?;
        let read = std::future::poll_fn(|cx| {
            pending_if_blocked(connection.read_tls(&mut Polled { io: &mut io, cx }))
        });
        read.await.ok().filter(|count| *count > 0)?;
        connection.process_new_packets().ok()?;
    }
    Some(answer[0])
}

impl ServerCertVerifier for Collector {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let _ = self
            .chain
            .set([leaf].into_iter().chain(others).take(16).map(|der| der.to_vec()).collect());
        self.finishes.then(ServerCertVerified::assertion).ok_or(Error::HandshakeNotComplete)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let signatures = algorithm::all().filter(|row| row.purpose() == Purpose::Signature);
        let taken = signatures.filter(|row| self.takes_post_quantum || !row.is_quantum_safe());
        let codes = taken.flat_map(Algorithm::tls_codes).copied();
        codes.chain([PROBE_MARK]).map(SignatureScheme::from).collect()
    }
}
