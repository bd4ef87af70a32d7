//! The handshake for a link's next session, which runs on a stream of the present one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use h2::server::SendResponse;
use hyper::{Response, StatusCode};
use qshield_qkd::{Key, KeyId};
use qshield_tls::{
    Binding, Client, Established, Hello, RekeyError, ServerName, Successor, Transcript,
};

use super::link_config::server_for;
use super::transport::Wire;
use crate::io::link_request::{Ask, reason_in, refusal};
use crate::io::tunnel::Tunnel;
use crate::server::gateway::Current;
use crate::telemetry::access_line::Record;
use crate::telemetry::metrics::Role;
use crate::telemetry::outcome::{Ending, Outcome};

/// Re-keys that a server takes at once. A client keeps to half of it.
pub(super) const BURST: u32 = 16;
/// And one more for each of these.
pub(super) const SPACING: Duration = Duration::from_millis(50);

pub(super) type Underway<T> = std::pin::Pin<Box<dyn Future<Output = Result<T, Setback>> + Send>>;

/// Why a re-key didn't come about.
pub(super) enum Setback {
    /// The present session goes on.
    Failed(Ending),
    /// The link's streams may finish, and then it closes.
    OtherIdentity(Ending),
    /// The link is under attack.
    Relayed(Ending),
}

/// The client's part.
pub(super) async fn propose(
    opener: SendRequest<Bytes>,
    binding: Binding,
    (client, name): (&Client, &ServerName<'static>),
    key: Option<(KeyId, Key)>,
    settings: &Current,
) -> Result<Successor, Setback> {
    let (id, key) = key.unzip();
    let request = Ask::Rekey { epoch: binding.epoch(), key: id }.encode();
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
    let new = client.connect_to(name, tunnel, key).await.map_err(Ending::from);
    settings.metrics.handshake(Role::Client, new.as_ref().map(|new| new.session()));
    Ok(binding.propose(new?).await?)
}

/// The server's part. On success `wire` is ready for the client to switch.
pub(super) async fn accept(
    (incoming, mut respond): (RecvStream, SendResponse<Bytes>),
    (wire, present): (Wire, Arc<Transcript>),
    key: Option<KeyId>,
    mut record: Record,
    settings: Current,
) -> Result<(), Setback> {
    let service = &settings.service;
    let ours = server_for(service, &present).map_err(|gone| gone.ending)?;
    let key = match (&ours.qkd, key) {
        (Some(qkd), Some(id)) => qkd.redeem(present.session(), &id).await.map(Some),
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
    let binding = wire.stream().binding().map_err(Ending::from)?;
    let tunnel = Tunnel::answered(respond.send_response(Response::new(()), false)?, incoming);
    let handshake = async {
        let hello = Hello::read(tunnel, &[]).await?;
        record.offer = Some(hello.offer().clone());
        ours.server.accept_with(hello, key).await
    };
    let new = handshake.await.map_err(Ending::from);
    let session = new.as_ref().map(|new| new.session());
    settings.metrics.handshake(Role::Server, session);
    if let Some(fleet) = service.fleet.as_ref().filter(|_| session.is_ok()) {
        fleet.tally.accepted(service, &record, session);
    }
    Ok(binding.accept(new?, |next| wire.stream().expect(Some(next))).await?)
}

/// Waits for ever if there is none.
pub(super) async fn outcome_of<T>(underway: &mut Option<Underway<T>>) -> Result<T, Setback> {
    let Some(rekey) = underway else { return std::future::pending().await };
    let outcome = rekey.await;
    *underway = None;
    outcome
}

impl Setback {
    pub(super) fn ending(&self) -> &Ending {
        let (Self::Failed(ending) | Self::OtherIdentity(ending) | Self::Relayed(ending)) = self;
        ending
    }
}

impl From<Ending> for Setback {
    fn from(ending: Ending) -> Self {
        Self::Failed(ending)
    }
}

impl From<h2::Error> for Setback {
    fn from(error: h2::Error) -> Self {
        Outcome::Abandoned.because(format_args!("the re-key broke off: {error}")).into()
    }
}

impl From<RekeyError> for Setback {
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
