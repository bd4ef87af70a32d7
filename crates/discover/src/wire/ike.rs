//! The first exchange of IKEv1 (RFC 2409) and IKEv2 (RFC 7296), with RFC 9370's additional key exchanges.

use qshield_findings::algorithms::{exchange_status, is_quantum_safe};
use qshield_findings::{NetworkFinding, Status};

use super::ByteReader;

pub(crate) const HEADER_BYTES: usize = 28;
pub(crate) const SA_INIT: u8 = 34;
pub(crate) const SA: u8 = 33;
pub(crate) const KEY_EXCHANGE: u8 = 34;
pub(crate) const NOTIFY: u8 = 41;
const V1_SA: u8 = 1;
const V1_GROUP: u16 = 4;
/// Of transforms: the key exchange, and the first additional one.
pub(crate) const GROUP: u8 = 4;
pub(crate) const ADDITIONAL_GROUP: u8 = 6;
const MAX_GROUPS: usize = 64;

#[rustfmt::skip]
const GROUPS: [(u16, &str); 25] = [
    (1, "modp768"), (2, "modp1024"), (5, "modp1536"), (14, "modp2048"), (15, "modp3072"), (16, "modp4096"),
    (17, "modp6144"), (18, "modp8192"), (19, "secp256r1"), (20, "secp384r1"), (21, "secp521r1"), (22, "modp1024s160"),
    (23, "modp2048s224"), (24, "modp2048s256"), (25, "ecp192"), (26, "ecp224"), (27, "ecp224bp"), (28, "ecp256bp"),
    (29, "ecp384bp"), (30, "ecp512bp"), (31, "X25519"), (32, "X448"), (35, "MLKEM512"), (36, "MLKEM768"), (37, "MLKEM1024"),
];

/// A message of the first exchange.
#[derive(Default)]
pub(crate) struct Opening {
    pub(crate) is_v2: bool,
    pub(crate) is_response: bool,
    /// Those that a request offers or a response chooses, with a request's own key share first.
    pub(crate) groups: Vec<u16>,
    /// Each notification's type and data.
    pub(crate) notices: Vec<(u16, Vec<u8>)>,
}

/// The message in a datagram. Behind a NAT, four zeros tell IKE from ESP.
pub(crate) fn message(datagram: &[u8]) -> Option<&[u8]> {
    let is_message = |bytes: &&[u8]| {
        matches!(bytes.get(17), Some(0x10 | 0x20))
            && bytes.get(24..HEADER_BYTES) == Some(&(bytes.len() as u32).to_be_bytes())
    };
    Some(datagram).filter(is_message).or(datagram.strip_prefix(&[0; 4]).filter(is_message))
}

impl Opening {
    pub(crate) fn read(datagram: &[u8]) -> Option<Self> {
        let (header, rest) = message(datagram)?.split_at(HEADER_BYTES);
        let (mut next, is_v2, exchange, flags) =
            (header[16], header[17] == 0x20, header[18], header[19]);
        // IKEv1's main and aggressive modes, before they are encrypted.
        let is_opening =
            if is_v2 { exchange == SA_INIT } else { matches!(exchange, 2 | 4) && flags & 1 == 0 };
        let is_response = if is_v2 { flags & 0x20 != 0 } else { header[8..16] != [0; 8] };
        let (mut opening, mut rest) =
            (Self { is_v2, is_response, ..Self::default() }, ByteReader(rest));
        while next != 0 && is_opening {
            let (following, mut body) = part(&mut rest)?;
            match next {
                SA if is_v2 => opening.read_proposals(body)?,
                V1_SA if !is_v2 => opening.read_proposals(ByteReader(body.0.get(8..)?))?,
                KEY_EXCHANGE if is_v2 => opening.groups.insert(0, body.u16()?),
                NOTIFY if is_v2 => {
                    let (spi_bytes, kind) = (body.take(2)?[1], body.u16()?);
                    opening.notices.push((kind, body.0.get(spi_bytes.into()..)?.to_vec()));
                }
                _ => {}
            }
            next = following;
        }
        (!opening.groups.is_empty() || !opening.notices.is_empty()).then_some(opening)
    }

    fn read_proposals(&mut self, mut proposals: ByteReader<'_>) -> Option<()> {
        while !proposals.0.is_empty() {
            let mut transforms = part(&mut proposals)?.1;
            let spi_bytes = transforms.take(4)?[2];
            transforms.take(spi_bytes.into())?;
            while !transforms.0.is_empty() {
                let mut transform = part(&mut transforms)?.1;
                let (kind, id) = (transform.take(2)?[0], transform.u16()?);
                let group = match kind {
                    _ if !self.is_v2 => v1_group(transform),
                    GROUP | ADDITIONAL_GROUP..=12 => Some(id),
                    _ => None,
                };
                // Zero declines an additional exchange.
                if let Some(group) = group.filter(|id| *id != 0 && !self.groups.contains(id)) {
                    (self.groups.len() < MAX_GROUPS).then(|| self.groups.push(group))?;
                }
            }
        }
        Some(())
    }

    /// A request alone is enough if all that it offers is classical.
    pub(crate) fn finding(&self) -> NetworkFinding {
        let names = Vec::from_iter(self.groups.iter().copied().map(group_name));
        let has = |status| names.iter().find(|name| exchange_status(name) == status);
        let mut finding = NetworkFinding {
            protocol: Some("ike".to_owned()),
            version: Some(if self.is_v2 { "IKEv2" } else { "IKEv1" }.to_owned()),
            ..NetworkFinding::default()
        };
        let best = has(Status::QuantumSafe).or(has(Status::Unknown));
        if !self.is_response && best.is_some() {
            finding.reason = Some(
                "it was offered more than classical groups, but its answer wasn't seen".to_owned(),
            );
            return finding;
        }
        finding.key_exchange = best.or(names.first()).cloned();
        finding.classify_exchange(false);
        if !self.is_response {
            finding.note("its answer wasn't seen, but the request offers only classical groups");
        } else if let Some(classical) =
            has(Status::Classical).filter(|_| best.is_some_and(|name| is_quantum_safe(name)))
        {
            finding.note(format!("it is a hybrid with {classical}, by RFC 9370"));
        }
        if finding.status == Status::Classical
            && self.notices.iter().any(|(kind, _)| *kind == 16435)
        {
            finding.note("it supports a post-quantum pre-shared key (RFC 8784), but whether it uses one can't be seen");
        }
        finding
    }
}

pub(crate) fn group_name(id: u16) -> String {
    let known = GROUPS.iter().find(|(known, _)| *known == id);
    known.map_or_else(|| format!("IKE group {id}"), |(_, name)| (*name).to_owned())
}

/// A payload, a proposal or a transform: the kind of the next one, and its body.
fn part<'a>(rest: &mut ByteReader<'a>) -> Option<(u8, ByteReader<'a>)> {
    let (next, length) = (rest.take(2)?[0], rest.number(2)?);
    Some((next, ByteReader(rest.take(length.checked_sub(4)?)?)))
}

fn v1_group(mut attributes: ByteReader<'_>) -> Option<u16> {
    loop {
        match attributes.u16()? {
            kind if kind == 0x8000 | V1_GROUP => return attributes.u16(),
            0x8000.. => _ = attributes.u16()?,
            _ => _ = attributes.sized(2)?,
        }
    }
}
