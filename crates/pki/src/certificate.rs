use std::time::SystemTime;

use qshield_crypto::{Algorithm, algorithm};
use rustls_pki_types::{CertificateDer, ServerName};
use x509_cert::certificate::{CertificateInner, Raw, Version};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{AuthorityKeyIdentifier, ExtendedKeyUsage};
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, SubjectAltName, SubjectKeyIdentifier};
use x509_cert::name::Name;

use crate::{Rejection, Usage};

/// A parsed certificate. Parsing says nothing about whether it is trusted.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    der: CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
}

impl Certificate {
    pub(crate) fn from_der(der: CertificateDer<'static>) -> der::Result<Self> {
        Ok(Self { parsed: CertificateInner::from_der(&der)?, der })
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn subject(&self) -> &Name {
        self.parsed.tbs_certificate().subject()
    }

    pub fn issuer(&self) -> &Name {
        self.parsed.tbs_certificate().issuer()
    }

    fn not_before(&self) -> SystemTime {
        self.parsed.tbs_certificate().validity().not_before.to_system_time()
    }

    pub fn not_after(&self) -> SystemTime {
        self.parsed.tbs_certificate().validity().not_after.to_system_time()
    }

    pub fn common_name(&self) -> Option<String> {
        Some(self.subject().common_name().ok()??.value().into_owned())
    }

    /// Its URI names, then its DNS names.
    pub fn names(&self) -> Vec<String> {
        let all = self.extension::<SubjectAltName>().map(|names| names.0).unwrap_or_default();
        let uris = all.iter().filter_map(|name| match name {
            GeneralName::UniformResourceIdentifier(uri) if uri.as_str().contains(':') => Some(uri),
            _ => None,
        });
        // A URI has a colon and a DNS name has none, so neither can pose as the other.
        let hosts = all.iter().filter_map(|name| match name {
            GeneralName::DnsName(host) if !host.as_str().contains(':') => Some(host),
            _ => None,
        });
        uris.chain(hosts).map(ToString::to_string).collect()
    }

    /// Whether a client that asked for this name would accept the certificate's names.
    pub fn is_valid_for(&self, name: &ServerName<'_>) -> bool {
        webpki::EndEntityCert::try_from(&self.der)
            .is_ok_and(|leaf| leaf.verify_is_valid_for_subject_name(name).is_ok())
    }

    pub(crate) fn public_key(&self) -> &[u8] {
        self.parsed.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes()
    }

    pub(crate) fn key_algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        let identifier = &self.parsed.tbs_certificate().subject_public_key_info().algorithm;
        let curve = identifier.parameters.as_ref().and_then(|curve| curve.decode_as().ok());
        known(curve.unwrap_or(identifier.oid))
    }

    pub(crate) fn signature_algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        known(self.parsed.signature_algorithm().oid)
    }

    fn key_id(&self) -> Option<SubjectKeyIdentifier> {
        self.extension()
    }

    /// Whether names and key identifiers point at `issuer`. It checks no signature.
    pub(crate) fn names_issuer(&self, issuer: &Self) -> bool {
        let wanted = self.extension::<AuthorityKeyIdentifier>().and_then(|id| id.key_identifier);
        self.issuer() == issuer.subject()
            && wanted.zip(issuer.key_id()).is_none_or(|(wanted, id)| wanted == id.0)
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
            None if self.parsed.tbs_certificate().version() == Version::V1 => {
                self.names_issuer(self)
            }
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

    pub(crate) fn check_usage(&self, usage: Usage) -> Result<(), Rejection> {
        match self.parsed.tbs_certificate().get_extension::<ExtendedKeyUsage>() {
            Ok(None) => Ok(()),
            Ok(Some((_, usages))) if usages.0.contains(&usage.oid()) => Ok(()),
            _ => Err(Rejection::WrongUsage(usage)),
        }
    }

    fn extension<'a, T: Decode<'a> + der::oid::AssociatedOid>(&'a self) -> Option<T> {
        Some(self.parsed.tbs_certificate().get_extension().ok()??.1)
    }
}

fn known(oid: ObjectIdentifier) -> Result<&'static Algorithm, Rejection> {
    let oid = oid.to_string();
    algorithm::by_oid(&oid).ok_or(Rejection::UnknownAlgorithm(oid))
}
