//! Making certificates.

use std::net::IpAddr;
use std::ops::Range;
use std::str::FromStr;
use std::time::SystemTime;

use qshield_crypto::{Algorithm, KeyError, SigningKey, algorithm};
use rustls_pki_types::DnsName;
use x509_cert::builder::profile::BuilderProfile;
use x509_cert::builder::{self, Builder, CertificateBuilder};
use x509_cert::der::asn1::{Any, BitString, Ia5String, ObjectIdentifier, OctetString};
use x509_cert::der::oid::db::rfc5912;
use x509_cert::der::{self, Document, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages,
    SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::ext::{Extension, ToExtension};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{self, DynSignatureAlgorithmIdentifier, SubjectPublicKeyInfoRef};
use x509_cert::time::Validity;
use x509_cert::{AlgorithmIdentifier, SubjectPublicKeyInfo, TbsCertificate};

use crate::{Certificate, Credential, Error, Usage};

/// A root that signs certificates for servers and clients directly.
#[derive(Debug)]
pub struct Authority(pub(crate) Credential);

/// A name that a certificate vouches for.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SubjectName {
    /// In lower case; it may start with `*.`.
    Dns(String),
    Ip(IpAddr),
    Uri(String),
}

impl Authority {
    pub fn root(
        algorithm: &'static Algorithm,
        common_name: &str,
        validity: Range<SystemTime>,
    ) -> Result<Self, Error> {
        let key = SigningKey::generate(algorithm)?;
        let subject = Name::from_str(&format!("CN={common_name}"))?;
        let constraints = BasicConstraints { ca: true, path_len_constraint: Some(0) };
        let usage = KeyUsage(KeyUsages::KeyCertSign | KeyUsages::CRLSign);
        let extensions = vec![
            (true, &constraints).to_extension(&subject, &[])?,
            (true, &usage).to_extension(&subject, &[])?,
        ];
        let profile = Profile { issuer: subject.clone(), subject, extensions };
        let certificate = sign(profile, validity, &key, &key)?;
        credential(common_name.to_owned(), certificate, key).map(Self)
    }

    pub fn credential(&self) -> &Credential {
        &self.0
    }

    /// Makes a key of the root's algorithm, and a certificate for it.
    pub fn issue(
        &self,
        names: &[SubjectName],
        usage: Usage,
        validity: Range<SystemTime>,
    ) -> Result<Credential, Error> {
        let key = SigningKey::generate(self.0.key().algorithm())?;
        // Peers go by the alternative names, and a common name can't hold a long one.
        let subject = Name::from_str("CN=qshield")?;
        let names = names.iter().map(SubjectName::encode).collect::<Result<_, _>>()?;
        let constraints = BasicConstraints { ca: false, path_len_constraint: None };
        let extensions = vec![
            (true, &constraints).to_extension(&subject, &[])?,
            (true, &KeyUsage(KeyUsages::DigitalSignature.into())).to_extension(&subject, &[])?,
            (false, &ExtendedKeyUsage(vec![usage.oid()])).to_extension(&subject, &[])?,
            (false, &SubjectAltName(names)).to_extension(&subject, &[])?,
        ];
        let profile = Profile { issuer: self.0.leaf().subject().clone(), subject, extensions };
        let certificate = sign(profile, validity, &key, self.0.key())?;
        credential(format!("local CA ({})", key.algorithm()), certificate, key)
    }
}

impl SubjectName {
    fn encode(&self) -> der::Result<GeneralName> {
        Ok(match self {
            Self::Dns(name) => GeneralName::DnsName(Ia5String::new(name)?),
            Self::Uri(uri) => GeneralName::UniformResourceIdentifier(Ia5String::new(uri)?),
            Self::Ip(IpAddr::V4(ip)) => GeneralName::IpAddress(OctetString::new(ip.octets())?),
            Self::Ip(IpAddr::V6(ip)) => GeneralName::IpAddress(OctetString::new(ip.octets())?),
        })
    }
}

impl FromStr for SubjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let host = text.strip_suffix('.').unwrap_or(text);
        if let Ok(ip) = text.trim_matches(['[', ']']).parse() {
            Ok(Self::Ip(ip))
        } else if DnsName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok() {
            Ok(Self::Dns(host.to_ascii_lowercase()))
        } else if (text.contains("://") || text.starts_with("urn:"))
            && text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            Ok(Self::Uri(text.to_owned()))
        } else {
            Err(format!(
                "{text:?} is not a DNS name (in ASCII, without a port), an IP address or a URI"
            ))
        }
    }
}

