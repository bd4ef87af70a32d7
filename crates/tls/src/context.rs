//! What passes between one handshake and rustls's callbacks.

use std::cell::RefCell;
use std::sync::Arc;

use qshield_crypto::Algorithm;
use qshield_pki::VerifiedChain;
use rustls::client::danger::ServerCertVerifier;
use zeroize::Zeroizing;

use crate::references::KnownCertificates;
use crate::session::VerifiedPeer;
use crate::{Error, Failure};

tokio::task_local! {
    static CONTEXT: RefCell<HandshakeContext>;
}

/// What rustls's callbacks learn during one handshake. They are shared between connections and
/// told nothing of which one they serve, so this travels with the task.
#[derive(Default)]
pub(crate) struct HandshakeContext {
    /// On the chain that the peer showed in this handshake.
    pub(crate) verdict: Option<Result<VerifiedPeer, Error>>,
    /// At a server, that chain as rustls will write it in a ticket.
    pub(crate) shown_chain: Vec<u8>,
    /// At a server, the chain of the last ticket that was opened. Anyone can replay a ticket, so this
    /// proves nothing unless the handshake was resumed with it.
    pub(crate) ticket_chain: Option<Arc<VerifiedChain>>,
    pub(crate) tickets_tried: usize,
    /// At a client, what checks the server, and the certificates that the hello listed.
    pub(crate) server_verifier: Option<Arc<dyn ServerCertVerifier>>,
    pub(crate) known: Option<Arc<KnownCertificates>>,
    pub(crate) sends_references: bool,
    pub(crate) presented: Option<Arc<[&'static Algorithm]>>,
    /// Taken by the key exchange that mixes it in.
    pub(crate) qkd_key: Option<QkdKey>,
}

impl HandshakeContext {
    pub(crate) async fn during<T>(self, handshake: impl Future<Output = T>) -> (T, Self) {
        CONTEXT
            .scope(RefCell::new(self), async { (handshake.await, CONTEXT.with(RefCell::take)) })
            .await
    }

    /// As [`Self::during`]. Also says whether a key went in, and fails if one was given and didn't.
    pub(crate) async fn mixing<T>(
        self,
        handshake: impl Future<Output = Result<T, Error>>,
    ) -> (Result<(T, bool), Error>, Self) {
        let has_key = self.qkd_key.is_some();
        let (outcome, context) = self.during(handshake).await;
        let outcome = match (outcome, context.qkd_key.is_some()) {
            (Ok(_), true) => Err(Error::new(Failure::Policy, "the QKD key wasn't mixed in")),
            (Err(error), false) if has_key && error.failure == Failure::Malformed => {
                let reason = format!("{error}; do the two key managers give the same key?");
                Err(Error::new(Failure::QkdKey, reason))
            }
            (outcome, _) => outcome.map(|finished| (finished, has_key)),
        };
        (outcome, context)
    }

    /// For a step that runs on another thread.
    pub(crate) fn lend_to<T>(self, step: impl FnOnce() -> T) -> (T, Self) {
        CONTEXT.sync_scope(RefCell::new(self), || (step(), CONTEXT.with(RefCell::take)))
    }

    pub(crate) fn with<T>(update: impl FnOnce(&mut Self) -> T) -> Option<T> {
        CONTEXT.try_with(|context| update(&mut context.borrow_mut())).ok()
    }
}

pub type QkdKey = Zeroizing<[u8; 32]>;
