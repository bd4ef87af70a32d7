//! One connection, from its first packet to its finding.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use etherparse::IpNumber;
use qshield_findings::{NetworkFinding, Status};

use super::packet::{Packet, TcpHeader};
use super::protocols::datagram::{Datagrams, is_late_quic, is_opening};
use super::protocols::sensitive::Detectors;
use super::protocols::stream::{
    Classified, Completeness, MAX_PREAMBLE_BYTES, TcpStreams, midstream,
};
use super::protocols::{cleartext, unrecognised};
use crate::wire::cleartext::is_text;
use crate::wire::reassembly::Reassembly;

/// A stream is classified after each of this many segments, and then each time that their number doubles.
const EAGER_TRIES: u32 = 8;
/// Of each direction of a cleartext connection.
const MAX_SEARCHED_BYTES: usize = 1 << 20;
/// Searched again with the next bytes, for a match that straddles them.
const OVERLAP_BYTES: usize = 256;
/// A shorter datagram of random bytes could pass for text.
const SHORTEST_TEXT: usize = 16;

/// In microseconds. A hello after this is no repeat of the first.
const LONGEST_HANDSHAKE: u64 = 10_000_000;

pub(super) struct TrackedFlow {
    /// In microseconds since 1970.
    pub(super) first_seen: i64,
    pub(super) last_seen: i64,
    /// The end that is likelier the client.
    guess: u8,
    /// The number of the client's first byte, if a SYN gave it.
    opening: Option<u32>,
    saw_opening: bool,
    state: FlowState,
}

enum FlowState {
    Silent,
    Stream(Box<TcpReassembly>),
    Datagrams(Box<(Datagrams, u32)>),
    /// Cleartext over UDP, and what has been reported of it.
    Messages(Box<(SensitiveSearch, Option<usize>)>),
    /// Datagrams that no reader has taken, though a later one may yet begin a handshake.
    Unrecognised {
        protocol: Option<&'static str>,
        is_reported: bool,
    },
    /// Kept so that its later packets are known.
    Done,
}

#[derive(Default)]
struct TcpReassembly {
    ends: [Reassembly; 2],
    /// Where each direction's FIN came.
    fins: [Option<u32>; 2],
    segments: u32,
    /// What `segments` was when it was last looked at while open, and what was reported then.
    looked_at: u32,
    reported: Option<usize>,
    /// Once it is known to be cleartext.
    search: Option<Box<SensitiveSearch>>,
}

struct SensitiveSearch {
    classified: Classified,
    searched: [usize; 2],
}

pub(super) struct FlowContext<'a> {
    pub(super) detectors: &'a Detectors,
    /// Each finding, and whether its connection has been counted before.
    pub(super) reports: Vec<(Classified, bool)>,
}

impl TrackedFlow {
    pub(super) fn new(ends: &[SocketAddr; 2], time: i64) -> Self {
        // Servers have the lower port, as a rule.
        let guess = u8::from(ends[0].port() <= ends[1].port());
        Self {
            first_seen: time,
            last_seen: time,
            guess,
            opening: None,
            saw_opening: false,
            state: FlowState::Silent,
        }
    }

    /// Whether this packet opens another connection between the same ports.
    pub(super) fn is_replaced_by(&self, packet: &Packet<'_>, time: i64) -> bool {
        let is_done = matches!(self.state, FlowState::Done);
        let Some(tcp) = packet.tcp else {
            return is_done
                && time.abs_diff(self.first_seen) > LONGEST_HANDSHAKE
                && is_opening(packet.payload);
        };
        let opening = (tcp.syn && !tcp.ack).then(|| tcp.sequence.wrapping_add(1));
        opening.is_some() && opening != self.opening && (self.opening.is_some() || is_done)
    }

    pub(super) fn weight(&self) -> usize {
        match &self.state {
            FlowState::Stream(stream) => {
                size_of::<TcpReassembly>()
                    + stream.search.as_ref().map_or(0, |_| size_of::<SensitiveSearch>())
                    + stream.ends.iter().map(Reassembly::weight).sum::<usize>()
            }
            FlowState::Datagrams(datagrams) => size_of::<Datagrams>() + datagrams.0.weight(),
            FlowState::Messages(_) => size_of::<SensitiveSearch>(),
            FlowState::Silent | FlowState::Unrecognised { .. } | FlowState::Done => 0,
        }
    }

    pub(super) fn add(&mut self, sender: usize, packet: &Packet<'_>, cx: &mut FlowContext<'_>) {
        match packet.tcp {
            _ if matches!(self.state, FlowState::Done) => {}
            Some(tcp) => self.add_segment(sender, tcp, packet.payload, cx),
            None => self.add_datagram(sender, packet, cx),
        }
    }

    /// Classifies it by what has arrived.
    pub(super) fn finish(&mut self, cx: &mut FlowContext<'_>) {
        self.advance(Completeness::Final, cx);
        self.report_unrecognised(cx);
        self.state = FlowState::Done;
    }

