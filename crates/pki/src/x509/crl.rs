//! One certificate revocation list: reading it and signing it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use qshield_crypto::algorithm::same_name;
use x509_cert::Version;
use x509_cert::certificate::{Raw, Rfc5280};
use x509_cert::crl::{CertificateList, RevokedCert, TbsCertList};
use x509_cert::der::asn1::{Any, BitString, Uint};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280;
use x509_cert::der::{self, Decode, DecodeOwned, Encode, Tag};
use x509_cert::ext::pkix::{AuthorityKeyIdentifier, CrlNumber, CrlReason};
use x509_cert::ext::{Extension, ToExtension};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;

use super::crl_scope::CrlScope;
use super::pem;
use super::public_key::{name_of, signature_identifier};
use crate::{Certificate, Error, Serial, Signer};

/// A parsed CRL. Parsing says nothing about who signed it.
#[derive(Debug)]
pub struct Crl {
    pub(crate) der: Vec<u8>,
    issuer: Name,
    authority: Option<AuthorityKeyIdentifier>,
    pub(crate) scope: CrlScope,
    pub signature_algorithm: String,
    pub signature_len: usize,
    pub number: Option<Serial>,
    pub this_update: SystemTime,
    pub next_update: SystemTime,
    pub revoked: BTreeMap<Serial, (SystemTime, Option<Reason>)>,
    /// Those of them that are only suspended, which a later CRL may undo.
    pub(crate) on_hold: BTreeSet<Serial>,
}

/// Why a certificate was revoked.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Reason(&'static str, CrlReason);

static REASONS: [Reason; 6] = [
    Reason("key-compromise", CrlReason::KeyCompromise),
    Reason("ca-compromise", CrlReason::CaCompromise),
    Reason("affiliation-changed", CrlReason::AffiliationChanged),
    Reason("superseded", CrlReason::Superseded),
    Reason("cessation-of-operation", CrlReason::CessationOfOperation),
    Reason("privilege-withdrawn", CrlReason::PrivilegeWithdrawn),
];

impl Crl {
    pub(crate) fn from_der(der: Vec<u8>) -> Result<Self, String> {
        let parsed = CertificateList::<Raw>::from_der(&der)
            .or_else(|error| {
                CertificateList::from_der(&with_version(&der).map_err(|_| error)?)
                    .map_err(|_| error)
            })
            .map_err(|error| error.to_string())?;
        let list = parsed.tbs_cert_list;
        let extensions = list.crl_extensions.unwrap_or_default();
        let entries = list.revoked_certificates.unwrap_or_default();
        let in_entries = entries.iter().filter_map(|entry| entry.crl_entry_extensions.as_ref());
        check_extensions(extensions.iter().chain(in_entries.flatten()))?;
        let code = |entry: &RevokedCert<Raw>| {
            find::<CrlReason>(entry.crl_entry_extensions.as_deref().unwrap_or(&[]))
        };
        let on_hold =
            entries.iter().filter(|entry| code(entry) == Some(CrlReason::CertificateHold));
        let entry = |entry: &RevokedCert<Raw>| {
            let code = code(entry);
            let reason = REASONS.into_iter().find(|reason| Some(reason.1) == code);
            (
                Serial::new(entry.serial_number.as_bytes()),
                (entry.revocation_date.to_system_time(), reason),
            )
        };
        let next_update =
            list.next_update.ok_or("it has no nextUpdate, so it could never be found stale")?;
        Ok(Self {
            der,
            scope: CrlScope::of(&extensions, &list.issuer)?,
            issuer: list.issuer,
            authority: find(&extensions),
            signature_algorithm: name_of(parsed.signature_algorithm.oid),
            signature_len: parsed.signature.raw_bytes().len(),
            number: find(&extensions).map(|number: CrlNumber| Serial::new(number.0.as_bytes())),
            this_update: list.this_update.to_system_time(),
            next_update: next_update.to_system_time(),
            revoked: entries.iter().map(entry).collect(),
            on_hold: on_hold.map(|entry| Serial::new(entry.serial_number.as_bytes())).collect(),
        })
    }

