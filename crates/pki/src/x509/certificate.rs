use std::path::Path;
use std::time::SystemTime;

use qshield_base::files;
use qshield_crypto::Algorithm;
use rustls_pki_types::{CertificateDer, ServerName};
use x509_cert::certificate::{CertificateInner, Raw, Version};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc5280;
use x509_cert::der::{self, Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName,
    SubjectDirectoryAttributes, SubjectKeyIdentifier,
};
use x509_cert::name::Name;

use super::node_id::NODE_CA_PREFIX;
use super::public_key::{known, name_of};
use super::{pem, relaxed, signed, trust_settings};
use crate::{
    Claims, Error, Fingerprint, IssuerId, PublicKey, Rejection, Serial, SubjectName, Usage,
};

/// Beside those about policies.
const UNDERSTOOD: [ObjectIdentifier; 6] = [
    rfc5280::ID_CE_BASIC_CONSTRAINTS,
    rfc5280::ID_CE_KEY_USAGE,
    rfc5280::ID_CE_EXT_KEY_USAGE,
    rfc5280::ID_CE_SUBJECT_ALT_NAME,
    rfc5280::ID_CE_NAME_CONSTRAINTS,
    rfc5280::ID_CE_CRL_DISTRIBUTION_POINTS,
];

/// A parsed certificate. Parsing says nothing about whether it is trusted.
#[derive(Clone, Debug)]
pub struct Certificate {
    der: CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
    /// Encoded once, since handshakes compare it.
    issuer_der: Box<[u8]>,
    /// Present if webpki would refuse the original.
    for_webpki: Option<CertificateDer<'static>>,
    /// The uses that its `TRUSTED CERTIFICATE` block rules out.
    pub(crate) distrusted_for: Vec<Usage>,
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.der == other.der
    }
}

impl Certificate {
    /// Every certificate in a file, in order. There is at least one.
    pub fn load_all(path: &Path) -> Result<Vec<Self>, Error> {
        Self::parse_all(&files::read(path, crate::MAX_FILE_BYTES)?)
            .map_err(|why| Error::file(path, why))
    }

    pub fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, String> {
        let advice = || match pem::labels(bytes)[..] {
            [] => {
                "; convert PKCS#12 with `openssl pkcs12 -noenc`, and PKCS#7 with `openssl pkcs7 -print_certs`"
            }
            _ => "",
        };
        let parse = |label: &str, der: Vec<u8>| {
            if label != pem::TRUSTED_CERTIFICATE {
                return Self::from_der(der.into());
            }
            let (der, distrusted_for) = trust_settings::split(&der)?;
            Ok(Self { distrusted_for, ..Self::from_der(der.to_vec().into())? })
        };
        pem::decode_by_label(bytes, &pem::CERTIFICATES, "certificate", parse)
            .map_err(|problem| problem + advice())
    }

    pub fn from_der(der: CertificateDer<'static>) -> der::Result<Self> {
        let parsed = CertificateInner::<Raw>::from_der(&der).or_else(|error| {
            CertificateInner::from_der(&relaxed::with_small_arcs(&der).ok_or(error)?)
        })?;
        let issuer_der = parsed.tbs_certificate().issuer().to_der()?.into();
        let for_webpki = relaxed::for_webpki(&der).map(Into::into);
        Ok(Self { parsed, issuer_der, for_webpki, der, distrusted_for: Vec::new() })
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn to_pem(&self) -> Result<String, Error> {
        pem::encode(pem::CERTIFICATE, &self.der)
    }

    pub fn serial(&self) -> Serial {
        Serial::new(self.parsed.tbs_certificate().serial_number().as_bytes())
    }

    pub fn subject(&self) -> &Name {
        self.parsed.tbs_certificate().subject()
    }

    pub fn issuer(&self) -> &Name {
        self.parsed.tbs_certificate().issuer()
    }

    pub fn issuer_der(&self) -> &[u8] {
        &self.issuer_der
    }

    pub(crate) fn for_webpki(&self) -> Option<&CertificateDer<'static>> {
        self.for_webpki.as_ref()
    }

    pub fn not_before(&self) -> SystemTime {
        self.parsed.tbs_certificate().validity().not_before.to_system_time()
    }

    pub fn not_after(&self) -> SystemTime {
        self.parsed.tbs_certificate().validity().not_after.to_system_time()
    }

    pub fn common_name(&self) -> Option<String> {
        Some(self.subject().common_name().ok()??.value().into_owned())
    }

    pub fn subject_names(&self) -> Vec<SubjectName> {
        SubjectName::decode(&self.extension::<SubjectAltName>().unwrap_or_default().0).collect()
    }