    fn report_unrecognised(&mut self, cx: &mut FlowContext<'_>) {
        if let FlowState::Unrecognised { protocol, is_reported } = &mut self.state
            && !std::mem::replace(is_reported, true)
        {
            let finding = unrecognised::finding(*protocol);
            cx.reports.push((Classified::new(finding, self.guess.into()), false));
        }
    }

    /// For a connection that stays open: reports it if it is cleartext or unrecognised, or has shown more since.
    pub(super) fn report_so_far(&mut self, cx: &mut FlowContext<'_>) {
        self.report_unrecognised(cx);
        let FlowState::Stream(stream) = &mut self.state else { return };
        if std::mem::replace(&mut stream.looked_at, stream.segments) == stream.segments {
            return;
        }
        let TcpReassembly { ends, search, reported, .. } = &mut **stream;
        let bytes = [ends[0].bytes(), ends[1].bytes()];
        let classified = match search {
            Some(search) => Some(search.classified.clone()),
            None => TcpStreams { bytes, guess: self.guess.into(), saw_opening: self.saw_opening }
                .classify(Completeness::PastPreamble, cx.detectors),
        };
        let Some(mut classified) =
            classified.filter(|classified| classified.finding.status == Status::Cleartext)
        else {
            return;
        };
        let has_dialogue = bytes.iter().all(|bytes| !bytes.is_empty());
        if search.is_some()
            || (has_dialogue
                && !cleartext::may_upgrade(&classified.finding, bytes[classified.client]))
        {
            bytes
                .iter()
                .for_each(|bytes| cx.detectors.find(bytes, &mut classified.finding.sensitive));
        } else {
            cx.detectors
                .find_credentials(bytes[classified.client], &mut classified.finding.sensitive);
            if classified.finding.sensitive.is_empty() {
                return;
            }
        }
        report_update(&classified, reported, cx);
    }

    fn add_segment(
        &mut self,
        sender: usize,
        tcp: TcpHeader,
        payload: &[u8],
        cx: &mut FlowContext<'_>,
    ) {
        if matches!(self.state, FlowState::Silent) && (tcp.syn || !payload.is_empty()) {
            self.state = FlowState::Stream(Box::default());
        }
        let FlowState::Stream(stream) = &mut self.state else { return };
        let position = tcp.sequence.wrapping_add(tcp.syn.into());
        if tcp.syn {
            stream.ends[sender].anchor(position);
            (self.guess, self.saw_opening) = (sender as u8 ^ u8::from(tcp.ack), true);
            self.opening = self.opening.or((!tcp.ack).then_some(position));
        }
        if tcp.fin {
            stream.fins[sender] = Some(position.wrapping_add(payload.len() as u32));
        }
        let is_searched = stream
            .search
            .as_ref()
            .is_some_and(|search| search.searched[sender] >= MAX_SEARCHED_BYTES);
        let has_grown = !payload.is_empty()
            && !tcp.rst
            && !is_searched
            && stream.ends[sender].add(position, payload);
        stream.segments = stream.segments.saturating_add(has_grown.into());

        let end = &stream.ends[sender];
        let is_closed = stream
            .fins
            .iter()
            .zip(&stream.ends)
            .all(|(fin, end)| fin.is_some() && *fin == end.end());
        let is_long = end.bytes().len() >= 2 * MAX_PREAMBLE_BYTES;
        let is_due = stream.segments <= EAGER_TRIES || stream.segments.is_power_of_two();
        if tcp.rst || is_closed {
            self.finish(cx);
        } else if stream.search.is_some() {
            if is_long || end.is_full() {
                self.advance(Completeness::PastPreamble, cx);
            }
        } else if end.is_full() {
            self.classify_stream(Completeness::Final, cx);
        } else if has_grown && is_due {
            let seen = if is_long { Completeness::PastPreamble } else { Completeness::Growing };
            self.classify_stream(seen, cx);
        }
    }

    fn add_datagram(&mut self, sender: usize, packet: &Packet<'_>, cx: &mut FlowContext<'_>) {
        let payload = packet.payload;
        // Text that no protocol claims may be only a greeting before a handshake.
        let is_open = match &self.state {
            FlowState::Messages(state) => state.0.classified.finding.protocol.is_none(),
            other => matches!(other, FlowState::Silent | FlowState::Unrecognised { .. }),
        };
        if is_open {
            self.recognise(sender, packet, cx);
        }
        if let FlowState::Messages(state) = &mut self.state
            && let (search, reported) = &mut **state
            && search.searched[sender] < MAX_SEARCHED_BYTES
        {
            search.searched[sender] += payload.len();
            cx.detectors.find(payload, &mut search.classified.finding.sensitive);
            report_update(&search.classified, reported, cx);
        }
        let FlowState::Datagrams(state) = &mut self.state else { return };
        state.1 += 1;
        // No handshake takes this many.
        if state.1 > 128 {
            self.finish(cx);
        } else if state.0.add(sender, payload) {
            self.advance(Completeness::Growing, cx);
        }
    }

