//! A kind of connection: its protocol, its algorithms, and the operations that each end does.

use std::fmt;
use std::str::FromStr;

use qshield_base::toml_file::suggestion;
use qshield_crypto::algorithm::{X25519, same_name};

use super::calibration::{Calibration, Cycles};
use super::primitive::{Operation, Primitive};

/// Pairs are in this order. For bytes it is the sender's.
pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;

pub(crate) const MAX_ISSUERS: usize = 8;
/// A link re-keys at four fifths of the built-in policies' hour.
pub(crate) const DEFAULT_REKEY: f64 = 48.0 * 60.0;

pub(crate) const BUILT_IN: [(&str, &str); 3] = [
    ("classical", "X25519+ECDSA-P256/ECDSA-P256/ECDSA-P256"),
    ("hybrid", "X25519MLKEM768+ECDSA-P256/ECDSA-P256/ECDSA-P256"),
    ("post-quantum", "X25519MLKEM768+ML-DSA-65/ML-DSA-65/ML-DSA-65"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Suite {
    pub(crate) name: String,
    pub(crate) protocol: Protocol,
    pub key_exchange: Primitive,
    pub(crate) server: KeyChain,
    pub(crate) client: Option<KeyChain>,
    /// Shares of the connections.
    pub(crate) resumption: f64,
    pub(crate) hello_retry: f64,
    pub(crate) new_peers: f64,
    /// The application's bytes each way.
    pub(crate) data: [f64; 2],
    /// Seconds that a connection stays open after the answer.
    pub(crate) lifetime: f64,
    pub(crate) bytes: GivenBytes,
    /// These come before any calibration's.
    pub(crate) cycles: Cycles,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Tls,
    Ssh,
    /// Streams on one lasting TLS session, with seconds between its handshakes.
    Link {
        rekey: f64,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeyChain {
    pub(crate) key: Primitive,
    /// Up to the root, which isn't sent. With none, the peer knows the key already.
    pub(crate) issuers: Vec<Primitive>,
}

/// Sizes that replace the algorithm table's. With `fixed`, no framing or header is added.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct GivenBytes {
    pub(crate) fixed: Option<f64>,
    pub(crate) key_share: Option<f64>,
    pub(crate) ciphertext: Option<f64>,
    pub(crate) certificates: [Option<f64>; 2],
    pub(crate) signatures: [Option<f64>; 2],
}

/// One of the ways that a suite's handshakes go.
#[derive(Clone, Copy, Default)]
pub(crate) struct HandshakeKind {
    pub(crate) is_resumed: bool,
    pub(crate) is_retried: bool,
    /// Neither end has the other's chain cached.
    pub(crate) is_new_peer: bool,
}

impl Suite {
    pub(crate) fn new(name: &str, key_exchange: Primitive, server: KeyChain) -> Self {
        Self {
            name: name.to_owned(),
            protocol: Protocol::Tls,
            key_exchange,
            server,
            client: None,
            resumption: 0.0,
            hello_retry: 0.0,
            new_peers: 0.0,
            data: [0.0; 2],
            lifetime: 0.0,
            bytes: GivenBytes::default(),
            cycles: Cycles::new(),
        }
    }

    /// The server's keys, from the leaf's to the root's.
    pub fn chain(&self) -> impl Iterator<Item = Primitive> {
        self.server.keys()
    }

    /// The public-key cycles of a full handshake with a known peer, the client's and then the server's.
    pub fn full_cycles(&self, calibration: &Calibration) -> Result<[f64; 2], String> {
        let [client, server] =
            [CLIENT, SERVER].map(|side| self.cycles(HandshakeKind::default(), side, calibration));
        Ok([client?, server?])
    }

    /// Each with its share of the connections, and the commonest first.
    pub(crate) fn handshakes(&self) -> Vec<(f64, HandshakeKind)> {
        let either = |share: f64| [(false, 1.0 - share), (true, share)];
        let mut all = Vec::new();
        for (is_resumed, resumed) in either(self.resumption) {
            for (is_retried, retried) in either(self.hello_retry) {
                all.extend(either(self.new_peers).map(|(is_new_peer, new)| {
                    (resumed * retried * new, HandshakeKind { is_resumed, is_retried, is_new_peer })
                }));
            }
        }
        all.retain(|(share, _)| *share > 0.0);
        all.sort_by(|one, other| other.0.total_cmp(&one.0));
        all
    }

    pub(crate) fn identity(&self, side: usize) -> Option<&KeyChain> {
        if side == SERVER { Some(&self.server) } else { self.client.as_ref() }
    }

    pub(crate) fn cycles(
        &self,
        handshake: HandshakeKind,
        side: usize,
        calibration: &Calibration,
    ) -> Result<f64, String> {
        let count = |(primitive, operation): (Primitive, Operation)| {
            let key = (primitive.name, operation);
            self.cycles.get(&key).or(calibration.cycles.get(&key)).copied().ok_or_else(|| {
                let measure = format!("run `qshield bench calibrate --algorithm {primitive}`, or ");
                format!(
                    "the calibration of {} has no cycles for {primitive}; {}give the suite `cycles`",
                    calibration.machine,
                    if primitive.is_measurable() { &measure } else { "" }
                )
            })
        };
        self.operations(handshake, side).into_iter().map(count).sum()
    }

    fn operations(&self, handshake: HandshakeKind, side: usize) -> Vec<(Primitive, Operation)> {
        let exchange: &[_] = if side == CLIENT {
            &[Operation::Keygen, Operation::Decaps]
        } else {
            &[Operation::Encaps]
        };
        let mut all: Vec<_> =
            exchange.iter().map(|operation| (self.key_exchange, *operation)).collect();
        if handshake.is_retried && side == CLIENT {
            all.extend(initial_key_share().map(|guess| (guess, Operation::Keygen)));
        }
        if !handshake.is_resumed {
            all.extend(self.identity(side).map(|own| (own.key, Operation::Sign)));
            all.extend(
                self.identity(1 - side)
                    .into_iter()
                    .flat_map(KeyChain::keys)
                    .take(if handshake.is_new_peer { usize::MAX } else { 1 })
                    .map(|key| (key, Operation::Verify)),
            );
        }
        all
    }
}

/// The key share that a client sends before a HelloRetryRequest.
pub(crate) fn initial_key_share() -> Option<Primitive> {
    Primitive::of(&X25519)
}

impl KeyChain {
    pub(crate) fn keys(&self) -> impl Iterator<Item = Primitive> {
        [self.key].into_iter().chain(self.issuers.iter().copied())
    }
}

impl FromStr for Suite {
    type Err = String;

    /// A built-in name, or `KEY_EXCHANGE+LEAF/ISSUER/ROOT`.
    fn from_str(text: &str) -> Result<Self, String> {
        let (name, spelled) =
            BUILT_IN.into_iter().find(|(name, _)| same_name(name, text)).unwrap_or((text, text));
        let Some((exchange, chain)) = spelled.split_once('+') else {
            let hint = suggestion(text, BUILT_IN.iter().map(|(name, _)| *name));
            return Err(format!(
                "unknown suite {text:?}{hint}; give classical, hybrid, post-quantum, or a key exchange and \
                 the keys from the leaf to the root, such as MLKEM1024+ML-DSA-87/ML-DSA-87"
            ));
        };
        let mut keys = chain.split('/').map(Primitive::signature).collect::<Result<Vec<_>, _>>()?;
        let key = keys.remove(0);
        if keys.len() > MAX_ISSUERS {
            return Err(format!("a chain has at most {MAX_ISSUERS} issuers"));
        }
        Ok(Self::new(name, Primitive::key_exchange(exchange)?, KeyChain { key, issuers: keys }))
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys: Vec<_> = self.chain().map(|key| key.name).collect();
        write!(f, "{}+{}", self.key_exchange, keys.join("/"))
    }
}
