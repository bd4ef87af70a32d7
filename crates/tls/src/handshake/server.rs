//! The server's end of a handshake.

use std::pin::pin;
use std::sync::Arc;
use std::time::SystemTime;

use qshield_pki::{CertifiedKey, TrustStore, Usage, VerifiedChain};
use rustls::pki_types::ServerName;
use rustls::server::NoServerSessionStorage;
use rustls::{AlertDescription, Connection, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};

use super::hello::send_queued_alert;
use super::tickets::Tickets;
use super::verifier::Verifier;
use super::{ca_names, credentials, flight};
use crate::context::HandshakeContext;
use crate::groups::{protocols_from, provider};
use crate::offload::{SERVER_SIGNING_TIMEOUT, Signing, run_step};
use crate::policy::offer::Choice;
use crate::references::referred_to;
use crate::{
    AllowedName, Error, Failure, Hello, Peer, Policy, QkdKey, Session, SetupError, TlsStream,
    Version, link, list, stream,
};

pub struct ServerSettings {
    pub policy: Arc<Policy>,
    /// In order of preference.
    pub credentials: Vec<CertifiedKey>,
    pub client_auth: Option<ClientAuth>,
    pub resumption: bool,
    pub alpn: Vec<String>,
}

/// Which clients a server admits.
pub struct ClientAuth {
    pub trust: Arc<TrustStore>,
    /// Empty admits every client that `trust` does.
    pub allow: Vec<AllowedName>,
    /// If not, a client may show none. One that it does show must still be good.
    pub required: bool,
}

/// Accepts connections under one policy, set of certificates and trust.
pub struct Server {
    policy: Arc<Policy>,
    chains: Vec<Chain>,
    verifier: Option<Arc<Verifier>>,
}

/// rustls ranks groups by its own lights, so each config offers one group and one chain, and
/// the choice among them is ours.
struct Chain {
    credential: CertifiedKey,
    not_after: SystemTime,
    configs: Vec<Configured>,
}

type Configured = (Choice, Arc<ServerConfig>);

impl Server {
    pub fn new(settings: ServerSettings, warnings: &mut Vec<String>) -> Result<Self, SetupError> {
        Self::build(settings, false, warnings)
    }

    /// Speaks only the links' protocol, never resumes, and admits no client without a certificate.
    pub fn for_links(
        policy: Arc<Policy>,
        credentials: Vec<CertifiedKey>,
        trust: Arc<TrustStore>,
        allow: Vec<AllowedName>,
    ) -> Result<Self, SetupError> {
        let client_auth = Some(ClientAuth { trust, allow, required: true });
        let alpn = vec![link::ALPN.to_owned()];
        let settings = ServerSettings { policy, credentials, client_auth, resumption: false, alpn };
        Self::build(settings, true, &mut Vec::new())
    }

    fn build(
        settings: ServerSettings,
        for_links: bool,
        warnings: &mut Vec<String>,
    ) -> Result<Self, SetupError> {
        let ServerSettings { policy, credentials, client_auth, resumption, alpn } = settings;
        let verifier = client_auth
            .map(|auth| Verifier::new(auth.trust, policy.clone(), auth.allow, auth.required));
        let verifier = verifier.transpose()?.map(Arc::new);
        let credentials = credentials::permitted(credentials, &policy, warnings)?;

        let mut chains = Vec::new();
        for credential in credentials {
            let key = Arc::new(credentials::Presentable::new(credential.clone()));

            let mut configs = Vec::new();
            for choice in choices(&policy).filter(|one| !for_links || one.version == Version::Tls13)
            {
                // With TLS 1.3 on as well, a TLS 1.2 hello gets the mark that exposes a downgrade.
                let builder = ServerConfig::builder_with_provider(provider(
                    &policy,
                    &[choice.group],
                    for_links,
                ))
                .with_protocol_versions(protocols_from(choice.version))?;
                let mut config = match &verifier {
                    Some(verifier) => builder.with_client_cert_verifier(verifier.clone()),
                    None => builder.with_no_client_auth(),
                }
                .with_cert_resolver(key.clone());
                config.alpn_protocols = alpn.iter().map(|name| name.clone().into_bytes()).collect();
                config.session_storage = Arc::new(NoServerSessionStorage {});
                config.send_tls13_tickets = 0;
                // Resuming TLS 1.2 would skip the key exchange.
                if resumption && choice.version == Version::Tls13 {
                    config.ticketer =
                        Arc::new(Tickets::new(&credential, choice.group, verifier.clone())?);
                    config.send_tls13_tickets = 1;
                }
                configs.push((choice, Arc::new(config)));
            }
            chains.push(Chain { not_after: credential.not_after(), credential, configs });
        }
        Ok(Self { policy, chains, verifier })
    }

    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// Absent where clients aren't asked for a certificate.
    pub fn verifier(&self) -> Option<&Verifier> {
        self.verifier.as_deref()
    }

