//! One of the two key managers: what it answers to whom.

use std::sync::Arc;
use std::time::Instant;

use base64ct::{Base64, Encoding};
use hyper::{Method, StatusCode, Uri};
use parking_lot::Mutex;
use serde::Serialize;
use tracing::info;

use super::call::{self, Call, MAX_BITS, MAX_KEYS, MIN_BITS, Refusal};
use super::pool::{Denial, Pool, Secret};
use super::{End, MAX_STOCK};
use crate::wire::{KeyContainer, NamedKey};
use crate::{KEY_BITS, Status};

pub(super) struct Station {
    pub(super) end: End,
    /// The one application that may call here.
    pub(super) own_sae: String,
    pub(super) peer_sae: String,
    pub(super) pool: Arc<Mutex<Pool>>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Answer {
    Status(Status),
    Keys(KeyContainer),
    Error { message: String },
}

impl Station {
    pub(super) fn answer(
        &self,
        caller: &str,
        method: &Method,
        uri: &Uri,
        body: &[u8],
    ) -> Result<Answer, Refusal> {
        let Self { end, own_sae, peer_sae, pool } = self;
        if caller != own_sae {
            let message = format!("this key manager serves {own_sae}, not {caller}");
            return Err(Refusal(StatusCode::UNAUTHORIZED, message));
        }
        let (peer, call) = call::read(method, uri, body)?;
        if peer != *peer_sae {
            return Err(Refusal::bad_request(format!("the only peer of {own_sae} is {peer_sae}")));
        }

        let (mut pool, now) = (pool.lock(), Instant::now());
        let (verb, keys) = match call {
            Call::Status => return Ok(Answer::Status(self.status(pool.stock(now)))),
            Call::Draw { number, bytes_each } => ("drew", pool.draw(*end, number, bytes_each, now)),
            Call::Redeem(ids) => ("redeemed", pool.redeem(*end, &ids)),
        };
        let keys = keys.map_err(refusal)?;
        info!("{own_sae} {verb} {}; {} in stock", keys.len(), pool.stock(now));
        Ok(Answer::Keys(KeyContainer { keys: keys.into_iter().map(named).collect() }))
    }

    fn status(&self, stock: u64) -> Status {
        Status {
            source_kme_id: Some(self.end.manager_id()),
            target_kme_id: Some(self.end.other().manager_id()),
            master_sae_id: Some(self.own_sae.clone()),
            slave_sae_id: Some(self.peer_sae.clone()),
            key_size: KEY_BITS,
            stored_key_count: stock,
            max_key_count: MAX_STOCK,
            max_key_per_request: Some(MAX_KEYS.into()),
            max_key_size: Some(MAX_BITS.into()),
            min_key_size: Some(MIN_BITS.into()),
            max_sae_id_count: Some(0),
        }
    }
}

fn named((id, key): (String, Secret)) -> NamedKey {
    NamedKey { id, key: Base64::encode_string(&key).into() }
}

fn refusal(denial: Denial) -> Refusal {
    let (code, message) = match denial {
        Denial::TooFewKeys => (StatusCode::SERVICE_UNAVAILABLE, "too few keys are in stock"),
        Denial::NoRandomness => (StatusCode::SERVICE_UNAVAILABLE, "the random generator failed"),
        Denial::AnothersKey => (StatusCode::UNAUTHORIZED, "the key was drawn for another SAE"),
        // The standard fixes these words.
        Denial::UnknownKey => {
            (StatusCode::BAD_REQUEST, "one or more keys specified are not found on KME")
        }
    };
    Refusal(code, message.to_owned())
}