    /// The names that can identify a client: its URI names, then its DNS names. A fleet's node goes
    /// by its DNS name, so that comes first.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.subject_names();
        names.retain(|name| !matches!(name, SubjectName::Ip(_)));
        let is_node = || self.issuer().to_string().starts_with(NODE_CA_PREFIX);
        let prefers_dns = names.len() > 1 && is_node();
        names.sort_by_key(|name| matches!(name, SubjectName::Dns(_)) != prefers_dns);
        names.iter().map(ToString::to_string).collect()
    }

    pub fn claims(&self) -> Claims {
        Claims::decode(&self.extension::<SubjectDirectoryAttributes>().unwrap_or_default().0)
    }

    /// Whether a client that asked for this name would accept the certificate's names.
    pub fn is_valid_for(&self, name: &ServerName<'_>) -> bool {
        is_valid_for(self.for_webpki().unwrap_or(&self.der), name)
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.parsed.tbs_certificate().subject_public_key_info().clone())
    }

    pub(crate) fn key_algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        self.public_key().algorithm()
    }

    pub fn signature_algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        known(self.parsed.signature_algorithm().oid)
    }

    /// The name of its signature's algorithm, known or not, and the signature's length.
    pub fn signature(&self) -> (String, usize) {
        (name_of(self.parsed.signature_algorithm().oid), self.parsed.signature().raw_bytes().len())
    }

    pub fn check_signature(&self, issuer: &Self) -> Result<(), Rejection> {
        signed::verify(&self.der, &issuer.public_key())?;
        let agree = self.parsed.signature_algorithm() == self.parsed.tbs_certificate().signature();
        agree.then_some(()).ok_or_else(|| Rejection::invalid("it names two signature algorithms"))
    }

    pub(crate) fn key_id(&self) -> Option<SubjectKeyIdentifier> {
        self.extension()
    }

    pub fn authority_key_id(&self) -> Option<Vec<u8>> {
        Some(self.extension::<AuthorityKeyIdentifier>()?.key_identifier?.as_bytes().to_vec())
    }

    /// Whether it has no other alternative name, of any kind.
    pub fn has_only_name(&self, name: &SubjectName) -> bool {
        let count = self.extension::<SubjectAltName>().map(|all| all.0.len());
        let is_same = |own: &SubjectName| {
            own.to_string().eq_ignore_ascii_case(&name.to_string())
                && matches!(own, SubjectName::Ip(_)) == matches!(name, SubjectName::Ip(_))
        };
        count == Some(1) && self.subject_names().iter().any(is_same)
    }

    /// The value of the extension with this dotted OID, if it is critical.
    pub fn critical_extension(&self, oid: &str) -> Option<&[u8]> {
        let found = self.extensions().iter().find(|one| one.extn_id.to_string() == oid);
        found.filter(|one| one.critical).map(|one| one.extn_value.as_bytes())
    }

    pub fn issuer_id(&self) -> IssuerId {
        let subject = self.subject().to_der().unwrap_or_default();
        IssuerId(Fingerprint::of_parts([&subject[..], self.public_key().bytes()]).0)
    }

    /// Whether names and key identifiers point at `issuer`. It checks no signature.
    pub(crate) fn names_issuer(&self, issuer: &Self) -> bool {
        issuer.answers_to(self.issuer(), self.extension().as_ref())
    }

    pub(crate) fn answers_to(&self, name: &Name, key: Option<&AuthorityKeyIdentifier>) -> bool {
        let wanted = key.and_then(|key| key.key_identifier.as_ref());
        name == self.subject()
            && wanted.zip(self.key_id()).is_none_or(|(wanted, id)| *wanted == id.0)
    }

    pub(crate) fn is_self_issued(&self) -> bool {
        self.names_issuer(self)
    }

    pub(crate) fn is_version_3(&self) -> bool {
        self.parsed.tbs_certificate().version() == Version::V3
    }

    pub fn is_ca(&self) -> bool {
        self.extension::<BasicConstraints>().is_some_and(|constraints| constraints.ca)
    }

    pub fn may_sign_handshakes(&self) -> bool {
        let usage = self.parsed.tbs_certificate().get_extension::<KeyUsage>();
        usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.digital_signature()))
    }

    /// Whether its key may carry a secret or agree on one, and not only sign.
    pub fn may_protect_secrets(&self) -> bool {
        let is_rsa = self.public_key().algorithm().is_ok_and(|row| row.name() == "RSA");
        match self.extension::<KeyUsage>() {
            // Some CAs set keyEncipherment on curves too, where it means nothing.
            Some(usage) => {
                usage.key_agreement()
                    || is_rsa && (usage.key_encipherment() || usage.data_encipherment())
            }
            None => is_rsa,
        }
    }

    pub(crate) fn may_sign_crls(&self) -> bool {
        self.extension::<KeyUsage>().is_none_or(|usage| usage.crl_sign())
    }

    pub(crate) fn extensions(&self) -> &[Extension] {
        self.parsed.tbs_certificate().extensions().map_or(&[], Vec::as_slice)
    }

    /// Whether it may stand above this many intermediates as their root. Version 1 can't say, and
    /// counts as a CA if it is self-issued.
    pub(crate) fn may_issue(&self, intermediates: usize) -> bool {
        let signs_certificates = self.extension::<KeyUsage>().map(|usage| usage.key_cert_sign());
        match self.extension::<BasicConstraints>() {
            Some(BasicConstraints { ca, path_len_constraint: limit }) => {
                ca && signs_certificates != Some(false)
                    && limit.is_none_or(|limit| intermediates <= limit.into())
            }
            None if self.parsed.tbs_certificate().version() == Version::V1 => self.is_self_issued(),
            None => signs_certificates == Some(true),
        }
    }

    pub(crate) fn check_dates(&self, now: SystemTime) -> Result<(), Rejection> {
        if now > self.not_after() {
            Err(Rejection::Expired(self.not_after()))
        } else if now < self.not_before() {
            Err(Rejection::NotYetValid(self.not_before()))
        } else {
            Ok(())
        }
    }

    /// Whether it may be the leaf at this end of a TLS connection.
    pub fn check_usage(&self, usage: Usage) -> Result<(), Rejection> {
        if !self.may_sign_handshakes() {
            return Err(Rejection::invalid(
                "its key usage doesn't include digitalSignature; reissue it with that usage",
            ));
        }
        self.has_purpose(&[usage.oid()]).then_some(()).ok_or(Rejection::WrongUsage(usage))
    }

    /// Whether, as a CA, its extended key usage lets it vouch for this end.
    pub(crate) fn may_issue_for(&self, usage: Usage) -> bool {
        self.has_purpose(&[usage.oid(), rfc5280::ANY_EXTENDED_KEY_USAGE])
    }

    fn has_purpose(&self, any_of: &[ObjectIdentifier]) -> bool {
        match self.parsed.tbs_certificate().get_extension::<ExtendedKeyUsage>() {
            Ok(None) => true,
            Ok(Some((_, purposes))) => purposes.0.iter().any(|purpose| any_of.contains(purpose)),
            Err(_) => false,
        }
    }

    pub(crate) fn extension<'a, T: Decode<'a> + AssociatedOid>(&'a self) -> Option<T> {
        self.checked_extension().ok()?
    }

    /// Fails if it is there twice, or can't be read.
    pub(crate) fn checked_extension<'a, T: Decode<'a> + AssociatedOid>(
        &'a self,
    ) -> Result<Option<T>, Rejection> {
        let found = self.parsed.tbs_certificate().get_extension::<T>();
        found.map(|found| found.map(|(_, value)| value)).map_err(|_| self.damaged_extension(T::OID))
    }

    pub(crate) fn damaged_extension(&self, oid: ObjectIdentifier) -> Rejection {
        let (name, subject) = (name_of(oid), self.subject());
        Rejection::Invalid(format!(
            "the extension {name} of \"{subject}\" is malformed; have its CA reissue it"
        ))
    }

    /// Fails if it has a critical extension that nothing here enforces.
    pub(crate) fn check_critical_extensions(&self) -> Result<(), Rejection> {
        let is_unknown = |one: &&Extension| {
            !(UNDERSTOOD.contains(&one.extn_id)
                || relaxed::POLICY_EXTENSIONS.contains(&one.extn_id))
        };
        let Some(unknown) = self.extensions().iter().filter(|one| one.critical).find(is_unknown)
        else {
            return Ok(());
        };
        Err(Rejection::Invalid(format!(
            "\"{}\" has the critical extension {}, which qshield can't enforce; have its CA reissue it with that not critical",
            self.subject(),
            name_of(unknown.extn_id)
        )))
    }
}

pub(crate) fn is_valid_for(der: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    webpki::EndEntityCert::try_from(der)
        .is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use qshield_crypto::algorithm::ED25519;

    use super::*;
    use crate::Authority;

    #[test]
    fn an_extension_that_webpki_would_pass_over_gives_no_names() {
        let validity = || SystemTime::now()..SystemTime::now() + Duration::from_secs(60);
        let root = Authority::root(&ED25519, "Root", validity()).unwrap();
        let leaf = root.issue(&["a".parse().unwrap()], Usage::Client, validity()).unwrap();
        let der = leaf.leaf().der().to_vec();
        let oid = der.windows(5).position(|bytes| bytes == b"\x06\x03\x55\x1d\x11").unwrap() + 2;
        for high_bits in 0..8 {
            let mut changed = der.clone();
            (0..3).for_each(|index| changed[oid + index] |= (high_bits >> index & 1) << 7);
            let names = Certificate::from_der(changed.into()).map(|parsed| parsed.names());
            assert_eq!(names.unwrap_or_default().is_empty(), high_bits != 0);
        }
    }
}