fn credential(origin: String, leaf: Certificate, key: SigningKey) -> Result<Credential, Error> {
    Credential::new(origin, vec![leaf], key).map_err(|error| Error::Encoding(error.to_string()))
}

fn sign(
    profile: Profile,
    validity: Range<SystemTime>,
    subject_key: &SigningKey,
    issuer_key: &SigningKey,
) -> Result<Certificate, Error> {
    let mut serial = [0; 16];
    aws_lc_rs::rand::fill(&mut serial).map_err(|_| KeyError::Failed)?;
    let validity = Validity::new(validity.start.try_into()?, validity.end.try_into()?);
    let public_key = Key(subject_key).public_key_info().map_err(builder::Error::from)?;

    let mut builder =
        CertificateBuilder::new(profile, SerialNumber::new(&serial)?, validity, public_key)?;
    let signature = issuer_key.sign(&builder.finalize(&Key(issuer_key))?)?;
    let certificate = builder.assemble(BitString::from_bytes(&signature)?, &Key(issuer_key))?;
    Ok(Certificate::from_der(certificate.to_der()?.into())?)
}

struct Profile {
    issuer: Name,
    subject: Name,
    extensions: Vec<Extension>,
}

impl BuilderProfile for Profile {
    fn get_issuer(&self, _subject: &Name) -> Name {
        self.issuer.clone()
    }

    fn get_subject(&self) -> Name {
        self.subject.clone()
    }

    fn build_extensions(
        &self,
        subject_key: SubjectPublicKeyInfoRef<'_>,
        issuer_key: SubjectPublicKeyInfoRef<'_>,
        _certificate: &TbsCertificate,
    ) -> builder::Result<Vec<Extension>> {
        let key_ids = [
            SubjectKeyIdentifier::try_from(subject_key)?.to_extension(&self.subject, &[])?,
            AuthorityKeyIdentifier::try_from(issuer_key)?.to_extension(&self.subject, &[])?,
        ];
        Ok([&self.extensions[..], &key_ids].concat())
    }
}

/// Describes one of our keys to the certificate builder.
#[derive(Clone, Copy)]
struct Key<'a>(&'a SigningKey);

impl Key<'_> {
    fn oid(self) -> spki::Result<ObjectIdentifier> {
        self.0.algorithm().oid().and_then(|oid| oid.parse().ok()).ok_or(spki::Error::KeyMalformed)
    }

    fn ecdsa_signature_oid(self) -> Option<ObjectIdentifier> {
        [
            (&algorithm::ECDSA_P256, rfc5912::ECDSA_WITH_SHA_256),
            (&algorithm::ECDSA_P384, rfc5912::ECDSA_WITH_SHA_384),
            (&algorithm::ECDSA_P521, rfc5912::ECDSA_WITH_SHA_512),
        ]
        .into_iter()
        .find_map(|(curve, oid)| (curve == self.0.algorithm()).then_some(oid))
    }

    fn public_key_info(self) -> spki::Result<SubjectPublicKeyInfo> {
        let algorithm = match self.ecdsa_signature_oid() {
            Some(_) => AlgorithmIdentifier {
                oid: rfc5912::ID_EC_PUBLIC_KEY,
                parameters: Some(Any::encode_from(&self.oid()?)?),
            },
            None => AlgorithmIdentifier { oid: self.oid()?, parameters: None },
        };
        let subject_public_key = BitString::from_bytes(self.0.public_key())?;
        Ok(SubjectPublicKeyInfo { algorithm, subject_public_key })
    }
}

impl signature::Keypair for Key<'_> {
    type VerifyingKey = Self;

    fn verifying_key(&self) -> Self {
        *self
    }
}

impl spki::EncodePublicKey for Key<'_> {
    fn to_public_key_der(&self) -> spki::Result<Document> {
        Ok(Document::encode_msg(&self.public_key_info()?)?)
    }
}

impl DynSignatureAlgorithmIdentifier for Key<'_> {
    fn signature_algorithm_identifier(&self) -> spki::Result<AlgorithmIdentifier> {
        let oid = self.ecdsa_signature_oid().map_or_else(|| self.oid(), Ok)?;
        Ok(AlgorithmIdentifier { oid, parameters: None })
    }
}