    /// Chooses the reader for a flow that isn't TCP.
    fn recognise(&mut self, sender: usize, packet: &Packet<'_>, cx: &mut FlowContext<'_>) {
        let (payload, is_first) = (packet.payload, matches!(self.state, FlowState::Silent));
        let messages = |finding, client| {
            FlowState::Messages(Box::new((
                SensitiveSearch { classified: Classified::new(finding, client), searched: [0; 2] },
                None,
            )))
        };
        let unread = || FlowState::Unrecognised {
            protocol: unrecognised::protocol(packet),
            is_reported: false,
        };
        if packet.protocol != IpNumber::UDP {
            if is_first {
                (self.state, self.guess) = (unread(), sender as u8);
            }
        } else if let Some((finding, is_from_client)) = unrecognised::wireguard(payload) {
            self.state = FlowState::Done;
            cx.reports
                .push((Classified::new(finding, sender ^ usize::from(!is_from_client)), false));
        } else if let Some(datagrams) = Datagrams::starting_with(sender, payload) {
            self.state = FlowState::Datagrams(Box::new((datagrams, 0)));
        } else if let Some(name) = cleartext::recognise_datagram(payload) {
            self.state = messages(cleartext::describe(name, [payload, &[]], cx.detectors), sender);
        } else if is_first && is_late_quic(packet) {
            self.state = FlowState::Done;
            cx.reports.push((Classified::new(midstream(Some("quic")), self.guess.into()), false));
        } else if is_first && !unrecognised::is_infrastructure(packet) {
            let is_text = payload.len() >= SHORTEST_TEXT && is_text(payload);
            self.state = if is_text {
                messages(NetworkFinding::cleartext(None), self.guess.into())
            } else {
                unread()
            };
        }
    }

    fn advance(&mut self, completeness: Completeness, cx: &mut FlowContext<'_>) {
        let is_final = completeness == Completeness::Final;
        self.classify_stream(completeness, cx);
        match &mut self.state {
            FlowState::Datagrams(state) => {
                if let Some(classified) = state.0.classify(self.guess.into(), is_final) {
                    self.state = FlowState::Done;
                    cx.reports.push((classified, false));
                }
            }
            FlowState::Stream(stream) => {
                let TcpReassembly { ends, search: Some(search), reported, .. } = &mut **stream
                else {
                    return;
                };
                for (end, searched) in ends.iter_mut().zip(&mut search.searched) {
                    let kinds = &mut search.classified.finding.sensitive;
                    *searched += search_stream(end, is_final, cx.detectors, kinds);
                }
                if is_final {
                    report_update(&search.classified, reported, cx);
                }
            }
            _ => {}
        }
    }

    fn classify_stream(&mut self, completeness: Completeness, cx: &mut FlowContext<'_>) {
        let FlowState::Stream(stream) = &mut self.state else { return };
        if completeness == Completeness::Final {
            // A stream whose first bytes were lost is classified by those that follow.
            for end in stream.ends.iter_mut().filter(|end| end.bytes().len() <= 1) {
                end.skip_gap();
            }
        }
        let bytes = [stream.ends[0].bytes(), stream.ends[1].bytes()];
        // A keepalive has one byte.
        if stream.search.is_some() || bytes.iter().all(|bytes| bytes.len() <= 1) {
            return;
        }
        let streams = TcpStreams { bytes, guess: self.guess.into(), saw_opening: self.saw_opening };
        match streams.classify(completeness, cx.detectors) {
            Some(classified) if classified.finding.status == Status::Cleartext => {
                stream.search = Some(Box::new(SensitiveSearch { classified, searched: [0; 2] }));
            }
            Some(classified) => {
                self.state = FlowState::Done;
                cx.reports.push((classified, false));
            }
            None => {}
        }
    }
}

/// Gives how many bytes are done with.
fn search_stream(
    end: &mut Reassembly,
    is_final: bool,
    detectors: &Detectors,
    kinds: &mut BTreeSet<String>,
) -> usize {
    let mut count = 0;
    loop {
        detectors.find(end.bytes(), kinds);
        count += end.bytes().len().saturating_sub(OVERLAP_BYTES);
        end.discard(OVERLAP_BYTES);
        if !((is_final || end.is_full()) && end.skip_gap()) {
            return count;
        }
    }
}

/// `reported` is how many kinds had been found at the last report.
fn report_update(classified: &Classified, reported: &mut Option<usize>, cx: &mut FlowContext<'_>) {
    let before = reported.replace(classified.finding.sensitive.len());
    if before != *reported {
        cx.reports.push((classified.clone(), before.is_some()));
    }
}
