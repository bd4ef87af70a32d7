//! Certificates, requests, CRLs and keys, as PEM or DER; and PKCS#12 and PKCS#11 URIs.

use std::time::SystemTime;

use qshield_pki::{Contents, CrlFile, Examination, Expectations, TrustStore};

use crate::saved;

pub fn run(file: &[u8]) {
    let path = saved("file", file);
    // It opens no token.
    let _ = qshield_pki::load_key(&path);
    let Ok(found) = Contents::load(&path, &Default::default()) else { return };
    found.requests.iter().for_each(|request| drop(request.verify()));
    let crls = CrlFile::load(&path).and_then(|file| {
        let held = file.verify(&found.certificates)?;
        let known = found.certificates.last().map_or(&[][..], std::slice::from_ref);
        Ok(file.verify_download(known, &held, SystemTime::now()).unwrap_or(held))
    });
    for one in &found.certificates {
        let _ = (one.names(), one.claims(), one.signature(), one.issuer_id(), one.serial());
        let _ = (one.may_sign_handshakes(), one.may_protect_secrets(), one.subject().to_string());
    }
    let _ = TrustStore::of("file", found.certificates.clone());
    let expected = Expectations {
        roots: found.certificates.last().map(|root| vec![root.clone()]),
        crls: crls.unwrap_or_default(),
        usage: None,
        at: SystemTime::now(),
    };
    let _ = Examination::of(found.certificates, &expected).weakest_link();
}
