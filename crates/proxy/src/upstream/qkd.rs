//! A listener's key manager.

use std::time::Duration;

use qshield_qkd::{Key, KeyId, Manager, SaeId};
use qshield_tls::Session;

use crate::config::links::QkdPeer;
use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) struct Qkd {
    pub(crate) manager: Manager,
    pub(crate) is_required: bool,
    pub(crate) peers: Vec<QkdPeer>,
}

impl Qkd {
    /// From the peer's verified name, so that no peer can have us take keys meant for another.
    pub(crate) fn sae_of(&self, session: &Session) -> Result<SaeId, CloseReason> {
        let name = session.peer.as_deref().map_or("", |peer| &peer.identity);
        match self.peers.iter().find(|peer| peer.name.eq_ignore_ascii_case(name)) {
            Some(peer) => Ok(peer.sae.clone()),
            None => name.parse().map_err(|_| {
                Outcome::NoQkdKey
                    .because(format_args!("{name:?} is no SAE ID; give its ID with --qkd-peer"))
            }),
        }
    }

    /// In sessions' worth, if the key manager answers, and then if it states its stock.
    pub(crate) async fn stock(&self, peer: &SaeId) -> Option<Option<u64>> {
        Some(self.manager.status(peer).await.ok()?.keys_in_stock())
    }

    pub(crate) async fn draw(&self, peer: &SaeId) -> Result<(KeyId, Key), CloseReason> {
        self.manager.draw(peer).await.map_err(|error| Outcome::NoQkdKey.because(error))
    }

    pub(crate) async fn redeem(
        &self,
        session: &Session,
        id: &KeyId,
        time_limit: Duration,
    ) -> Result<Key, CloseReason> {
        let redeemed = self.manager.redeem(&self.sae_of(session)?, id, time_limit).await;
        redeemed.map_err(|error| Outcome::NoQkdKey.because(error))
    }
}
