//! The body of a client's HTTP/2 request.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use hyper::body::{Body, Frame, SizeHint};
use hyper::{HeaderMap, header};
use tokio::runtime::Handle;

use crate::http::headers;

/// An upload that was answered early is discarded for this long before its stream is reset. curl
/// 7.88 loses an answer that arrives together with the reset.
const LINGER_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Http2Body {
    /// Absent if there is no body.
    stream: Option<RecvStream>,
    /// h2 holds the client to its `Content-Length`.
    remaining: Option<u64>,
    lingers: bool,
}

impl Http2Body {
    pub(crate) fn new(stream: RecvStream, head: &HeaderMap) -> Self {
        if stream.is_end_stream() {
            return Self { stream: None, remaining: Some(0), lingers: false };
        }
        let length = head.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok());
        // gRPC asks for the reset at once.
        let lingers = !headers::is_grpc(head);
        Self { stream: Some(stream), remaining: length.and_then(|text| text.parse().ok()), lingers }
    }
}

impl Body for Http2Body {
    type Data = Bytes;
    type Error = h2::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, h2::Error>>> {
        let Self { stream: Some(stream), remaining, .. } = self.get_mut() else {
            return Poll::Ready(None);
        };
        let Some(data) = ready!(stream.poll_data(cx)?) else {
            return stream
                .poll_trailers(cx)
                .map(|last| Some(last.transpose()?.map(Frame::trailers)));
        };
        let _ = stream.flow_control().release_capacity(data.len());
        *remaining = remaining.map(|bytes| bytes.saturating_sub(data.len() as u64));
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.as_ref().is_none_or(RecvStream::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl Drop for Http2Body {
    fn drop(&mut self) {
        if let Some(mut stream) = self.stream.take_if(|it| self.lingers && !it.is_end_stream())
            && let Ok(runtime) = Handle::try_current()
        {
            let discard = async move {
                while let Some(Ok(data)) = stream.data().await {
                    let _ = stream.flow_control().release_capacity(data.len());
                }
            };
            runtime.spawn(async { tokio::time::timeout(LINGER_TIME, discard).await });
        }
    }
}
