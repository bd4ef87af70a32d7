//! Interim (1xx) responses on their way to a client.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use hyper::{Response, StatusCode};
use parking_lot::Mutex;

/// One request's. The service's connection fills it, and the client's empties it.
#[derive(Default)]
pub(crate) struct Interims {
    waiting: Queue<Response<()>>,
    client: AtomicWaker,
    /// The service has said `100 Continue`.
    has_agreed: AtomicBool,
    upload: AtomicWaker,
}

/// It takes no lock while it is empty, which it nearly always is.
pub(crate) struct Queue<T> {
    has_items: AtomicBool,
    items: Mutex<Vec<T>>,
}

impl Interims {
    pub(crate) fn send(&self, interim: Response<()>) {
        self.waiting.extend([interim]);
        self.client.wake();
    }

    pub(crate) fn send_continue(&self) {
        let mut interim = Response::new(());
        *interim.status_mut() = StatusCode::CONTINUE;
        self.send(interim);
    }

    pub(crate) fn agree(&self) {
        self.has_agreed.store(true, SeqCst);
        self.upload.wake();
    }

    pub(crate) fn poll_agreed(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.upload.register(cx.waker());
        if self.has_agreed.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Gives those that came before the result.
    pub(crate) fn poll_beside<F: Future>(
        &self,
        answer: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> (Vec<Response<()>>, Poll<F::Output>) {
        let polled = answer.poll(cx);
        if polled.is_pending() {
            self.client.register(cx.waker());
        }
        (self.waiting.take(), polled)
    }

    /// hyper can't send them over HTTP/1.1, so they go to `wire`, which `ClientIo` writes out.
    pub(crate) async fn write_until<F: Future>(
        &self,
        mut answer: Pin<&mut F>,
        wire: &Queue<u8>,
    ) -> F::Output {
        let answered = poll_fn(|cx| {
            let (interims, polled) = self.poll_beside(answer.as_mut(), cx);
            interims.iter().for_each(|interim| wire.extend(encode(interim)));
            polled
        });
        let answered = answered.await;
        if wire.has_items.load(SeqCst) {
            // hyper flushes meanwhile. What the client has no room for mustn't follow the final one.
            tokio::task::yield_now().await;
            wire.take();
        }
        answered
    }
}

impl<T> Queue<T> {
    fn extend(&self, more: impl IntoIterator<Item = T>) {
        self.items.lock().extend(more);
        self.has_items.store(true, SeqCst);
    }

    pub(crate) fn take(&self) -> Vec<T> {
        if self.has_items.load(SeqCst) && self.has_items.swap(false, SeqCst) {
            return std::mem::take(&mut self.items.lock());
        }
        Vec::new()
    }
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { has_items: AtomicBool::new(false), items: Mutex::default() }
    }
}

fn encode(interim: &Response<()>) -> Vec<u8> {
    let (code, reason) = (interim.status().as_u16(), interim.status().canonical_reason());
    let mut bytes = format!("HTTP/1.1 {code} {}\r\n", reason.unwrap_or_default()).into_bytes();
    for (name, value) in interim.headers() {
        bytes.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    bytes.extend(b"\r\n");
    bytes
}
