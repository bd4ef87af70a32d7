//! Writing certificate signing requests, for another CA to sign.

use x509_cert::builder::Builder;
use x509_cert::der::Encode;
use x509_cert::der::asn1::BitString;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::request::RequestBuilder;

use super::authority::{Issuer, ca_extensions, name, name_for};
use crate::x509::{pem, request};
use crate::{Error, Request, Signer, SubjectName};

impl Request {
    /// For a server or a client, as PEM.
    pub fn sign(key: &Signer, names: &[SubjectName]) -> Result<String, Error> {
        let mut builder = RequestBuilder::new(name_for(names)?)?;
        let names = names.iter().map(SubjectName::encode).collect::<Result<_, _>>()?;
        builder.add_extension((false, &SubjectAltName(names)))?;
        finish(builder, key)
    }

    /// For a CA that signs no other CA, as PEM.
    pub fn sign_for_ca(key: &Signer, common_name: &str) -> Result<String, Error> {
        let subject = name(common_name)?;
        let mut builder = RequestBuilder::new(subject.clone())?;
        for extension in ca_extensions(&subject, 0)? {
            builder.add_extension(extension)?;
        }
        finish(builder, key)
    }
}

fn finish(mut builder: RequestBuilder, key: &Signer) -> Result<String, Error> {
    let signer = Issuer::of(key)?;
    let signature = key.sign(&builder.finalize(&signer)?)?;
    let signed = builder.assemble(BitString::from_bytes(&signature)?, &signer)?;
    pem::encode(request::LABELS[0], &signed.to_der()?)
}
