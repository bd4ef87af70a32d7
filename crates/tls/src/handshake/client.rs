//! The client's end of a handshake.

use std::sync::Arc;

use qshield_crypto::Algorithm;
use qshield_pki::{CertifiedKey, TrustStore, Usage};
use rustls::client::{
    KeyShareSelection, KeyShareSelector, ResolvesClientCert, Resumption, Tls12Resumption,
};
use rustls::crypto::SupportedKxGroup;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::resumption::Memory;
use super::verifier::Verifier;
use super::{credentials, flight};
use crate::context::HandshakeContext;
use crate::groups::{protocols_from, provider};
use crate::session::group_of;
use crate::{
    Error, Established, Failure, Policy, QkdKey, Session, SetupError, TlsStream, Version, link,
    list, stream,
};

pub struct ClientSettings {
    pub policy: Arc<Policy>,
    pub trust: Arc<TrustStore>,
    pub server_name: ServerName<'static>,
    /// In order of preference; may be empty.
    pub credentials: Vec<CertifiedKey>,
    pub resumption: bool,
    pub alpn: Vec<String>,
    /// Whether the server is a node of the fleet that sets this client's policy.
    pub follows_fleet: bool,
}

/// Connects to one server, and remembers its group and tickets.
pub struct Client {
    policy: Arc<Policy>,
    server_name: ServerName<'static>,
    config: Arc<ClientConfig>,
    /// Offers the policy's secondary group alone.
    secondary: Option<Arc<ClientConfig>>,
    verifier: Arc<Verifier>,
    memory: Arc<Memory>,
    credentials: Arc<ClientCredentials>,
    for_links: bool,
}

impl Client {
    pub fn new(settings: ClientSettings, warnings: &mut Vec<String>) -> Result<Self, SetupError> {
        Self::with_common_name(settings, None, warnings)
    }

    /// If `common_name` is given, the server's certificate needs exactly that one, and no other name.
    pub fn with_common_name(
        settings: ClientSettings,
        common_name: Option<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, SetupError> {
        Self::build(settings, false, common_name, warnings)
    }

    /// Speaks only the links' protocol, and never resumes.
    pub fn for_links(
        settings: ClientSettings,
        warnings: &mut Vec<String>,
    ) -> Result<Self, SetupError> {
        let alpn = vec![link::ALPN.to_owned()];
        Self::build(ClientSettings { resumption: false, alpn, ..settings }, true, None, warnings)
    }

    fn build(
        settings: ClientSettings,
        for_links: bool,
        common_name: Option<String>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, SetupError> {
        let ClientSettings {
            policy,
            trust,
            server_name,
            credentials,
            resumption,
            alpn,
            follows_fleet,
        } = settings;
        let verifier = Verifier::new(trust, policy.clone(), Vec::new(), true)?;
        let verifier = Arc::new(verifier.following_fleet(follows_fleet).pinning(common_name));
        let memory = Memory::new(resumption);
        let credentials = credentials::permitted(credentials, &policy, warnings)?;
        let credentials = credentials.into_iter().map(credentials::Presentable::new);
        let credentials = Arc::new(ClientCredentials(credentials.collect(), memory.clone()));

        let oldest = if for_links { Version::Tls13 } else { policy.min_version() };
        let offering = |groups: &[&'static Algorithm], oldest, resumption| {
            let mut config =
                ClientConfig::builder_with_provider(provider(&policy, groups, for_links))
                    .with_protocol_versions(protocols_from(oldest))?
                    .dangerous()
                    .with_custom_certificate_verifier(verifier.clone())
                    .with_client_cert_resolver(credentials.clone());
            config.alpn_protocols = alpn.iter().map(|name| name.clone().into_bytes()).collect();
            config.kx_selector = &RememberedShare;
            config.resumption = resumption;
            Ok::<_, SetupError>(Arc::new(config))
        };
        let config = offering(policy.key_exchange(), oldest, remembering(&memory))?;
        // With no ticket, which would make its hello large again.
        let alone = |group| offering(&[group], Version::Tls13, Resumption::disabled());
        let secondary = policy.secondary_key_exchange().map(alone).transpose()?;
        Ok(Self {
            policy,
            server_name,
            config,
            secondary,
            verifier,
            memory,
            credentials,
            for_links,
        })
    }

    /// The same settings, with nothing remembered: for another server that has the same name.
    pub fn for_another_server(&self) -> Self {
        let memory = self.memory.empty_copy();
        let credentials = Arc::new(ClientCredentials(self.credentials.0.clone(), memory.clone()));
        let copy = |config: &Arc<ClientConfig>, resumption| {
            let mut config = ClientConfig::clone(config);
            (config.client_auth_cert_resolver, config.resumption) =
                (credentials.clone(), resumption);
            Arc::new(config)
        };
        Self {
            policy: self.policy.clone(),
            server_name: self.server_name.clone(),
            config: copy(&self.config, remembering(&memory)),
            secondary: self.secondary.as_ref().map(|config| copy(config, Resumption::disabled())),
            verifier: self.verifier.clone(),
            memory,
            credentials,
            for_links: self.for_links,
        }
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The credentials in use, in order of preference.
    pub fn credentials(&self) -> impl Iterator<Item = &CertifiedKey> {
        self.credentials.0.iter().map(|one| &one.credential)
    }

    /// The most bytes that it sends at once: its hello, or its certificates.
    pub fn flight_len(&self) -> usize {
        let share = self.policy.key_exchange().first().and_then(|group| group.public_key_len());
        self.credentials().map(flight::of_client).fold(share.unwrap_or(0), Ord::max)
    }

    pub fn server_name(&self) -> &ServerName<'static> {
        &self.server_name
    }

    pub async fn connect<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: IO,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(&self.config, &self.server_name, io, None).await
    }

    /// For after a stall. It offers only the policy's secondary group, if there is one.
    pub async fn connect_secondary<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: IO,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(self.secondary.as_ref().unwrap_or(&self.config), &self.server_name, io, None)
            .await
    }

