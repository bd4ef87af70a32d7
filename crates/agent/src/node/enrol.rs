//! Turning an invite into a node's folder.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use qshield_base::files;
use qshield_base::text::sanitize;
use qshield_crypto::SigningKey;
use qshield_fleet::node::messages::{self, FromControlPlane, HANDSHAKE_TIMEOUT, Request};
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::rules::STANDBY;
use qshield_fleet::token::Kind;
use qshield_fleet::{Token, sha256};
use qshield_net::framed::{self, Framed};
use qshield_pki::{key_pem, load_key};
use qshield_tls::Failure;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use crate::dialler::Dialler;
use crate::home::certificates::{self, CertificateStore};
use crate::home::folder::{Identity, NodeHome};
use crate::home::revisions::RevisionStore;

/// Long enough for a control plane that was started at the same time.
pub(super) const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY: Duration = Duration::from_millis(500);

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

    let (member, control_roots, issued, directive) = match ask(token, &request).await? {
        FromControlPlane::Enrolled { member, control_roots, issued, directive } => {
            (member, control_roots, issued, directive)
        }
        FromControlPlane::Refused(why) => {
            bail!("the control plane refused to enrol {}: {}", token.name, sanitize(&why, 1000))
        }
        _ => bail!("the control plane's answer makes no sense"),
    };
    let verified = directive.signed.context("no revision came")?.verify(&token.revision_key);
    let held = StoredRevision::new(
        Arc::new(verified.context("refused the fleet's revision")?),
        directive.position.step,
    );
    let mut certificates = CertificateStore::default();
    // This connection was verified by the key pinned in the token.
    certificates.add_roots(&staging, &issued.roots, |_| true)?;
    certificates.add(&staging, &member, vec![key], &issued.certificates, true)?;
    RevisionStore::open(&staging, &token.revision_key).0.reset(&held)?;
    staging.store_identity(&Identity {
        member,
        addresses: token.addresses.clone(),
        revision_key: token.revision_key.clone(),
        invite: sha256(&*token.secret),
        control_roots,
    })?;
    folder.replace_with(&staging)?;
    files::remove(&folder.path("enrolling.key"))?;
    info!("enrolled as {}", token.name);
    Ok(())
}

async fn ask(token: &Token, request: &Request) -> Result<FromControlPlane> {
    let dialler = Dialler::lattice_free(Arc::new(token.trust()?), messages::ALPN)?;
    let (deadline, mut has_warned) = (Instant::now() + FIRST_CONTACT_TIMEOUT, false);
    let mut handshake_failures = 0;
    for address in token.addresses.iter().cycle() {
        let attempt = async {
            let mut channel = Framed::new(dialler.dial(address).await?, framed::MAX_BYTES);
            channel.send(request).await?;
            timeout(HANDSHAKE_TIMEOUT, channel.receive()).await?
        };
        let error = match attempt.await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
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
        sleep(RETRY / u32::try_from(token.addresses.len())?).await;
    }
    bail!("the token has no address")
}
