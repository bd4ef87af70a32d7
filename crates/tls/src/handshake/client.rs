//! The client's end of a handshake.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use qshield_crypto::Algorithm;
use qshield_pki::{CertifiedKey, TrustStore, Usage, VerifiedChain};
use rustls::client::{KeyShareSelection, KeyShareSelector, Resumption, Tls12Resumption};
use rustls::crypto::SupportedKxGroup;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::credentials::{self, Presentable};
use super::server_memory::{FullHandshake, ServerMemory};
use super::verifier::Verifier;
use super::{ca_names, flight};
use crate::context::HandshakeContext;
use crate::groups::{protocols_from, provider};
use crate::offload::Signing;
use crate::session::group_of;
use crate::{
    Error, Failure, Policy, QkdKey, Session, SetupError, TlsStream, Version, link, list, stream,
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

/// Connects to one server, and remembers its group, certificates and tickets.
pub struct Client {
    policy: Arc<Policy>,
    server_name: ServerName<'static>,
    verifier: Arc<Verifier>,
    credentials: Arc<[Presentable]>,
    /// Replaced whenever the memory starts again.
    usual: Mutex<Offering>,
    /// Offers the policy's secondary group alone. A ticket or a list of certificates would make its
    /// hello large again, so it never gets any.
    secondary: Option<Offering>,
    resumption: bool,
    for_links: bool,
}

/// rustls's settings, and the memory that they call on.
#[derive(Clone)]
struct Offering {
    config: Arc<ClientConfig>,
    memory: Arc<ServerMemory>,
}

/// Counts a handshake as failed when it is dropped, which is how one that timed out ends.
struct Unfinished<'a> {
    client: &'a Client,
    /// Absent once it has finished.
    memory: Option<&'a Arc<ServerMemory>>,
    is_alert: bool,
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
        let credentials = credentials::permitted(credentials, &policy, warnings)?;
        let credentials: Arc<[_]> = credentials.into_iter().map(Presentable::new).collect();
        let oldest = if for_links { Version::Tls13 } else { policy.min_version() };
        let offering = |groups: &[&'static Algorithm], oldest, keeps_tickets| {
            let memory =
                Arc::new(ServerMemory::new(keeps_tickets, credentials.clone(), Vec::new()));
            let mut config =
                ClientConfig::builder_with_provider(provider(&policy, groups, for_links))
                    .with_protocol_versions(protocols_from(oldest))?
                    .dangerous()
                    .with_custom_certificate_verifier(memory.clone())
                    .with_client_cert_resolver(memory.clone());
            config.alpn_protocols = alpn.iter().map(|name| name.clone().into_bytes()).collect();
            config.kx_selector = &RememberedShare;
            Ok::<_, SetupError>(Offering::new(config, memory))
        };
        let usual = offering(policy.key_exchange(), oldest, resumption)?.into();
        let alone = |group| offering(&[group], Version::Tls13, false);
        let secondary = policy.secondary_key_exchange().map(alone).transpose()?;
        Ok(Self {
            policy,
            server_name,
            verifier,
            credentials,
            usual,
            secondary,
            resumption,
            for_links,
        })
    }

    /// Has each hello name the trusted CAs, so that a server with several chains sends one that verifies.
    pub fn naming_its_cas(self) -> Self {
        let naming = |offering: &Offering, keeps_tickets, max_bytes| {
            let names = self.verifier.ca_names(max_bytes);
            offering.with(Arc::new(ServerMemory::new(
                keeps_tickets,
                self.credentials.clone(),
                names,
            )))
        };
        let usual = naming(&self.usual(), self.resumption, ca_names::MAX_HELLO_BYTES).into();
        let secondary =
            self.secondary.as_ref().map(|it| naming(it, false, ca_names::MAX_SMALL_HELLO_BYTES));
        Self { usual, secondary, ..self }
    }

    /// The same settings for one of the servers that have this name. It takes over what `earlier`
    /// remembers of that server, unless the settings differ in something that tickets depend on.
    pub fn for_one_server(&self, earlier: Option<&Self>) -> Self {
        let empty = || Arc::new(self.usual().memory.emptied());
        let memory = earlier.and_then(|earlier| self.memory_from(earlier)).unwrap_or_else(empty);
        Self {
            policy: self.policy.clone(),
            server_name: self.server_name.clone(),
            verifier: self.verifier.clone(),
            credentials: self.credentials.clone(),
            usual: self.usual.lock().with(memory).into(),
            secondary: self.secondary.clone(),
            ..*self
        }
    }

    fn memory_from(&self, earlier: &Self) -> Option<Arc<ServerMemory>> {
        let is_alike = self.server_name == earlier.server_name
            && self.resumption == earlier.resumption
            && self.policy.key_exchange() == earlier.policy.key_exchange()
            && self
                .credentials()
                .map(CertifiedKey::fingerprints)
                .eq(earlier.credentials().map(CertifiedKey::fingerprints));
        let (ours, memory) = (self.usual().memory, earlier.usual().memory);
        let [ours, theirs] =
            [&ours, &memory].map(|one| one.known.ca_names().iter().map(AsRef::<[u8]>::as_ref));
        (is_alike && ours.eq(theirs)).then_some(())?;
        // Resuming under a chain that is now refused would fail, where a full handshake may get another.
        let is_admitted = |last: FullHandshake| {
            let certificates = last.server_chain.certificates();
            self.verifier.verify(certificates, Some(&self.server_name), SystemTime::now()).is_ok()
        };
        memory.last_full().is_none_or(is_admitted).then_some(memory)
    }

    /// The same settings for a server that has another name.
    pub fn for_server_named(&self, server_name: ServerName<'static>) -> Self {
        Self { server_name, ..self.for_one_server(None) }
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The credentials in use, in order of preference.
    pub fn credentials(&self) -> impl Iterator<Item = &CertifiedKey> {
        self.credentials.iter().map(|one| &one.credential)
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
        flushed(self.connect_unflushed(io).await?).await
    }

    /// For a caller that goes straight on to read or write. The server hears the end of the handshake
    /// only then, with the first data.
    pub async fn connect_unflushed<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: IO,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(self.usual(), &self.server_name, io, None).await
    }

    /// For after a stall. It offers only the policy's secondary group, if there is one.
    pub async fn connect_secondary<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        io: IO,
    ) -> Result<TlsStream<IO>, Error> {
        let offering = self.secondary.clone().unwrap_or_else(|| self.usual());
        flushed(self.handshake(offering, &self.server_name, io, None).await?).await
    }

    /// For a link's later sessions, which keep the name that it was dialled by.
    pub async fn connect_to<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        name: &ServerName<'static>,
        io: IO,
        qkd_key: Option<QkdKey>,
    ) -> Result<TlsStream<IO>, Error> {
        flushed(self.handshake(self.usual(), name, io, qkd_key).await?).await
    }

    fn usual(&self) -> Offering {
        self.usual.lock().clone()
    }

    async fn handshake<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        Offering { config, memory }: Offering,
        name: &ServerName<'static>,
        mut io: IO,
        qkd_key: Option<QkdKey>,
    ) -> Result<TlsStream<IO>, Error> {
        let context = HandshakeContext {
            server_verifier: Some(self.verifier.clone()),
            known: Some(memory.known.clone()),
            ..HandshakeContext::default()
        };
        let (connection, context) = context.lend_to(|| ClientConnection::new(config, name.clone()));
        let connection = Box::new(Connection::from(connection?));
        let signing = self.credentials().map(Signing::of).max().unwrap_or_default();
        let no_turn = |_: &Connection| None::<std::future::Ready<()>>;
        let handshake = stream::handshake(&mut io, connection, signing, no_turn);
        let mut unfinished = Unfinished { client: self, memory: Some(&memory), is_alert: false };
        let (outcome, context) = HandshakeContext { qkd_key, ..context }.mixing(handshake).await;
        unfinished.memory.take_if(|_| outcome.is_ok());
        unfinished.is_alert =
            outcome.as_ref().is_err_and(|error| error.failure == Failure::PeerRefused);
        drop(unfinished);
        let verified = context.verdict.transpose()?;
        let ((connection, retried), has_qkd_key) = outcome.map_err(|error| self.explain(error))?;
        let mut session =
            Session { has_qkd_key, ..Session::of(&connection, Usage::Client, retried)? };
        if self.for_links && connection.alpn_protocol().is_none() {
            let reason = "the server doesn't speak links; run qshield serve --link there";
            return Err(Error::new(Failure::Policy, reason));
        }

        let shown = connection.peer_certificates().unwrap_or_default();
        let verified = match verified {
            Some(verified) => {
                let (server_chain, sends_references) =
                    (verified.chain.clone(), context.sends_references);
                session.our_chain.clone_from(&context.presented);
                memory.set_last_full(FullHandshake {
                    server_chain,
                    our_chain: context.presented,
                    sends_references,
                });
                verified
            }
            // A resumed handshake verifies nothing, so the ticket's chain is checked here.
            None => {
                session.our_chain = memory.last_full().and_then(|last| last.our_chain);
                let verified =
                    self.verifier.verify(&memory.chain_of(shown), Some(name), session.established);
                verified.inspect_err(|_| self.replace(&memory, memory.restarted(&[])))?
            }
        };
        verified.chain.remember();
        memory.expire_tickets_by(verified.chain.summary.not_after);
        if memory.should_learn(shown) {
            self.replace(&memory, memory.restarted(verified.chain.certificates()));
        }
        session.admit(verified);
        session.server_name = Some(name.to_str().into());
        session.check_against(&self.policy)?;
        Ok(TlsStream::new(io, connection, session))
    }

    /// Does nothing if another handshake has already replaced `memory`.
    fn replace(&self, memory: &Arc<ServerMemory>, next: ServerMemory) {
        let mut usual = self.usual.lock();
        if Arc::ptr_eq(&usual.memory, memory) {
            *usual = usual.with(Arc::new(next));
        }
    }

    /// Whether these settings would have accepted a server at the time that the connection was
    /// made: under `name` if one is given, else under the name that it was dialled by.
    pub fn recheck(&self, session: &Session, name: Option<&ServerName<'_>>) -> Result<(), Error> {
        self.verifier.refuse_if_revoked(session, Usage::Server)?;
        session.check_against(&self.policy)?;
        let dialled =
            session.server_name.as_deref().and_then(|name| ServerName::try_from(name).ok());
        let name = name.or(dialled.as_ref()).unwrap_or(&self.server_name);
        let shown = session.peer_chain.as_deref().map_or(&[][..], VerifiedChain::certificates);
        self.verifier.verify(shown, Some(name), session.established)?.chain.remember();
        Ok(())
    }

    fn explain(&self, mut error: Error) -> Error {
        if matches!(error.failure, Failure::PeerRefused | Failure::Policy) {
            let (name, groups) = (self.policy.name(), list(self.policy.key_exchange()));
            let version = self.policy.min_version();
            error.reason += &format!(" (policy {name} offers {groups}, from {version})");
        }
        if error.reason.contains("alert HandshakeFailure")
            && !self.usual().memory.known.ca_names().is_empty()
        {
            error.reason +=
                "; a Java server also sends this if its CA isn't one of those trusted here";
        }
        error
    }
}

async fn flushed<IO: AsyncWrite + Unpin>(
    mut stream: TlsStream<IO>,
) -> Result<TlsStream<IO>, Error> {
    stream.flush().await?;
    Ok(stream)
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(memory) = self.memory
            && let Some(next) = memory.after_failure(self.is_alert)
        {
            self.client.replace(memory, next);
        }
    }
}

impl Offering {
    fn new(mut config: ClientConfig, memory: Arc<ServerMemory>) -> Self {
        config.dangerous().set_certificate_verifier(memory.clone());
        config.client_auth_cert_resolver = memory.clone();
        config.resumption =
            Resumption::store(memory.clone()).tls12_resumption(Tls12Resumption::Disabled);
        Self { config: Arc::new(config), memory }
    }

    fn with(&self, memory: Arc<ServerMemory>) -> Self {
        Self::new(ClientConfig::clone(&self.config), memory)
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
