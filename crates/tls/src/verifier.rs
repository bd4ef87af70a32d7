//! Deciding whether a peer's certificate admits it.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::SystemTime;

use qshield_crypto::Algorithm;
use qshield_pki::{Certificate, Rejection, Trust, Usage};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, SignatureScheme};

use crate::{AllowedName, Error, Failure, Peer, Policy, SetupError, list};

/// The names of the CAs only help a client pick a certificate, so a long list isn't sent.
const MAX_HINT_BYTES: usize = 8 << 10;

tokio::task_local! {
    static NOTES: RefCell<Notes>;
}

/// What rustls's callbacks learn during one handshake. They are shared between connections and
/// told nothing of which one they serve, so this travels with the task.
#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) verdict: Option<Result<Peer, Error>>,
    /// When the client's chain expires, as verified now or as sealed in its ticket.
    pub(crate) peer_not_after: Option<SystemTime>,
    pub(crate) presented: Option<Arc<[&'static Algorithm]>>,
}

impl Notes {
    pub(crate) async fn during<T>(handshake: impl Future<Output = T>) -> (T, Self) {
        NOTES
            .scope(RefCell::default(), async { (handshake.await, NOTES.with(RefCell::take)) })
            .await
    }

    pub(crate) fn with<T>(use_notes: impl FnOnce(&mut Self) -> T) -> Option<T> {
        NOTES.try_with(|notes| use_notes(&mut notes.borrow_mut())).ok()
    }
}

#[derive(Debug)]
pub(crate) struct Verifier {
    trust: Arc<Trust>,
    policy: Arc<Policy>,
    /// Empty admits every client of the CA.
    allow: Vec<AllowedName>,
    hints: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

/// An [`Error`], and the form of it from which rustls picks an alert.
pub(crate) struct Refusal(Error, CertificateError);

impl Verifier {
    pub(crate) fn new(
        trust: Arc<Trust>,
        policy: Arc<Policy>,
        allow: Vec<AllowedName>,
    ) -> Result<Arc<Self>, SetupError> {
        if !trust.has_permitted_root(&|algorithm| policy.permits_signature(algorithm)) {
            return Err(SetupError(format!(
                "{}: policy {} forbids every CA in it, so no peer could connect; trust a CA that uses {}",
                trust.origin(),
                policy.name(),
                list(policy.signatures())
            )));
        }
        let subjects = trust.anchors().iter().map(|anchor| anchor.subject.as_ref());
        let hints = if subjects.clone().map(<[u8]>::len).sum::<usize>() <= MAX_HINT_BYTES {
            subjects.map(DistinguishedName::in_sequence).collect()
        } else {
            Vec::new()
        };
        let algorithms = crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
        Ok(Arc::new(Self { trust, policy, allow, hints, algorithms }))
    }

    /// Verifies a server's chain for `server_name`, or a client's if there is none.
    pub(crate) fn verify(
        &self,
        chain: Option<(&CertificateDer<'_>, &[CertificateDer<'_>])>,
        server_name: Option<&ServerName<'_>>,
        now: SystemTime,
    ) -> Result<Peer, Refusal> {
        let Some((leaf, intermediates)) = chain else {
            return Err(Refusal(
                rustls::Error::NoCertificatesPresented.into(),
                CertificateError::BadEncoding,
            ));
        };
        let usage = if server_name.is_some() { Usage::Server } else { Usage::Client };
        let permitted = |algorithm: &Algorithm| self.policy.permits_signature(algorithm);
        let verified = self
            .trust
            .verify(leaf, intermediates, usage, &permitted, now)
            .map_err(|rejection| self.refusal(usage, &rejection))?;
        Ok(Peer {
            identity: match server_name {
                Some(name) => server_identity(&verified.leaf, name)?,
                None => self.client_identity(&verified.leaf)?,
            },
            common_name: verified.leaf.common_name(),
            chain: verified.algorithms,
            not_after: verified.not_after,
        })
    }

    fn client_identity(&self, leaf: &Certificate) -> Result<String, Refusal> {
        let names = leaf.names();
        let listed =
            names.iter().find(|name| self.allow.iter().any(|allowed| allowed.matches(name)));
        if let Some(name) = listed {
            Ok(name.clone())
        } else if self.allow.is_empty() || self.allow.iter().any(AllowedName::admits_anyone) {
            // The prefix keeps a common name from passing for a verified DNS or URI name.
            let common_name = || format!("CN={}", leaf.common_name().unwrap_or_default());
            Ok(names.into_iter().next().unwrap_or_else(common_name))
        } else {
            let reason = format!(
                "the client \"{}\" is trusted, but its DNS and URI names ({}) aren't on the allow list",
                leaf.subject(),
                list(names)
            );
            let alert = CertificateError::ApplicationVerificationFailure;
            Err(Refusal(Error::new(Failure::NotAllowed, reason), alert))
        }
    }

    fn refusal(&self, usage: Usage, rejection: &Rejection) -> Refusal {
        let alert = match rejection {
            Rejection::Expired(_) | Rejection::NotYetValid(_) => CertificateError::Expired,
            Rejection::UnknownIssuer(_) => CertificateError::UnknownIssuer,
            Rejection::WrongUsage(_) => CertificateError::InvalidPurpose,
            _ => CertificateError::BadEncoding,
        };
        let reason = match rejection {
            Rejection::Forbidden(link) => {
                format!(
                    "the {usage}'s chain uses {link}, which policy {} forbids",
                    self.policy.name()
                )
            }
            _ => format!("refused the {usage}: {rejection}"),
        };
        Refusal(Error::new(Failure::Certificate, reason), alert)
    }

    fn verify_in_handshake(
        &self,
        chain: (&CertificateDer<'_>, &[CertificateDer<'_>]),
        server_name: Option<&ServerName<'_>>,
    ) -> Result<(), rustls::Error> {
        let (verdict, outcome) = match self.verify(Some(chain), server_name, SystemTime::now()) {
            Ok(peer) => (Ok(peer), Ok(())),
            Err(Refusal(error, alert)) => (Err(error), Err(alert.into())),
        };
        Notes::with(|notes| {
            notes.peer_not_after = verdict.as_ref().ok().map(|peer| peer.not_after);
            notes.verdict = Some(verdict);
        });
        outcome
    }
}

fn server_identity(leaf: &Certificate, name: &ServerName<'_>) -> Result<String, Refusal> {
    if leaf.is_valid_for(name) {
        return Ok(name.to_str().into_owned());
    }
    let reason = format!(
        "the server's certificate isn't for {}; its names are {}; set the server name to one of them",
        name.to_str(),
        list(leaf.names())
    );
    Err(Refusal(Error::new(Failure::Certificate, reason), CertificateError::NotValidForName))
}

/// rustls's two verifier traits share these methods.
macro_rules! verify_handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            let codes = self.policy.signatures().iter().flat_map(|one| one.tls_codes());
            codes.copied().map(SignatureScheme::from).collect()
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify_in_handshake((leaf, intermediates), Some(server_name))?;
        Ok(ServerCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.verify_in_handshake((leaf, intermediates), None)?;
        Ok(ClientCertVerified::assertion())
    }

    verify_handshake_signatures!();
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.0
    }
}
