//! What a listener's settings ask of a link.

use std::sync::Arc;

use qshield_crypto::Algorithm;
use qshield_pki::{Credential, Usage};
use qshield_tls::{Client, Established, Policy, Server, Transcript};
use tokio::time::Instant;

use crate::server::gateway::ListenerState;
use crate::state::service::{Service, Violation};
use crate::upstream::qkd::Qkd;

/// A route's settings for the links that it takes.
pub(crate) struct LinkServer {
    pub(crate) server: Server,
    pub(crate) qkd: Option<Arc<Qkd>>,
}

/// A route's settings for the links that it dials.
#[derive(Clone, Copy)]
pub(crate) struct LinkClient<'a> {
    pub(crate) client: &'a Client,
    pub(crate) qkd: Option<&'a Arc<Qkd>>,
}

pub(super) struct LinkConfig<'a> {
    pub(super) policy: &'a Arc<Policy>,
    pub(super) qkd: Option<&'a Arc<Qkd>>,
    credentials: Vec<&'a Credential>,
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

const TURNED_OFF: &str = "links were turned off";

pub(super) fn server_for<'a>(
    service: &'a Service,
    session: &Transcript,
) -> Result<&'a LinkServer, Violation> {
    let route = service.route_of(Some(session))?;
    route.link.as_ref().ok_or_else(|| service.violation(TURNED_OFF))
}

pub(super) fn client_for(service: &Service) -> Result<LinkClient<'_>, Violation> {
    let client = service.route(None).and_then(|route| route.upstreams.link_client());
    client.ok_or_else(|| service.violation(TURNED_OFF))
}

pub(super) fn qkd_for<'a>(service: &'a Service, session: &Transcript) -> Option<&'a Arc<Qkd>> {
    match session.session().our_end {
        Usage::Server => server_for(service, session).ok()?.qkd.as_ref(),
        _ => client_for(service).ok()?.qkd,
    }
}

impl<'a> LinkConfig<'a> {
    /// An error is one that no re-key can mend.
    pub(super) fn of(service: &'a Service, session: &Transcript) -> Result<Self, Violation> {
        if session.session().our_end == Usage::Server {
            let LinkServer { server, qkd } = server_for(service, session)?;
            let (policy, credentials) = (server.policy(), server.credentials().collect());
            let verdict = server.recheck(session).map(drop);
            let verdict = verdict.map_err(|error| Violation::new(error.into(), policy));
            return Ok(Self { policy, qkd: qkd.as_ref(), credentials, verdict });
        }
        let LinkClient { client, qkd } = client_for(service)?;
        let verdict =
            service.routes.iter().try_for_each(|one| one.upstreams.recheck(Some(session)));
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
    pub(super) fn of(settings: &ListenerState, session: &Transcript) -> Result<Self, Violation> {
        Ok(LinkConfig::of(&settings.service, session)?.params(settings))
    }
}
