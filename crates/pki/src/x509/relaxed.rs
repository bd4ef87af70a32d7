//! Copies of a certificate for the parsers that would refuse it. A copy has the same length as the
//! original, and signatures are always checked on the original.

use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::db::rfc5280;
use x509_cert::der::{Decode, Tag, Tagged};

/// webpki refuses these when they are critical. `verify/policies.rs` enforces them.
pub(crate) const POLICY_EXTENSIONS: [ObjectIdentifier; 4] = [
    rfc5280::ID_CE_CERTIFICATE_POLICIES,
    rfc5280::ID_CE_POLICY_MAPPINGS,
    rfc5280::ID_CE_POLICY_CONSTRAINTS,
    rfc5280::ID_CE_INHIBIT_ANY_POLICY,
];

/// Hides critical policy extensions from webpki, and name constraints, most kinds of which it can
/// only refuse. Whoever builds a path from the copy must enforce both. Absent if there are none.
pub(crate) fn for_webpki(der: &[u8]) -> Option<Vec<u8>> {
    let mut copy = None;
    for fields in extensions(der)? {
        let oid = fields.first()?.value();
        let critical = fields.get(1).filter(|field| field.tag() == Tag::Boolean);
        let is_policy = POLICY_EXTENSIONS.iter().any(|known| known.as_bytes() == oid);
        if oid == rfc5280::ID_CE_NAME_CONSTRAINTS.as_bytes() || (is_policy && critical.is_some()) {
            let copy = copy.get_or_insert_with(|| der.to_vec());
            // It becomes 2.5.29.0, which is unassigned, and not critical.
            for byte in oid.last().into_iter().chain(critical.and_then(|it| it.value().first())) {
                copy[der.element_offset(byte)?] = 0;
            }
        }
    }
    copy
}

/// x509-cert refuses an OID with an arc past 32 bits, as those made from a UUID have. This copy
/// has each such extension under another unknown OID.
pub(super) fn with_small_arcs(der: &[u8]) -> Option<Vec<u8>> {
    let mut copy = der.to_vec();
    for fields in extensions(der)? {
        let oid = fields.first()?.value();
        if ObjectIdentifier::from_bytes(oid).is_err() {
            let start = der.element_offset(oid.first()?)?;
            // 2.25.105.105 and so on. One that kept any of the original could become a known OID.
            copy[start..][..oid.len()].fill(0x69);
        }
    }
    Some(copy)
}

/// The fields of each extension, as slices of `der`.
fn extensions(der: &[u8]) -> Option<Vec<Vec<AnyRef<'_>>>> {
    let parts = |sequence| Vec::<AnyRef<'_>>::from_der(sequence).ok();
    let fields: Vec<AnyRef<'_>> = parts(der)?.first()?.decode_as().ok()?;
    parts(fields.last()?.value())?.iter().map(|extension| extension.decode_as().ok()).collect()
}
