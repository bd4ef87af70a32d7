//! What one connection of a demand costs its two hosts and the network.

use super::host::{Host, Work};
use super::suite::{CLIENT, HandshakeKind, Protocol, SERVER, Suite};
use super::wire::{Flights, TcpSettings};

/// The mean over its variants.
#[derive(Default)]
pub(crate) struct ConnectionCost {
    pub(crate) work: [Work; 2],
    pub(crate) seconds: [f64; 2],
    pub(crate) payload: [f64; 2],
    pub(crate) wire: [f64; 2],
    /// The commonest first.
    pub(crate) variants: Vec<Variant>,
}

pub(crate) struct Variant {
    pub(crate) share: f64,
    pub(crate) flights: Flights,
    /// Of both ends.
    pub(crate) cpu_seconds: f64,
}

impl ConnectionCost {
    pub(crate) fn new(
        suite: &Suite,
        hosts: [&Host; 2],
        rate: f64,
        tcp: &TcpSettings,
    ) -> Result<Self, String> {
        let handshake = |kind: HandshakeKind| {
            let [client, server] =
                [CLIENT, SERVER].map(|side| suite.cycles(kind, side, hosts[side].calibration()));
            let bytes = suite.handshake_bytes(kind);
            let work = [
                hosts[CLIENT].work(CLIENT, client?, bytes),
                hosts[SERVER].work(SERVER, server?, bytes),
            ];
            Ok::<_, String>((work, Flights::of(suite, kind)))
        };
        let mut connection = Self::default();
        let mut ways = Vec::new();
        if let Protocol::Link { rekey } = suite.protocol {
            let (work, flights) = handshake(HandshakeKind::default())?;
            // Re-keys are spread over the connections between them, none of which waits for one.
            connection.add((rate * rekey).recip().min(1.0), work, &flights, tcp);
            let stream = [CLIENT, SERVER].map(|side| Work {
                cycles: 0.0,
                delay: hosts[side].calibration().roles[side].link_stream,
            });
            ways.push((1.0, (stream, Flights::of_stream(suite))));
        } else {
            for (share, kind) in suite.handshakes() {
                ways.push((share, handshake(kind)?));
            }
        }
        let seconds =
            |work: [Work; 2]| [CLIENT, SERVER].map(|side| hosts[side].seconds(work[side]));
        for (share, (work, flights)) in ways {
            connection.add(share, work, &flights, tcp);
            connection.variants.push(Variant {
                share,
                flights,
                cpu_seconds: seconds(work).iter().sum(),
            });
        }
        Ok(Self { seconds: seconds(connection.work), ..connection })
    }

    fn add(&mut self, share: f64, work: [Work; 2], flights: &Flights, tcp: &TcpSettings) {
        let (payload, wire) = (flights.payload(), flights.on_the_wire(tcp));
        for side in [CLIENT, SERVER] {
            self.work[side] = self.work[side].plus(share, work[side]);
            self.payload[side] += share * payload[side];
            self.wire[side] += share * wire[side];
        }
    }
}
