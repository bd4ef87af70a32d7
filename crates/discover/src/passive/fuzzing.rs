//! For the targets in fuzz/.

use crate::wire::ByteReader;
use crate::wire::reassembly::Reassembly;
use crate::wire::tls::HandshakeSummary;

/// What a QUIC packet holds, which a fuzzer would never get past the packet's tag.
pub fn quic_frames(frames: &[u8]) {
    let mut stream = Reassembly::from_zero();
    crate::wire::quic::add_frames(ByteReader(frames), &mut stream);
    assert!(stream.bytes().len() <= frames.len());
    HandshakeSummary::default().read_messages(stream.bytes());
}
