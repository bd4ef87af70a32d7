//! The handshake for a link's next session, which runs on a stream of the present one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use h2::server::SendResponse;
use hyper::{Response, StatusCode};
use qshield_qkd::{Key, KeyId};
use qshield_tls::{Binding, Client, Hello, RekeyError, ServerName, Session, Successor};

use super::transport::LinkTransport;
use crate::io::link_request::{LinkRequest, reason_in, refusal};
use crate::io::tunnel::Tunnel;
use crate::state::listener::ListenerState;
use crate::telemetry::access_line::Record;
use crate::telemetry::metrics::Role;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// Re-keys that a server takes at once. A client keeps to half of it.
pub(super) const BURST: u32 = 16;
/// And one more for each of these.
pub(super) const SPACING: Duration = Duration::from_millis(50);

/// Well within the time that a client gives a re-key.
const MAX_KEY_WAIT: Duration = Duration::from_mins(1);

pub(super) type PendingRekey<T> =
    std::pin::Pin<Box<dyn Future<Output = Result<T, RekeyFailure>> + Send>>;

/// Why a re-key didn't come about.
pub(super) enum RekeyFailure {
    /// The present session goes on.
    Failed(CloseReason),
    /// The link's streams may finish, and then it closes.
    OtherIdentity(CloseReason),
    /// The link is under attack.
    Relayed(CloseReason),
}

/// The client's part.
pub(super) async fn propose(
    opener: SendRequest<Bytes>,
    binding: Binding,
    (client, name): (&Client, &ServerName<'static>),
    key: Option<(KeyId, Key)>,
    settings: &ListenerState,
) -> Result<Successor, RekeyFailure> {
    let (id, key) = key.unzip();
    let request = LinkRequest::Rekey { epoch: binding.epoch(), key: id }.encode();
    let (answer, outgoing) = opener.ready().await?.send_request(request, false)?;
    let answer = answer.await?;
    let outcome = match answer.status() {
        StatusCode::OK => Outcome::Ok,
        StatusCode::SERVICE_UNAVAILABLE => Outcome::NoQkdKey,
        StatusCode::TOO_MANY_REQUESTS => Outcome::RateLimited,
        _ => Outcome::PeerRefused,
    };
    if outcome != Outcome::Ok {
        return Err(outcome.because(reason_in(answer.headers())).into());
    }
    let tunnel = Tunnel::answered(outgoing, answer.into_body());
    let new = client.connect_to(name, tunnel, key).await.map_err(CloseReason::from);
    settings.metrics.handshake(Role::Client, new.as_ref().map(|new| new.session()));
    Ok(binding.propose(new?).await?)
}

/// The server's part. On success `transport` is ready for the client to switch.
pub(super) async fn accept(
    (incoming, mut respond): (RecvStream, SendResponse<Bytes>),
    (transport, present): (LinkTransport, Arc<Session>),
    key: Option<KeyId>,
    mut record: Record,
    settings: ListenerState,
) -> Result<(), RekeyFailure> {
    let service = &settings.service;
    let ours = service.link_server(&present).map_err(|gone| gone.ending)?;
    // A link has a handshake's time to get its first key, and the handshake itself needs some of it.
    let time_limit = service.limits.handshake_timeout().min(MAX_KEY_WAIT * 2) / 2;
    let key = match (&ours.qkd, key) {
        (Some(qkd), Some(id)) => qkd.redeem(&present, &id, time_limit).await.map(Some),
        (Some(qkd), None) if qkd.is_required => {
            Err(Outcome::NoQkdKey.because("the server requires a QKD key; give the client --qkd"))
        }
        (None, Some(_)) => Err(Outcome::NoQkdKey.because("the server has no key manager")),
        (_, None) => Ok(None),
    };
    let key = key.inspect_err(|ending| {
        let answer = refusal(StatusCode::SERVICE_UNAVAILABLE, &ending.reason);
        let _ = respond.send_response(answer, true);
    })?;
    let binding = transport.stream().binding().map_err(CloseReason::from)?;
    let tunnel = Tunnel::answered(respond.send_response(Response::new(()), false)?, incoming);
    let handshake = async {
        let hello = Hello::read(tunnel, &[]).await?;
        record.offer = Some(hello.offer().clone());
        ours.server.accept_with(hello, key).await
    };
    let new = handshake.await.map_err(CloseReason::from);
    let session = new.as_ref().map(|new| new.session());
    settings.metrics.handshake(Role::Server, session);
    if let Some(fleet) = service.fleet.as_ref().filter(|_| session.is_ok()) {
        fleet.usage.accepted(service.route_name(&record), &record, session);
    }
    Ok(binding.accept(new?, |next| transport.stream().expect(Some(next))).await?)
}

/// Waits for ever if there is none.
pub(super) async fn outcome_of<T>(
    pending: &mut Option<PendingRekey<T>>,
) -> Result<T, RekeyFailure> {
    let Some(rekey) = pending else { return std::future::pending().await };
    let outcome = rekey.await;
    *pending = None;
    outcome
}

impl RekeyFailure {
    pub(super) fn ending(&self) -> &CloseReason {
        let (Self::Failed(ending) | Self::OtherIdentity(ending) | Self::Relayed(ending)) = self;
        ending
    }
}

impl From<CloseReason> for RekeyFailure {
    fn from(ending: CloseReason) -> Self {
        Self::Failed(ending)
    }
}

impl From<h2::Error> for RekeyFailure {
    fn from(error: h2::Error) -> Self {
        Outcome::Abandoned.because(format_args!("the re-key broke off: {error}")).into()
    }
}

impl From<RekeyError> for RekeyFailure {
    fn from(error: RekeyError) -> Self {
        match error {
            RekeyError::Failed(error) => Self::Failed(error.into()),
            RekeyError::Relayed => Self::Relayed(Outcome::Malformed.because(error)),
            RekeyError::OtherIdentity(..) => {
                Self::OtherIdentity(Outcome::RefusedName.because(error))
            }
        }
    }
}
