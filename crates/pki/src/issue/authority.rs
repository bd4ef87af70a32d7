//! Signing certificates.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, SystemTime};

use qshield_crypto::{Algorithm, SigningKey};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::builder::profile::BuilderProfile;
use x509_cert::builder::{self, Builder, CertificateBuilder};
use x509_cert::der::asn1::{Any, BitString};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Document, Encode, Tag};
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages,
    SubjectAltName, SubjectKeyIdentifier,
};
use x509_cert::ext::{Extension, ToExtension};
use x509_cert::name::{Name, RdnSequence, RelativeDistinguishedName};
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{self, DynSignatureAlgorithmIdentifier, SubjectPublicKeyInfoRef};
use x509_cert::time::Validity;
use x509_cert::{AlgorithmIdentifier, TbsCertificate};

use crate::x509::public_key::signature_identifier;
use crate::{
    Certificate, CertifiedKey, Claims, Error, NodeId, PassphraseSource, PublicKey, Signer, Subject,
    SubjectName, Usage,
};

/// The longest common name that X.509 allows.
const MAX_COMMON_NAME: usize = 64;

/// A CA's certificate and key.
#[derive(Debug)]
pub struct Authority(pub(crate) CertifiedKey);

impl Authority {
    /// A root that signs certificates for servers and clients directly.
    pub fn root(
        algorithm: &'static Algorithm,
        common_name: &str,
        validity: Range<SystemTime>,
    ) -> Result<Self, Error> {
        Self::new(None, algorithm, common_name, 0, validity)
    }

    /// Makes a CA that may have `depth` more below it. With no parent it is a root.
    pub fn new(
        parent: Option<&Self>,
        algorithm: &'static Algorithm,
        common_name: &str,
        depth: u8,
        validity: Range<SystemTime>,
    ) -> Result<Self, Error> {
        Self::with_key(
            parent,
            SigningKey::generate_for(algorithm)?.into(),
            common_name,
            depth,
            validity,
        )
    }

    /// The same with a key that is there already.
    pub fn with_key(
        parent: Option<&Self>,
        key: Signer,
        common_name: &str,
        depth: u8,
        validity: Range<SystemTime>,
    ) -> Result<Self, Error> {
        let subject = name(common_name)?;

        let issuer = parent.map_or(&subject, |parent| parent.certificate().subject()).clone();
        let signer = parent.map_or(&key, |parent| parent.0.key());
        let issuer_key_id = parent.and_then(|parent| parent.certificate().key_id());
        let profile = Profile { issuer_key_id, ..Profile::of_ca(issuer, subject, depth)? };
        let certificate = sign(profile, None, validity, &PublicKey::of(key.public_key())?, signer)?;
        CertifiedKey::new(common_name.to_owned(), vec![certificate], key).map(Self)
    }

    /// Reads a file that holds a CA's key and certificate.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::unlock(path, &PassphraseSource::default())
    }

    pub fn unlock(path: &Path, passphrase: &PassphraseSource) -> Result<Self, Error> {
        CertifiedKey::unlock(path, path, passphrase).map(Self)
    }

    /// A stand-in for a root of which only the name and key are known. A trusted certificate's own
    /// signature is never looked at, so a throwaway key makes it.
    pub(crate) fn stand_in(common_name: &str, key: &PublicKey) -> Result<Certificate, Error> {
        let (subject, now) = (name(common_name)?, SystemTime::now());
        let signer = SigningKey::generate_for(&qshield_crypto::algorithm::ED25519)?.into();
        let profile = Profile::of_ca(subject.clone(), subject, 0)?;
        sign(profile, None, now..now + Duration::from_hours(24), key, &signer)
    }

    pub fn credential(&self) -> &CertifiedKey {
        &self.0
    }

    pub fn certificate(&self) -> &Certificate {
        self.0.leaf()
    }

    /// Makes a key of this CA's algorithm, and a certificate for it.
    pub fn issue(
        &self,
        names: &[SubjectName],
        usage: Usage,
        validity: Range<SystemTime>,
    ) -> Result<CertifiedKey, Error> {
        self.issue_for(
            SigningKey::generate_for(self.0.key().algorithm())?.into(),
            names,
            usage,
            validity,
        )
    }

    pub fn issue_for(
        &self,
        key: Signer,
        names: &[SubjectName],
        usage: Usage,
        validity: Range<SystemTime>,
    ) -> Result<CertifiedKey, Error> {
        let subject =
            Subject { names: names.to_vec(), usages: vec![usage], claims: Claims::default() };
        let certificate = self.certify(&PublicKey::of(key.public_key())?, &subject, validity)?;
        CertifiedKey::new(format!("local CA ({})", key.algorithm()), vec![certificate], key)
    }

    /// Signs a certificate for a server or a client.
    pub fn certify(
        &self,
        key: &PublicKey,
        subject: &Subject,
        validity: Range<SystemTime>,
    ) -> Result<Certificate, Error> {
        self.certify_node(None, key, subject, validity)
    }

    /// As [`Self::certify`], with a serial that starts with `node_id`.
    pub fn certify_node(
        &self,
        node_id: Option<NodeId>,
        key: &PublicKey,
        Subject { names, usages, claims }: &Subject,
        validity: Range<SystemTime>,
    ) -> Result<Certificate, Error> {
        let subject = name_for(names)?;
        let names = names.iter().map(SubjectName::encode).collect::<Result<_, _>>()?;
        let usages = Usage::BOTH.into_iter().filter(|one| usages.contains(one)).map(Usage::oid);
        let constraints = BasicConstraints { ca: false, path_len_constraint: None };
        let mut extensions = vec![
            (true, &constraints).to_extension(&subject, &[])?,
            (true, &KeyUsage(KeyUsages::DigitalSignature.into())).to_extension(&subject, &[])?,
            (false, &ExtendedKeyUsage(usages.collect())).to_extension(&subject, &[])?,
            (false, &SubjectAltName(names)).to_extension(&subject, &[])?,
        ];
        if let Some(attributes) = claims.encode()? {
            extensions.push((false, &attributes).to_extension(&subject, &[])?);
        }
        let (issuer, issuer_key_id) =
            (self.certificate().subject().clone(), self.certificate().key_id());
        let profile = Profile { issuer, issuer_key_id, subject, extensions };
        sign(profile, node_id, validity, key, self.0.key())
    }
}

