//! Turning an invite into a node's folder, or a join token into a replica.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use qshield_base::backoff::Backoff;
use qshield_base::files;
use qshield_base::text::sanitize;
use qshield_crypto::SigningKey;
use qshield_fleet::node::messages::{self, FromControlPlane, HANDSHAKE_TIMEOUT, Issued, Request};
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::rules::{ALGORITHMS, STANDBY};
use qshield_fleet::token::Kind;
use qshield_fleet::{Token, sha256};
use qshield_net::framed::{self, Framed};
use qshield_pki::{Certificate, key_pem, load_key};
use qshield_tls::Failure;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::dialler::{Dialler, fetch_keys, is_untrusted};
use crate::home::certificates::{self, CertificateStore};
use crate::home::folder::{IDENTITY, Identity, NodeHome};
use crate::home::revisions::RevisionStore;

/// Long enough for a control plane that was started at the same time.
pub(super) const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// All that a node needs to run.
pub(super) struct Enrolment {
    pub(super) identity: Identity,
    pub(super) certificates: CertificateStore,
    /// Absent only if the stored revision is damaged.
    pub(super) held: Option<StoredRevision>,
    pub(super) kind: NodeKind,
}

pub(super) enum NodeKind {
    Single {
        folder: NodeHome,
        revisions: RevisionStore,
    },
    /// It writes nothing to disk.
    Replica {
        renewal_key: Arc<SigningKey>,
    },
}

/// What the secret in a replica's token is.
#[derive(Clone, Copy)]
pub(super) enum Credential {
    JoinToken,
    ServiceAccount,
}

impl Enrolment {
    pub(super) fn load(folder: NodeHome) -> Result<Self> {
        let identity = folder.identity()?;
        let control_roots = Certificate::parse_all(identity.control_roots.as_bytes());
        ensure!(
            control_roots.is_ok_and(|roots| certificates::are_intact(&roots)),
            "{} is damaged; restore it, or remove the node and its folder and invite it again",
            folder.path(IDENTITY).display()
        );
        let certificates = CertificateStore::load(&folder, &identity.member)?;
        let (revisions, held) = RevisionStore::open(&folder, &identity);
        match held.as_ref().map(|held| revisions.reset(held)) {
            Some(Ok(())) => {}
            Some(Err(error)) => warn!("can't repair the stored revision's second copy: {error:#}"),
            None => warn!("{}; waiting for the control plane", folder.damaged_revision()),
        }
        Ok(Self { identity, certificates, held, kind: NodeKind::Single { folder, revisions } })
    }
}

impl NodeKind {
    pub(super) fn folder(&self) -> Option<&NodeHome> {
        match self {
            Self::Single { folder, .. } => Some(folder),
            Self::Replica { .. } => None,
        }
    }

    pub(super) fn revisions(&self) -> Option<RevisionStore> {
        match self {
            Self::Single { revisions, .. } => Some(revisions.clone()),
            Self::Replica { .. } => None,
        }
    }
}

pub(super) async fn enrol(token: &Token, folder: &NodeHome) -> Result<()> {
    ensure!(
        token.kind == Kind::Invite,
        "that token is for the API; `qshield control invite` makes one for a node"
    );
    let staging = folder.staging()?;
    // Stored first: the same key may use the token again, if a crash loses the answer.
    let pending = staging.path("enrolling.key");
    if !pending.exists() {
        files::write_secret(&pending, &key_pem(&SigningKey::generate_for(STANDBY)?)?)?;
    }
    let key = load_key(&pending)?;
    let request = Request::Enrol {
        name: token.name.clone(),
        secret: token.secret.clone(),
        key: certificates::public(&key),
    };
    let (identity, issued, held) = request_enrolment(token, &request).await?;
    first_certificates(Some(&staging), &identity, vec![key], &issued)?;
    RevisionStore::open(&staging, &identity).0.reset(&held)?;
    staging.store_identity(&identity)?;
    folder.replace_with(&staging)?;
    files::remove(&folder.path("enrolling.key"))?;
    info!("enrolled as {}", token.name);
    Ok(())
}