    /// The credentials in use, in order of preference.
    pub fn credentials(&self) -> impl Iterator<Item = &CertifiedKey> {
        self.chains.iter().map(|chain| &chain.credential)
    }

    /// The bytes that a full handshake would answer this hello with.
    pub fn flight_len<IO>(&self, hello: &Hello<IO>) -> usize {
        let chosen = self.choose(hello, SystemTime::now());
        chosen.map_or(0, |(chain, (choice, _))| flight::of_server(&chain.credential, choice.group))
    }

    /// The most, over its chains, for a client that takes the preferred group.
    pub fn largest_flight_len(&self) -> usize {
        let group = self.policy.key_exchange().first();
        self.credentials().filter_map(|one| Some(flight::of_server(one, group?))).max().unwrap_or(0)
    }

    pub async fn accept<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        hello: Hello<IO>,
    ) -> Result<TlsStream<IO>, Error> {
        self.accept_with(hello, None).await
    }

    /// For a link's later sessions.
    pub async fn accept_with<IO: AsyncRead + AsyncWrite + Unpin>(
        &self,
        hello: Hello<IO>,
        qkd_key: Option<QkdKey>,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(hello, qkd_key, || std::future::ready(())).await
    }

    /// As [`Self::accept`], and waits for a turn before each costly step after the first: a second
    /// hello, TLS 1.2's key exchange, and verifying the client.
    pub async fn accept_in_turn<IO: AsyncRead + AsyncWrite + Unpin, Turn: Future<Output = ()>>(
        &self,
        hello: Hello<IO>,
        wait_for_turn: impl Fn() -> Turn,
    ) -> Result<TlsStream<IO>, Error> {
        self.handshake(hello, None, wait_for_turn).await
    }

    async fn handshake<IO: AsyncRead + AsyncWrite + Unpin, Turn: Future<Output = ()>>(
        &self,
        hello: Hello<IO>,
        qkd_key: Option<QkdKey>,
        wait_for_turn: impl Fn() -> Turn,
    ) -> Result<TlsStream<IO>, Error> {
        let turn = |connection: &Connection| {
            let has_key = connection.negotiated_key_exchange_group().is_some();
            (!has_key || self.verifier.is_some()).then(&wait_for_turn)
        };
        let (chain, (_, config)) = match self.choose(&hello, SystemTime::now()) {
            Ok(chosen) => chosen,
            Err(error) => {
                let speaks = |version: Version| hello.offer.versions.contains(&version.code());
                let alert = if speaks(Version::Tls13) || speaks(self.policy.min_version()) {
                    AlertDescription::HandshakeFailure
                } else {
                    AlertDescription::ProtocolVersion
                };
                hello.refuse(alert).await;
                return Err(error);
            }
        };

        let Hello { mut io, accepted, offer } = hello;
        let (config, signing) = (config.clone(), Signing::of(&chain.credential));
        let handshake = async {
            let begin =
                || accepted.into_connection(config).map(|one| Box::new(Connection::from(one)));
            let (error, alert) = match run_step(signing, SERVER_SIGNING_TIMEOUT, begin).await? {
                Ok(connection) => {
                    return stream::handshake(&mut io, connection, signing, turn).await;
                }
                Err(failure) => failure,
            };
            send_queued_alert(&mut io, alert).await;
            Err(Error::from(error))
        };
        let context = HandshakeContext { qkd_key, ..HandshakeContext::default() };
        let (outcome, context) = context.mixing(pin!(handshake)).await;
        let verified = context.verdict.transpose()?;
        let ((connection, retried), has_qkd_key) =
            outcome.map_err(|error| self.explain(error, chain))?;

        let mut session =
            Session { has_qkd_key, ..Session::of(&connection, Usage::Server, retried)? };
        session.server_name.clone_from(&offer.server_name);
        session.our_chain = Some(chain.credential.algorithms().clone());
        if let Some(verifier) = &self.verifier {
            let verified = match verified {
                Some(verified) => {
                    verified.chain.remember();
                    verifier.learn_issuers(&verified.chain);
                    Some(verified)
                }
                None => {
                    let chain = resumed_chain(&connection, context.ticket_chain)?;
                    verifier.verify_client(chain.as_deref(), session.established)?
                }
            };
            verified.into_iter().for_each(|verified| session.admit(verified));
        }
        Ok(TlsStream::new(io, connection, session))
    }

    /// Whom these settings would have admitted the connection as, at the time that it was made.
    /// Revocation goes by the present.
    pub fn recheck(&self, session: &Session) -> Result<Option<Peer>, Error> {
        self.verifier()
            .map_or(Ok(()), |verifier| verifier.refuse_if_revoked(session, Usage::Client))?;
        let shown = session.peer_chain.as_deref();
        let verified =
            self.verifier().map(|verifier| verifier.verify_client(shown, session.established));
        let verified = verified.transpose()?.flatten().inspect(|one| one.chain.remember());
        session.check_against(&self.policy).map(|()| verified.map(|one| one.peer))
    }

    /// A client that refuses a certificate doesn't say which.
    fn explain(&self, mut error: Error, sent: &Chain) -> Error {
        if error.failure == Failure::PeerRefused {
            let sent = &sent.credential;
            let (origin, key, root) = (sent.origin(), sent.key().algorithm(), sent.root_name());
            error.reason += &format!("; it was sent {origin} ({key}, under \"{root}\")");
        }
        error
    }

    fn choose<IO>(
        &self,
        hello: &Hello<IO>,
        now: SystemTime,
    ) -> Result<(&Chain, &Configured), Error> {
        let offer = &hello.offer;
        let refuse = |problem: String| Error::new(Failure::Policy, problem);
        let choice = offer.choose(&self.policy).map_err(|lack| {
            let advice = match offer.admitted_by() {
                none if none.is_empty() => "no built-in policy would admit it".to_owned(),
                names => format!("policy {} would admit it", names.join(" or ")),
            };
            refuse(format!("policy {} {lack}; {advice}", self.policy.name()))
        })?;

        // A name that no chain has is answered like no name: the client may not check it.
        let name = offer.server_name().filter(|_| self.chains.len() > 1);
        let name = name.and_then(|name| ServerName::try_from(name).ok());
        let has_name = |chain: &&Chain| {
            name.as_ref().is_some_and(|name| chain.credential.leaf().is_valid_for(name))
        };
        let mut candidates: Vec<&Chain> = self.chains.iter().filter(has_name).collect();
        if candidates.is_empty() {
            candidates.extend(&self.chains);
        }

        let key = |chain: &Chain| chain.credential.key().algorithm();
        let mut verifiable = candidates
            .iter()
            .filter(|chain| offer.can_verify(key(chain), &self.policy, choice.version));
        let mut usable = verifiable.clone().copied().filter(|chain| now <= chain.not_after);
        let Some(chain) = self.best_named(hello, usable.clone()).or_else(|| usable.next()) else {
            return Err(refuse(match verifiable.next() {
                Some(expired) => format!("{} has expired; renew it", expired.credential.origin()),
                None if self.chains.is_empty() => "there is no certificate here yet".to_owned(),
                None => format!(
                    "the certificates here are {}, and the client offered {} over {}; add one that it can verify",
                    list(candidates.iter().map(|chain| key(chain))),
                    list(offer.signature_names()),
                    choice.version
                ),
            }));
        };
        let config = chain.configs.iter().find(|(configured, _)| *configured == choice);
        config
            .map(|config| (chain, config))
            .ok_or_else(|| refuse(format!("can't use {}", choice.group)))
    }

    /// Among the chains whose CA the client names. It trusts each of those, so a post-quantum one
    /// can go first without locking it out, unless the policy itself prefers classical.
    fn best_named<'a, IO>(
        &self,
        hello: &Hello<IO>,
        chains: impl Iterator<Item = &'a Chain>,
    ) -> Option<&'a Chain> {
        let hello = (self.chains.len() > 1).then(|| hello.accepted.client_hello())?;
        let names = hello.certificate_authorities()?.iter().map(AsRef::as_ref);
        let prefers_post_quantum = self.policy.signatures().first()?.is_quantum_safe();
        let named =
            chains.filter(|chain| ca_names::include_issuer_of(names.clone(), &chain.credential));
        named.min_by_key(|chain| {
            prefers_post_quantum && !chain.credential.key().algorithm().is_quantum_safe()
        })
    }
}

/// The chain of a client that showed none in this handshake. It has one only if rustls took the
/// session from the ticket that refers to it.
fn resumed_chain(
    connection: &Connection,
    ticket_chain: Option<Arc<VerifiedChain>>,
) -> Result<Option<Arc<VerifiedChain>>, Error> {
    match (connection.peer_certificates(), ticket_chain) {
        (None, _) => Ok(None),
        (Some([entry]), Some(chain)) if referred_to(entry) == Some(chain.fingerprint()) => {
            Ok(Some(chain))
        }
        _ => Err(Error::new(Failure::Certificate, "the session doesn't match its ticket")),
    }
}

fn choices(policy: &Policy) -> impl Iterator<Item = Choice> {
    policy.key_exchange().iter().flat_map(|&group| {
        let tls12 = policy.min_version() == Version::Tls12 && !group.is_quantum_safe();
        let versions = [Some(Version::Tls13), tls12.then_some(Version::Tls12)];
        versions.into_iter().flatten().map(move |version| Choice { version, group })
    })
}
