//! The bytes of one connection, flight by flight.
//!
//! The sizes of framing are those of qshield's TLS and of OpenSSH 9.2. Tests hold them to both.

use super::suite::{CLIENT, HandshakeKind, Protocol, SERVER, Suite, initial_key_share};

/// A certificate's names, dates and extensions, as `qshield ca` issues them.
const CERTIFICATE: f64 = 315.0;
const CLIENT_HELLO: f64 = 226.0;
const RETRY_REQUEST: f64 = 99.0;
/// From ServerHello to Finished, without the ciphertext or a proof of identity.
const SERVER_FLIGHT: f64 = 185.0;
const PROOF: f64 = 16.0;
const CERTIFICATE_REQUEST: f64 = 118.0;
/// What stands for a certificate that the peer has, and the name by which the peer said so.
const REFERENCE: f64 = 48.0;
const CACHED_NAME: f64 = 103.0;
const CLIENT_FINISHED: f64 = 80.0;
const TICKET: f64 = 267.0;
const CLOSE_NOTIFY: f64 = 24.0;
const RECORD: f64 = 22.0;
const RECORD_CONTENT: f64 = 16_384.0;
/// HTTP/2's frames that open and end a stream, in their records.
const STREAM: f64 = 73.0;
/// The packets with no data that open and close a connection, each way.
const OPENING_AND_CLOSING: [f64; 2] = [4.0, 3.0];
/// The same for a stream on a link, whose frames mostly go one to a packet.
const STREAM_PACKETS: [f64; 2] = [2.0, 1.0];

#[derive(Clone, Copy)]
pub(crate) struct TcpSettings {
    pub(crate) mss: f64,
    pub(crate) initial_window: f64,
    /// Whether the window is raised to fit the flight, as by `--initial-window auto`.
    pub(crate) is_window_auto: bool,
    /// BBR widens the window for every segment that is acknowledged, even when it wasn't full.
    pub(crate) is_bbr: bool,
    /// Of each packet.
    pub(crate) header: f64,
}

/// TCP payload, the client's and then the server's.
#[derive(Clone)]
pub(crate) struct Flights {
    /// Each waits for the one before. The last has the request and the answer.
    pub(crate) turns: Vec<[f64; 2]>,
    closing: [f64; 2],
    /// Whether it opens a TCP connection of its own.
    pub(crate) is_new: bool,
    has_headers: bool,
}

impl Default for TcpSettings {
    /// Linux on Ethernet, with IPv4 and timestamps.
    fn default() -> Self {
        Self {
            mss: 1448.0,
            initial_window: 10.0,
            is_window_auto: false,
            is_bbr: false,
            header: 66.0,
        }
    }
}

impl TcpSettings {
    pub(crate) fn segments(&self, payload: f64) -> f64 {
        (payload / self.mss).ceil()
    }
}

impl Flights {
    pub(crate) fn of(suite: &Suite, handshake: HandshakeKind) -> Self {
        let sizes = Sizes::of(suite, handshake);
        let (turns, closing) = match (suite.bytes.fixed, suite.protocol) {
            (Some(fixed), _) => (sizes.bare(fixed, handshake), [0.0; 2]),
            (None, Protocol::Ssh) => (sizes.ssh(), [132.0, 124.0]),
            (None, _) => (sizes.tls(handshake), [CLOSE_NOTIFY; 2]),
        };
        Self { turns, closing, is_new: true, has_headers: suite.bytes.fixed.is_none() }
    }

    pub(crate) fn of_stream(suite: &Suite) -> Self {
        let turns = vec![suite.data.map(|data| STREAM + in_records(data))];
        Self { turns, closing: [0.0; 2], is_new: false, has_headers: true }
    }

    pub(crate) fn payload(&self) -> [f64; 2] {
        [CLIENT, SERVER]
            .map(|side| self.turns.iter().map(|turn| turn[side]).sum::<f64>() + self.closing[side])
    }

    /// With each packet's headers, and the packets that only acknowledge.
    pub(crate) fn on_the_wire(&self, tcp: &TcpSettings) -> [f64; 2] {
        let (payload, empty) =
            (self.payload(), if self.is_new { OPENING_AND_CLOSING } else { STREAM_PACKETS });
        [CLIENT, SERVER].map(|side| {
            let in_turn = |turn: &[f64; 2]| {
                tcp.segments(turn[side]) + (tcp.segments(turn[1 - side]) / 2.0).floor()
            };
            let packets =
                empty[side] + self.turns.iter().chain([&self.closing]).map(in_turn).sum::<f64>();
            payload[side] + if self.has_headers { packets * tcp.header } else { 0.0 }
        })
    }
}

/// Each is zero for an end that shows no identity.
struct Sizes<'a> {
    suite: &'a Suite,
    key_share: f64,
    ciphertext: f64,
    /// For SSH, the key alone.
    certificates: [f64; 2],
    signatures: [f64; 2],
    /// In which an end lists the certificates that it has.
    cached_names: [f64; 2],
}

