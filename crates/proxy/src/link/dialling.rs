//! Setting up a link, from its client's side.

use std::pin::Pin;

use bytes::Bytes;
use qshield_tls::ServerName;

use super::notice::Notice;
use super::session_monitor::SessionMonitor;
use super::transport::{self, LinkTransport};
use crate::io::link_request::LinkRequest;
use crate::io::link_state::Link;
use crate::io::timeouts::in_time;
use crate::io::tunnel::Tunnel;
use crate::state::listener::ListenerState;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::backend::Backend;
use crate::upstream::link_pool::PooledLink;

pub(super) type Http2 = h2::client::Connection<LinkTransport, Bytes>;
type NextNotice = Pin<Box<dyn Future<Output = Result<(Notice, Tunnel), CloseReason>> + Send>>;

/// A link whose server has admitted us.
pub(super) struct EstablishedLink {
    pub(super) transport: LinkTransport,
    /// What it was dialled as.
    pub(super) name: ServerName<'static>,
    pub(super) http2: Http2,
    pub(super) pooled: PooledLink,
    pub(super) notices: Notices,
    pub(super) notice: Notice,
    pub(super) monitor: SessionMonitor,
}

/// The server's notices after its first. After an error no more come.
#[derive(Default)]
pub(super) struct Notices(Option<NextNotice>);

impl Notices {
    fn on(mut stream: Tunnel) -> Self {
        Self(Some(Box::pin(async move { Ok((Notice::read(&mut stream).await?, stream)) })))
    }

    /// It may be cancelled and called again.
    pub(super) async fn next(&mut self) -> Result<Notice, CloseReason> {
        let Some(next) = &mut self.0 else { return std::future::pending().await };
        let (notice, stream) = next.await.inspect_err(|_| self.0 = None)?;
        *self = Self::on(stream);
        Ok(notice)
    }
}

pub(super) async fn dial(
    backend: &Backend,
    settings: ListenerState,
) -> Result<EstablishedLink, CloseReason> {
    let service = settings.service.clone();
    let route = service.route(None).ok_or_else(|| Outcome::NoRoute.because("its route is gone"))?;
    let (first, name) =
        route.upstreams.dial_link(backend, service.dial_context(&settings.metrics)).await?;
    let mut transport = LinkTransport::new(first);
    let session = transport.stream().session().clone();
    let link = Link::new(session.clone(), settings.since);
    let monitor = SessionMonitor::new(settings, session)?;
    in_time(service.limits.handshake_timeout(), async move {
        // A server that refuses our certificate says so in place of this.
        let notice = Notice::read(&mut transport).await;
        let notice = notice.map_err(|ending| transport.verdict(Ok(())).err().unwrap_or(ending))?;
        let handshake = h2::client::Builder::new()
            .initial_window_size(transport::STREAM_WINDOW)
            .initial_connection_window_size(transport::LINK_WINDOW)
            .initial_max_send_streams(transport::MAX_STREAMS as usize)
            .max_frame_size(transport::FRAME_BYTES)
            .max_send_buffer_size(transport::SEND_BUFFER_BYTES)
            .max_header_list_size(transport::MAX_HEADER_BYTES)
            .max_concurrent_reset_streams(transport::REMEMBERED_RESETS)
            .reset_stream_duration(transport::RESET_MEMORY)
            .max_local_error_reset_streams(transport::MAX_STRAY_FRAMES)
            .enable_push(false)
            .handshake(transport.clone());
        let (opener, http2) = handshake.await.map_err(|error| transport.close_reason(error))?;
        let pooled = PooledLink { link, opener };
        let notices = Notices::on(pooled.request(&LinkRequest::Notices)?);
        Ok(EstablishedLink { transport, name, http2, pooled, notices, notice, monitor })
    })
    .await
}