pub fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| qshield_crypto::Error::Failed)?;
    Ok(bytes)
}

/// Peers go by the alternative names. This one is for people, where it fits.
pub(super) fn name_for(names: &[SubjectName]) -> Result<Name, Error> {
    let first = names.first().map(ToString::to_string);
    name(first.as_deref().filter(|name| name.len() <= MAX_COMMON_NAME).unwrap_or("qshield"))
}

/// Built from parts, so that a comma or a plus in the text stays text.
pub(super) fn name(common_name: &str) -> Result<Name, Error> {
    let value = Any::new(Tag::Utf8String, common_name.as_bytes())?;
    let part = RelativeDistinguishedName::try_from(vec![AttributeTypeAndValue {
        oid: COMMON_NAME,
        value,
    }])?;
    Ok(Name::hazmat_from_rdn_sequence(RdnSequence::from(vec![part])))
}

fn sign(
    profile: Profile,
    node_id: Option<NodeId>,
    validity: Range<SystemTime>,
    subject_key: &PublicKey,
    issuer_key: &Signer,
) -> Result<Certificate, Error> {
    let serial = match node_id {
        Some(node_id) => node_id.serial(random()?),
        None => {
            let mut serial = random::<16>()?;
            // Positive and of one length, with 126 random bits.
            serial[0] = serial[0] & 0x3f | 0x40;
            serial.to_vec()
        }
    };
    let validity = Validity::new(validity.start.try_into()?, validity.end.try_into()?);
    let issuer = Issuer::of(issuer_key)?;

    let serial = SerialNumber::new(&serial)?;
    let mut builder = CertificateBuilder::new(profile, serial, validity, subject_key.0.clone())?;
    let signature = issuer_key.sign(&builder.finalize(&issuer)?)?;
    let certificate = builder.assemble(BitString::from_bytes(&signature)?, &issuer)?;
    Ok(Certificate::from_der(certificate.to_der()?.into())?)
}

struct Profile {
    issuer: Name,
    /// As its own certificate has it, since another CA may work it out in another way.
    issuer_key_id: Option<SubjectKeyIdentifier>,
    subject: Name,
    extensions: Vec<Extension>,
}

impl Profile {
    fn of_ca(issuer: Name, subject: Name, depth: u8) -> Result<Self, Error> {
        Ok(Self {
            extensions: ca_extensions(&subject, depth)?,
            issuer_key_id: None,
            issuer,
            subject,
        })
    }
}

pub(super) fn ca_extensions(subject: &Name, depth: u8) -> Result<Vec<Extension>, Error> {
    let constraints = BasicConstraints { ca: true, path_len_constraint: Some(depth) };
    let usage = KeyUsage(KeyUsages::KeyCertSign | KeyUsages::CRLSign);
    Ok(vec![
        (true, &constraints).to_extension(subject, &[])?,
        (true, &usage).to_extension(subject, &[])?,
    ])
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
        let issuer_key_id = self.issuer_key_id.clone().map_or_else(|| issuer_key.try_into(), Ok)?;
        let authority =
            AuthorityKeyIdentifier { key_identifier: Some(issuer_key_id.0), ..Default::default() };
        let key_ids = [
            SubjectKeyIdentifier::try_from(subject_key)?.to_extension(&self.subject, &[])?,
            authority.to_extension(&self.subject, &[])?,
        ];
        Ok([&self.extensions[..], &key_ids].concat())
    }
}

/// Describes the signing key to the certificate builder.
#[derive(Clone)]
pub(super) struct Issuer {
    key: PublicKey,
    signature: AlgorithmIdentifier,
}

impl Issuer {
    pub(super) fn of(key: &Signer) -> Result<Self, Error> {
        Ok(Self { key: PublicKey::of(key.public_key())?, signature: signature_identifier(key)? })
    }
}

impl signature::Keypair for Issuer {
    type VerifyingKey = Self;

    fn verifying_key(&self) -> Self {
        self.clone()
    }
}

impl spki::EncodePublicKey for Issuer {
    fn to_public_key_der(&self) -> spki::Result<Document> {
        Ok(Document::encode_msg(&self.key.0)?)
    }
}

impl DynSignatureAlgorithmIdentifier for Issuer {
    fn signature_algorithm_identifier(&self) -> spki::Result<AlgorithmIdentifier> {
        Ok(self.signature.clone())
    }
}