impl<'a> Sizes<'a> {
    fn of(suite: &'a Suite, handshake: HandshakeKind) -> Self {
        let mut cached_names = [0.0; 2];
        // Only mutual TLS leaves certificates out. Sizes that are given are taken as sent.
        let refers = suite.client.is_some()
            && !handshake.is_new_peer
            && suite.bytes.fixed.is_none()
            && suite.bytes.certificates == [None; 2];
        let (given, mut certificates, mut signatures) = (suite.bytes, [0.0; 2], [0.0; 2]);
        for side in [CLIENT, SERVER] {
            let Some(identity) = suite.identity(side) else { continue };
            let signers = if identity.issuers.is_empty() {
                std::slice::from_ref(&identity.key)
            } else {
                &identity.issuers
            };
            let chain = identity
                .keys()
                .zip(signers)
                .map(|(key, signer)| CERTIFICATE + (key.public_key_len + signer.output_len) as f64);
            let shown = if suite.protocol == Protocol::Ssh {
                identity.key.public_key_len as f64
            } else if refers {
                // A server can't know which client is coming, so it lists only issuing CAs.
                let whole = usize::from(side == CLIENT);
                let references = (signers.len() - whole) as f64;
                cached_names[1 - side] = references * CACHED_NAME;
                chain.take(whole).sum::<f64>() + references * REFERENCE
            } else {
                chain.sum()
            };
            certificates[side] = given.certificates[side].unwrap_or(shown);
            signatures[side] = given.signatures[side].unwrap_or(identity.key.output_len as f64);
        }
        Self {
            suite,
            key_share: given.key_share.unwrap_or(suite.key_exchange.public_key_len as f64),
            ciphertext: given.ciphertext.unwrap_or(suite.key_exchange.output_len as f64),
            certificates,
            signatures,
            cached_names,
        }
    }

    fn proof(&self, side: usize, handshake: HandshakeKind) -> f64 {
        if handshake.is_resumed { 0.0 } else { self.certificates[side] + self.signatures[side] }
    }

    fn bare(&self, fixed: f64, handshake: HandshakeKind) -> Vec<[f64; 2]> {
        let [request, answer] = self.suite.data;
        let turns = [
            [
                fixed / 2.0 + self.key_share,
                fixed / 2.0 + self.ciphertext + self.proof(SERVER, handshake),
            ],
            [self.proof(CLIENT, handshake) + request, answer],
        ];
        retry(CLIENT_HELLO, handshake).into_iter().chain(turns).collect()
    }

    fn tls(&self, handshake: HandshakeKind) -> Vec<[f64; 2]> {
        let when = |holds: bool, bytes: f64| if holds { bytes } else { 0.0 };
        let [client, server] = [CLIENT, SERVER].map(|side| {
            let bytes = self.proof(side, handshake);
            when(bytes > 0.0, PROOF + bytes + RECORD * (bytes / RECORD_CONTENT).floor())
        });
        let ticket = when(
            self.suite.resumption > 0.0,
            TICKET + when(self.suite.client.is_some(), REFERENCE),
        );
        let hello = CLIENT_HELLO + self.cached_names[CLIENT] + when(handshake.is_resumed, ticket);
        let [request, answer] = self.suite.data.map(in_records);
        let turns = [
            [
                hello + self.key_share,
                SERVER_FLIGHT
                    + self.ciphertext
                    + server
                    + when(client > 0.0, CERTIFICATE_REQUEST + self.cached_names[SERVER]),
            ],
            [client + CLIENT_FINISHED + request, ticket + answer],
        ];
        retry(hello, handshake).into_iter().chain(turns).collect()
    }

    /// A login that runs one command.
    fn ssh(&self) -> Vec<[f64; 2]> {
        let ([client_key, host_key], [request, answer]) =
            (self.certificates, self.suite.data.map(in_records));
        let banners_and_servers_lists = [41.0, 1130.0];
        let clients_lists_and_exchange =
            [1520.0 + self.key_share, 396.0 + self.ciphertext + host_key + self.signatures[SERVER]];
        let (service, methods) = ([60.0, 44.0], [60.0, 76.0]);
        // On success the server lists its host keys again.
        let welcome = 390.0 + host_key;
        let login = match self.suite.client {
            Some(_) => vec![
                [106.0 + client_key, 66.0 + client_key],
                [175.0 + client_key + host_key + self.signatures[CLIENT], welcome],
            ],
            None => vec![[148.0, welcome]],
        };
        let (channel, command) = ([112.0, 44.0], [52.0 + request, 72.0 + answer]);
        [
            vec![banners_and_servers_lists, clients_lists_and_exchange, service, methods],
            login,
            vec![channel, command],
        ]
        .concat()
    }
}

fn retry(hello: f64, handshake: HandshakeKind) -> Option<[f64; 2]> {
    let guess = initial_key_share().filter(|_| handshake.is_retried)?;
    Some([hello + guess.public_key_len as f64, RETRY_REQUEST])
}

fn in_records(data: f64) -> f64 {
    data + RECORD * (data / RECORD_CONTENT).ceil()
}

impl Suite {
    /// Of a full handshake with a known peer, both ways.
    pub fn full_handshake_bytes(&self) -> f64 {
        self.handshake_bytes(HandshakeKind::default())
    }

    /// H
    pub(crate) fn handshake_bytes(&self, handshake: HandshakeKind) -> f64 {
        Flights::of(self, handshake).payload().iter().sum::<f64>()
            - self.data.map(in_records).iter().sum::<f64>()
    }

    /// A TLS connection keeps its peer's chain as it came, and a client's ticket passes that on. A link
    /// keeps one for all its streams.
    pub(crate) fn kept_of_peer(&self, side: usize) -> f64 {
        let keeps = |kind: HandshakeKind| {
            self.protocol == Protocol::Tls && (side == CLIENT || !kind.is_resumed)
        };
        let kinds = self.handshakes().into_iter().filter(|(_, kind)| keeps(*kind));
        kinds.map(|(share, kind)| share * Sizes::of(self, kind).certificates[1 - side]).sum()
    }
}