    /// Numbers it after `previous` and by the clock, so that they rise even if that one was lost.
    pub(crate) fn sign(
        certificate: &Certificate,
        key: &Signer,
        revoked: &BTreeMap<Serial, (SystemTime, Option<Reason>)>,
        validity: Range<SystemTime>,
        previous: Option<&Self>,
    ) -> Result<Self, Error> {
        let issuer = certificate.subject();
        let last = previous
            .and_then(|crl| u128::from_str_radix(&crl.number.as_ref()?.to_string(), 16).ok());
        let clock = validity.start.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let number = clock.max(last.unwrap_or(0).saturating_add(1));
        let key_identifier = certificate.key_id().map(|id| id.0);
        let extensions = vec![
            AuthorityKeyIdentifier { key_identifier, ..Default::default() }
                .to_extension(issuer, &[])?,
            CrlNumber(Uint::new(&number.to_be_bytes())?).to_extension(issuer, &[])?,
        ];
        let mut entries = Vec::new();
        for (serial, (time, reason)) in revoked {
            let reason = reason.map(|reason| reason.1.to_extension(issuer, &[])).transpose()?;
            entries.push(RevokedCert::<Rfc5280> {
                serial_number: SerialNumber::new(serial.as_bytes())?,
                revocation_date: (*time).try_into()?,
                crl_entry_extensions: reason.map(|reason| vec![reason]),
            });
        }
        let signature_algorithm = signature_identifier(key)?;
        let tbs_cert_list = TbsCertList {
            version: Version::V2,
            signature: signature_algorithm.clone(),
            issuer: issuer.clone(),
            this_update: validity.start.try_into()?,
            next_update: Some(validity.end.try_into()?),
            revoked_certificates: Some(entries).filter(|entries| !entries.is_empty()),
            crl_extensions: Some(extensions),
        };
        let signature = BitString::from_bytes(&key.sign(&tbs_cert_list.to_der()?)?)?;
        let der = CertificateList { tbs_cert_list, signature_algorithm, signature }.to_der()?;
        Self::from_der(der).map_err(Error::Encoding)
    }

    pub fn issuer(&self) -> &Name {
        &self.issuer
    }

    pub(crate) fn names_issuer(&self, issuer: &Certificate) -> bool {
        issuer.answers_to(&self.issuer, self.authority.as_ref())
    }

    pub(crate) fn is_older_than(&self, other: &Self) -> bool {
        match self
            .number
            .as_ref()
            .zip(other.number.as_ref())
            .filter(|(ours, theirs)| ours != theirs)
        {
            Some((ours, theirs)) => {
                (ours.as_bytes().len(), ours) < (theirs.as_bytes().len(), theirs)
            }
            None => self.this_update < other.this_update,
        }
    }

    pub(crate) fn to_pem(&self) -> Result<String, Error> {
        pem::encode(pem::CRL, &self.der)
    }
}

/// A certificate's absence from a delta or an indirect CRL proves nothing, critical or not.
fn check_extensions<'a>(mut all: impl Iterator<Item = &'a Extension>) -> Result<(), String> {
    let partial = [rfc5280::ID_CE_DELTA_CRL_INDICATOR, rfc5280::ID_CE_CERTIFICATE_ISSUER];
    let is_unusable = |one: &&Extension| {
        partial.contains(&one.extn_id)
            || (one.critical && one.extn_id != rfc5280::ID_CE_ISSUING_DISTRIBUTION_POINT)
    };
    all.find(is_unusable).map_or(Ok(()), |one| {
        Err(format!(
            "it has the {}extension {}; give a complete CRL, not a delta or an indirect one",
            if one.critical { "critical " } else { "" },
            name_of(one.extn_id)
        ))
    })
}

/// Version 1 leaves out the field, which x509-cert requires. Signatures are checked on the original.
fn with_version(der: &[u8]) -> der::Result<Vec<u8>> {
    let mut parts = Vec::<Any>::from_der(der)?;
    if let Some(list) = parts.first_mut() {
        *list = Any::new(Tag::Sequence, [&Version::V1.to_der()?, list.value()].concat())?;
    }
    parts.to_der()
}

fn find<T: AssociatedOid + DecodeOwned>(extensions: &[Extension]) -> Option<T> {
    T::from_der(extensions.iter().find(|one| one.extn_id == T::OID)?.extn_value.as_bytes()).ok()
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.0
    }
}

impl FromStr for Reason {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = REASONS.into_iter().find(|reason| same_name(reason.0, text));
        named.ok_or_else(|| format!("choose from {}", REASONS.map(Self::name).join(", ")))
    }
}
