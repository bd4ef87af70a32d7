//! Certificate policies (RFC 5280, 6.1), for a verifier that asks for none in particular.
//!
//! Then it matters only whether some policy holds along the whole path. So a set stands in for the
//! RFC's tree, which a hostile CA could make grow exponentially.

use std::collections::BTreeSet;

use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::db::rfc5280;
use x509_cert::der::{Decode, Tag, Tagged};
use x509_cert::ext::pkix::{InhibitAnyPolicy, PolicyConstraints};

use crate::x509::relaxed::POLICY_EXTENSIONS;
use crate::{Certificate, Rejection};

/// Policies stay as encoded, since Active Directory's are too long for `ObjectIdentifier`.
const ANY_POLICY: &[u8] = &[0x55, 0x1d, 0x20, 0x00];

/// `path` runs from the leaf to the trusted certificate, whose own policies play no part.
pub(super) fn check(path: &[&Certificate]) -> Result<(), Rejection> {
    let path = path.split_last().map_or(&[][..], |(_root, below)| below);
    let mut extensions = path.iter().flat_map(|one| one.extensions());
    if !extensions.any(|one| {
        one.extn_id == rfc5280::ID_CE_POLICY_CONSTRAINTS
            || (one.critical && POLICY_EXTENSIONS.contains(&one.extn_id))
    }) {
        return Ok(());
    }

    let mut valid = BTreeSet::from([ANY_POLICY]);
    // How many more certificates may come before each rule applies.
    let (mut until_explicit, mut until_no_mapping, mut until_no_any) =
        (u32::MAX, u32::MAX, u32::MAX);
    let (mut required_by, mut lost_at) = (None, None);
    for (index, &certificate) in path.iter().enumerate().rev() {
        let is_rollover = index > 0 && certificate.subject() == certificate.issuer();
        let listed = oids::<1>(certificate, rfc5280::ID_CE_CERTIFICATE_POLICIES)?;
        let mut listed = BTreeSet::from_iter(listed.into_iter().flatten());
        let takes_any = listed.remove(ANY_POLICY) && (until_no_any > 0 || is_rollover);
        listed.retain(|policy| valid.contains(policy) || valid.contains(ANY_POLICY));
        valid = if takes_any { &valid | &listed } else { listed };

        let constraints = certificate.checked_extension::<PolicyConstraints>()?;
        let (explicit, no_mapping) = constraints
            .map_or((None, None), |it| (it.require_explicit_policy, it.inhibit_policy_mapping));
        if index > 0 {
            valid = mapped(valid, certificate, until_no_mapping > 0)?;
        }
        lost_at = lost_at.or(valid.is_empty().then_some(certificate));

        let no_any = certificate.checked_extension::<InhibitAnyPolicy>()?.map(|skip| skip.0);
        let step = |count: u32| count.saturating_sub(u32::from(!is_rollover));
        if explicit.is_some_and(|skip| skip < step(until_explicit)) {
            required_by = Some(certificate);
        }
        until_explicit = step(until_explicit).min(explicit.unwrap_or(u32::MAX));
        until_no_mapping = step(until_no_mapping).min(no_mapping.unwrap_or(u32::MAX));
        until_no_any = step(until_no_any).min(no_any.unwrap_or(u32::MAX));
    }
    match required_by.zip(lost_at).filter(|_| until_explicit == 0) {
        Some((required_by, lost_at)) => Err(Rejection::Invalid(format!(
            "\"{}\" requires a certificate policy that holds along the whole chain, and none holds \
             past \"{}\"; reissue that with one of its issuer's policies",
            required_by.subject(),
            lost_at.subject()
        ))),
        None => Ok(()),
    }
}

/// What the policies that hold at this CA are called below it.
fn mapped<'a>(
    valid: BTreeSet<&'a [u8]>,
    ca: &'a Certificate,
    may_map: bool,
) -> Result<BTreeSet<&'a [u8]>, Rejection> {
    let mappings = oids::<2>(ca, rfc5280::ID_CE_POLICY_MAPPINGS)?;
    if mappings.as_flattened().contains(&ANY_POLICY) {
        return Err(ca.damaged_extension(rfc5280::ID_CE_POLICY_MAPPINGS));
    }
    let renamed = BTreeSet::from_iter(mappings.iter().map(|[from, _]| *from));
    let holds = |from| may_map && (valid.contains(from) || valid.contains(ANY_POLICY));
    let new_names = mappings.iter().filter(|[from, _]| holds(*from)).map(|[_, to]| *to);
    Ok(valid.difference(&renamed).copied().chain(new_names).collect())
}

/// The first `N` fields of each item in an extension, which must be OIDs.
fn oids<const N: usize>(
    certificate: &Certificate,
    extension: ObjectIdentifier,
) -> Result<Vec<[&[u8]; N]>, Rejection> {
    let mut found = certificate.extensions().iter().filter(|one| one.extn_id == extension);
    let Some(first) = found.next() else { return Ok(Vec::new()) };
    let items = Vec::<Vec<AnyRef<'_>>>::from_der(first.extn_value.as_bytes()).ok();
    let read = items.filter(|_| found.next().is_none()).and_then(|items| {
        let each = items.iter().map(|fields| {
            let first = fields.first_chunk::<N>()?;
            let are_oids = first.iter().all(|field| field.tag() == Tag::ObjectIdentifier);
            are_oids.then(|| first.map(|field| field.value()))
        });
        each.collect()
    });
    read.ok_or_else(|| certificate.damaged_extension(extension))
}