pub(super) async fn enrol_replica(token: &Token, credential: Credential) -> Result<Enrolment> {
    // The policy isn't known yet, and keys cost less than asking first.
    let keys = ALGORITHMS.into_iter().map(SigningKey::generate_for);
    let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
    let renewal_key = SigningKey::generate_for(STANDBY)?;
    let request = {
        let (secret, renewal_key) = (token.secret.clone(), certificates::public(&renewal_key));
        let keys = keys.iter().map(certificates::public).collect();
        match credential {
            Credential::JoinToken => Request::EnrolReplica { secret, renewal_key, keys },
            Credential::ServiceAccount => Request::EnrolPod { token: secret, renewal_key, keys },
        }
    };
    let (identity, issued, held) = request_enrolment(token, &request).await?;
    let needs = held.verified.revision.needs(&identity.member, held.step);
    keys.retain(|key| needs.contains(&key.algorithm()));
    let certificates = first_certificates(None, &identity, keys, &issued)?;
    info!("enrolled as {}", identity.member.listed_name());
    let kind = NodeKind::Replica { renewal_key: Arc::new(renewal_key) };
    Ok(Enrolment { identity, certificates, held: Some(held), kind })
}

async fn request_enrolment(
    token: &Token,
    request: &Request,
) -> Result<(Identity, Issued, StoredRevision)> {
    let (answer, token) = ask(token.clone(), request).await?;
    let (member, control_roots, issued, directive, keys) = match answer {
        FromControlPlane::Enrolled { member, control_roots, issued, directive, keys } => {
            (member, control_roots, issued, directive, keys)
        }
        FromControlPlane::Refused(why) => {
            bail!("the control plane refused to enrol {}: {}", token.name, sanitize(&why, 1000))
        }
        _ => bail!("the control plane's answer makes no sense"),
    };

    let identity = Identity {
        member,
        addresses: token.addresses.clone(),
        revision_key: token.revision_key.clone(),
        invite: sha256(&*token.secret),
        control_roots,
        key_set: None,
    };
    let identity = keys.and_then(|update| identity.updated(&update)).unwrap_or(identity);
    let verified = directive.signed.context("no revision came")?.verify(&identity.revision_keys());
    let verified = Arc::new(verified.context("refused the fleet's revision")?);
    Ok((identity, issued, StoredRevision::new(verified, directive.position.step)))
}

fn first_certificates(
    folder: Option<&NodeHome>,
    identity: &Identity,
    keys: Vec<SigningKey>,
    issued: &Issued,
) -> Result<CertificateStore> {
    let mut certificates = CertificateStore::default();
    // They came over a connection that the key pinned in the token verified.
    certificates.add_roots(folder, &issued.roots, |_| true)?;
    certificates.add(folder, &identity.member, keys, &issued.certificates, true)
}

/// Also gives the token with the keys that it pins now, if those in it have been rotated.
async fn ask(mut token: Token, request: &Request) -> Result<(FromControlPlane, Token)> {
    let alpn = [messages::ALPN, messages::ENROLMENT_ALPN];
    let (deadline, mut has_warned) = (Instant::now() + FIRST_CONTACT_TIMEOUT, false);
    let (mut handshake_failures, mut backoff) = (0, Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
    // So that replicas that start together spread over the control plane's.
    let first = usize::from(qshield_pki::random::<1>()?[0]);
    for address in token.addresses.clone().iter().cycle().skip(first) {
        let dialler = Dialler::lattice_free(Arc::new(token.trust()?), &alpn)?;
        let attempt = async {
            let mut channel = Framed::new(dialler.dial(address).await?, framed::MAX_BYTES);
            channel.send(request).await?;
            timeout(HANDSHAKE_TIMEOUT, channel.receive()).await?
        };
        let error = match attempt.await {
            Ok(answer) => return Ok((answer, token)),
            Err(error) => error,
        };
        if is_untrusted(&error)
            && Instant::now() < deadline
            && let Some(updated) =
                fetch_keys(address).await.ok().and_then(|update| token.updated(&update))
        {
            (token, handshake_failures) = (updated, 0);
            continue;
        }
        let tls = error.downcast_ref::<qshield_tls::Error>();
        handshake_failures = if tls.is_some_and(|tls| tls.failure != Failure::Closed) {
            handshake_failures + 1
        } else {
            0
        };
        if handshake_failures == token.addresses.len() {
            return Err(error.context(
                "what answers isn't the control plane that made the token, so it wasn't sent",
            ));
        } else if Instant::now() >= deadline {
            return Err(error.context(
                "can't reach the control plane to enrol; start it, or check its --advertise",
            ));
        } else if !std::mem::replace(&mut has_warned, true) {
            warn!("can't reach the control plane yet: {error:#}");
        }
        sleep(backoff.next_delay() / u32::try_from(token.addresses.len())?).await;
    }
    bail!("the token has no address")
}
