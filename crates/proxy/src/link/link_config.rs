//! What a listener's settings ask of a link.

use std::sync::Arc;

use qshield_crypto::Algorithm;
use qshield_pki::{CertifiedKey, Usage};
use qshield_tls::{Policy, Session};
use tokio::time::Instant;

use crate::state::listener::ListenerState;
use crate::state::recheck::{ClientSide, UpstreamSide, Violation};
use crate::state::service::{LinkServer, Service};
use crate::upstream::LinkClient;
use crate::upstream::qkd::Qkd;

pub(super) struct LinkConfig<'a> {
    pub(super) policy: &'a Arc<Policy>,
    pub(super) qkd: Option<&'a Arc<Qkd>>,
    credentials: Vec<&'a CertifiedKey>,
    /// On the present session.
    pub(super) verdict: Result<(), Violation>,
}

/// What a session was made from. When that changes, a new session may come out better.
#[derive(Clone)]
pub(super) struct SessionParams {
    /// When those settings took effect.
    pub(super) since: Instant,
    /// When its handshake began. Its age counts from then, however late the client switches to it.
    pub(super) began: Instant,
    pub(super) first_group: Option<&'static Algorithm>,
    pub(super) certificates: Vec<Vec<u8>>,
}

pub(super) fn qkd_for<'a>(service: &'a Service, session: &Session) -> Option<&'a Arc<Qkd>> {
    match session.our_end {
        Usage::Server => service.link_server(session).ok()?.qkd.as_ref(),
        _ => service.link_client().ok()?.qkd,
    }
}

impl<'a> LinkConfig<'a> {
    /// An error is one that no re-key can fix.
    pub(super) fn of(service: &'a Service, session: &Session) -> Result<Self, Violation> {
        if session.our_end == Usage::Server {
            let LinkServer { server, qkd } = service.link_server(session)?;
            let (policy, credentials) = (server.policy(), server.credentials().collect());
            let verdict = service.recheck(ClientSide::Link(session), UpstreamSide::None).map(drop);
            return Ok(Self { policy, qkd: qkd.as_ref(), credentials, verdict });
        }
        let LinkClient { client, qkd } = service.link_client()?;
        let verdict = service.recheck(ClientSide::Cleartext, UpstreamSide::Link(session)).map(drop);
        Ok(Self {
            policy: client.policy(),
            qkd,
            credentials: client.credentials().collect(),
            verdict,
        })
    }

    pub(super) fn params(&self, settings: &ListenerState) -> SessionParams {
        SessionParams {
            since: settings.since,
            began: Instant::now(),
            first_group: self.policy.key_exchange().first().copied(),
            certificates: self.credentials.iter().map(|one| one.leaf().der().to_vec()).collect(),
        }
    }
}

impl SessionParams {
    /// For a session that begins under `settings`.
    pub(super) fn of(settings: &ListenerState, session: &Session) -> Result<Self, Violation> {
        Ok(LinkConfig::of(&settings.service, session)?.params(settings))
    }
}
