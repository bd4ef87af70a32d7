//! Certificate signing requests.

use std::path::Path;

use qshield_base::files;
use x509_cert::der::Decode;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::name::Name;
use x509_cert::request::{CertReq, ExtensionReq};

use super::public_key::name_of;
use super::{pem, signed};
use crate::{Error, PublicKey, Rejection, SubjectName};

pub(crate) const LABELS: [&str; 2] = ["CERTIFICATE REQUEST", "NEW CERTIFICATE REQUEST"];

/// A parsed request. A CA takes its key and at most its names, and nothing else.
#[derive(Debug)]
pub struct Request {
    der: Vec<u8>,
    pub subject: Name,
    pub key: PublicKey,
    /// Its alternative names, or else its common name.
    pub names: Vec<String>,
    /// What else it asks for: the other parts of its subject, and its other extensions.
    pub extras: Vec<String>,
    pub signature_algorithm: String,
    pub signature_len: usize,
}

impl Request {
    /// Reads a file with one request, which its own key must have signed.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&files::read(path, crate::MAX_FILE_BYTES)?)
            .map_err(|why| Error::file(path, why))
    }

    /// The same from PEM or DER in memory.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        match <[Self; 1]>::try_from(Self::parse_all(bytes)?) {
            Ok([request]) => request.verify().map(|()| request).map_err(|why| why.to_string()),
            Err(several) => Err(format!("{} requests in it; keep one to a file", several.len())),
        }
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    pub(crate) fn parse_all(bytes: &[u8]) -> Result<Vec<Self>, String> {
        pem::decode(bytes, &LABELS, "request", Self::from_der)
    }

    pub fn verify(&self) -> Result<(), Rejection> {
        self.key.signing_algorithm()?;
        signed::verify(&self.der, &self.key)
    }

    fn from_der(der: Vec<u8>) -> x509_cert::der::Result<Self> {
        let CertReq { info, algorithm, signature } = CertReq::from_der(&der)?;
        let other_parts = info.subject.iter().filter(|part| part.oid != COMMON_NAME);
        let mut extras: Vec<String> = other_parts.map(ToString::to_string).collect();
        let mut names = Vec::new();
        let requested = info.attributes.iter().filter(|one| one.oid == ExtensionReq::OID);
        for value in requested.flat_map(|attribute| attribute.values.iter()) {
            for extension in value.decode_as::<ExtensionReq>()?.0 {
                if extension.extn_id == SubjectAltName::OID {
                    let all = SubjectAltName::from_der(extension.extn_value.as_bytes())?;
                    names.extend(SubjectName::decode(&all.0).map(|name| name.to_string()));
                } else {
                    extras.push(name_of(extension.extn_id));
                }
            }
        }
        if names.is_empty() {
            names.extend(info.subject.common_name()?.map(|name| name.value().into_owned()));
        }
        Ok(Self {
            der,
            subject: info.subject,
            key: PublicKey(info.public_key),
            names,
            extras,
            signature_algorithm: name_of(algorithm.oid),
            signature_len: signature.raw_bytes().len(),
        })
    }
}
