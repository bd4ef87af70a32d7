//! A copy of a request's body, so that it can be sent again if an HTTP/2 service turns it away.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use qshield_net::BoxError;

use crate::io::memory::Charge;
use crate::upstream::http_pool::RequestBody;

const MAX_KEPT_BYTES: usize = 64 << 10;

/// The copy is kept until this is dropped.
pub(super) struct Replay(Arc<Mutex<Shared>>);

struct Shared {
    source: RequestBody,
    has_ended: bool,
    /// Absent once the body is too large, has failed, or won't be needed again.
    kept: Option<Kept>,
    /// Only the latest attempt may read on.
    attempt: usize,
}

struct Kept {
    /// Copied, since even a tiny frame pins the whole buffer that it was read into.
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    charge: Charge,
}

struct Attempt {
    shared: Arc<Mutex<Shared>>,
    number: usize,
    /// What earlier attempts took from the client.
    again: VecDeque<Frame<Bytes>>,
}

impl Replay {
    /// Puts the first attempt's body in the place of `body`.
    pub(super) fn record(body: &mut RequestBody, charge: Charge) -> Self {
        let kept = Some(Kept { data: Vec::new(), trailers: None, charge });
        let source = RequestBody(body.0.take());
        let shared = Arc::new(Mutex::new(Shared { source, has_ended: false, kept, attempt: 0 }));
        let first = Attempt { shared: shared.clone(), number: 0, again: VecDeque::new() };
        body.0 = Some(first.boxed());
        Self(shared)
    }

    /// The body from its start, if all that was sent of it is still here.
    pub(super) fn again(&self) -> Option<RequestBody> {
        let mut shared = self.0.lock();
        let Kept { data, trailers, .. } = shared.kept.as_ref()?;
        let data = (!data.is_empty()).then(|| Frame::data(Bytes::copy_from_slice(data)));
        let again = data.into_iter().chain(trailers.clone().map(Frame::trailers)).collect();
        shared.attempt += 1;
        let attempt = Attempt { shared: self.0.clone(), number: shared.attempt, again };
        Some(RequestBody(Some(attempt.boxed())))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        self.0.lock().kept = None;
    }
}

impl Kept {
    fn with(mut self, frame: &Frame<Bytes>) -> Option<Self> {
        match frame.data_ref() {
            Some(data) if self.data.len() + data.len() > MAX_KEPT_BYTES => return None,
            Some(data) => self.data.extend_from_slice(data),
            None => self.trailers = frame.trailers_ref().cloned(),
        }
        self.charge.set(self.data.capacity());
        Some(self)
    }
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(frame) = self.again.pop_front() {
            return Poll::Ready(Some(Ok(frame)));
        }
        let mut shared = self.shared.lock();
        if shared.attempt != self.number {
            return Poll::Ready(Some(Err("the request has been sent again".into())));
        } else if shared.has_ended {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut shared.source).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => shared.kept = shared.kept.take().and_then(|kept| kept.with(frame)),
            Some(Err(_)) => shared.kept = None,
            None => shared.has_ended = true,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        self.again.is_empty()
            && shared.attempt == self.number
            && (shared.has_ended || shared.source.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let again: usize = self.again.iter().filter_map(Frame::data_ref).map(Bytes::len).sum();
        let unread = self.shared.lock().source.size_hint().exact();
        unread.map_or_else(SizeHint::default, |bytes| SizeHint::with_exact(bytes + again as u64))
    }
}
