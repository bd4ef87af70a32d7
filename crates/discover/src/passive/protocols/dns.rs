//! Naming addresses by the DNS answers that gave them.

use std::net::IpAddr;

use qshield_findings::text;
use simple_dns::rdata::RData;

use crate::passive::buffers::generations::GenerationalMap;

pub(crate) const PORT: u16 = 53;
/// A longer one could spend seconds on following its own pointers.
const MAX_BYTES: usize = 4096;
const GENERATION: usize = 25_000;

/// By its header alone, so that a record of an unknown type doesn't matter.
pub(crate) fn is_message(bytes: &[u8]) -> bool {
    let Some((header, body)) = bytes.split_first_chunk::<12>() else { return false };
    let count = |at: usize| usize::from(u16::from_be_bytes([header[at], header[at + 1]]));
    let (questions, records) = (count(4), count(6) + count(8) + count(10));
    // The shortest question has 5 bytes, and the shortest record 11. An error may have neither.
    questions * 5 + records * 11 <= body.len() && (questions + records > 0 || body.is_empty())
}

#[derive(Default)]
pub(crate) struct DnsNames(GenerationalMap<IpAddr, String>);

impl DnsNames {
    /// An address gets the name that was asked for, and not an alias on the way to it.
    pub(crate) fn learn(&mut self, message: &[u8]) {
        let parsed = (message.len() <= MAX_BYTES).then(|| simple_dns::Packet::parse(message));
        let Some(Ok(answer)) = parsed else { return };
        let Some(asked) = answer.questions.first() else { return };
        let name = text(asked.qname.to_string().to_ascii_lowercase().as_bytes());
        for record in &answer.answers {
            let address = match &record.rdata {
                RData::A(record) => IpAddr::V4(record.address.into()),
                RData::AAAA(record) => IpAddr::V6(record.address.into()),
                _ => continue,
            };
            if self.0.current_len() >= GENERATION {
                self.0.rotate();
            }
            name.clone_into(self.0.touch(address, String::new).0);
        }
    }

    pub(crate) fn of(&self, address: IpAddr) -> Option<String> {
        self.0.get(&address).cloned()
    }
}