    /// For a link's later sessions, which keep the name that it was dialled by.
    pub async fn connect_to<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &ServerName<'static>,
        io: IO,
        qkd_key: Option<QkdKey>,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(&self.config, name, io, qkd_key).await
    }

    async fn handshake<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        config: &Arc<ClientConfig>,
        name: &ServerName<'static>,
        mut io: IO,
        qkd_key: Option<QkdKey>,
    ) -> Result<TlsStream<IO>, Error> {
        let connection =
            Box::new(Connection::from(ClientConnection::new(config.clone(), name.clone())?));
        let is_slow = self.credentials().any(credentials::signs_slowly);
        let no_turn = |_: &Connection| None::<std::future::Ready<()>>;
        let (outcome, context) = HandshakeContext::mixing(
            qkd_key,
            stream::handshake(&mut io, connection, is_slow, no_turn),
        )
        .await;
        let verified = context.verdict.transpose()?;
        let ((connection, retried), has_qkd_key) = outcome.map_err(|error| self.explain(error))?;
        let mut session =
            Session { has_qkd_key, ..Session::of(&connection, Usage::Client, retried)? };
        if self.for_links && connection.alpn_protocol().is_none() {
            let reason = "the server doesn't speak links; run qshield serve --link there";
            return Err(Error::new(Failure::Policy, reason));
        }

        // A resumed handshake verifies nothing, so the ticket's chain is checked here.
        let shown = connection.peer_certificates().and_then(<[_]>::split_first);
        let verify = || self.verifier.verify(shown, Some(name), session.established);
        let peer = verified.map_or_else(verify, Ok)?;
        self.memory.expire_tickets_by(peer.chain_summary.not_after);
        if !session.resumed {
            self.memory.set_presented(context.presented.clone());
        }
        session.our_chain =
            if session.resumed { self.memory.presented() } else { context.presented };
        session.peer = Some(Box::new(peer));
        session.server_name = Some(name.to_str().into());
        session.check_against(&self.policy)?;

        let mut stream = TlsStream::new(io, connection, session);
        stream.flush().await?;
        Ok(stream)
    }

    /// Whether these settings would have accepted a server at the time that the connection was
    /// made: under `name` if one is given, else under the name that it was dialled by.
    pub fn recheck(
        &self,
        stream: &dyn Established,
        name: Option<&ServerName<'_>>,
    ) -> Result<(), Error> {
        let session = stream.session();
        self.verifier.refuse_if_revoked(session, Usage::Server)?;
        session.check_against(&self.policy)?;
        let dialled =
            session.server_name.as_deref().and_then(|name| ServerName::try_from(name).ok());
        let name = name.or(dialled.as_ref()).unwrap_or(&self.server_name);
        self.verifier.verify(stream.peer_chain().split_first(), Some(name), session.established)?;
        Ok(())
    }

    fn explain(&self, mut error: Error) -> Error {
        if matches!(error.failure, Failure::PeerRefused | Failure::Policy) {
            let (name, groups) = (self.policy.name(), list(self.policy.key_exchange()));
            let version = self.policy.min_version();
            error.reason += &format!(" (policy {name} offers {groups}, from {version})");
        }
        error
    }
}

fn remembering(memory: &Arc<Memory>) -> Resumption {
    Resumption::store(memory.clone()).tls12_resumption(Tls12Resumption::Disabled)
}

#[derive(Debug)]
struct ClientCredentials(Vec<credentials::Presentable>, Arc<Memory>);

impl ResolvesClientCert for ClientCredentials {
    fn resolve(
        &self,
        _issuers: &[&[u8]],
        schemes: &[SignatureScheme],
    ) -> Option<Arc<rustls::sign::CertifiedKey>> {
        let mut all = self.0.iter().map(|one| (one.for_rustls(), &one.credential));
        let (key, credential) = all.find(|(key, _)| key.key.choose_scheme(schemes).is_some())?;
        HandshakeContext::with(|context| context.presented = Some(credential.algorithms().clone()));
        self.1.expire_tickets_by(credential.not_after());
        Some(key.clone())
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}

/// Sends a share for the group that the server chose last time.
#[derive(Debug)]
struct RememberedShare;

impl KeyShareSelector for RememberedShare {
    fn select_key_shares(
        &self,
        remembered: Option<usize>,
        groups: &[&'static dyn SupportedKxGroup],
    ) -> KeyShareSelection {
        let classical = |group: &&dyn SupportedKxGroup| {
            group_of(group.name()).is_some_and(|one| !one.is_quantum_safe())
        };
        let first = KeyShareSelection::new().with(0);
        match remembered.or_else(|| groups.iter().position(classical)) {
            // Servers tend to take a share that is there. Keeping the best one on offer lets a
            // server that has learnt it move up.
            Some(index) if groups.get(index).is_some_and(classical) => first.with(index),
            Some(index) => KeyShareSelection::new().with(index),
            None => first,
        }
    }
}
