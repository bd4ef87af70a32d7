//! The uses that an OpenSSL `TRUSTED CERTIFICATE` block trusts its certificate for.

use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::db::rfc5280::ANY_EXTENDED_KEY_USAGE;
use x509_cert::der::{self, Decode, Reader, SliceReader, Tag, TagNumber, Tagged};

use crate::Usage;

const REJECTED: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(0) };

/// Splits a block into its certificate and the uses that it isn't trusted for.
pub(super) fn split(block: &[u8]) -> der::Result<(&[u8], Vec<Usage>)> {
    let certificate = SliceReader::new(block)?.tlv_bytes()?;
    let fields = match &block[certificate.len()..] {
        [] => Vec::new(),
        settings => Vec::<AnyRef<'_>>::from_der(settings)?,
    };
    let list = |tag: Tag| {
        let field = fields.iter().find(|field| field.tag() == tag);
        field.map(|field| AnyRef::new(Tag::Sequence, field.value())?.decode_as()).transpose()
    };
    let (trusted, rejected) = (list(Tag::Sequence)?, list(REJECTED)?);
    let is_distrusted = |usage: &Usage| {
        let covers = |uses: &Vec<ObjectIdentifier>| {
            uses.contains(&usage.oid()) || uses.contains(&ANY_EXTENDED_KEY_USAGE)
        };
        rejected.as_ref().is_some_and(covers) || !trusted.as_ref().is_none_or(covers)
    };
    Ok((certificate, Usage::BOTH.into_iter().filter(is_distrusted).collect()))
}
