//! Finding the objects in a file, which may be PEM or DER.

use std::fmt::Display;

use qshield_crypto::pem::blocks;
use x509_cert::der::pem::{self, LineEnding};

use crate::Error;

pub(crate) use qshield_crypto::pem::{PRIVATE_KEY, PUBLIC_KEY};

pub(crate) const CERTIFICATE: &str = "CERTIFICATE";
/// OpenSSL's, with the uses that it is trusted for after the certificate.
pub(crate) const TRUSTED_CERTIFICATE: &str = "TRUSTED CERTIFICATE";
pub(crate) const CERTIFICATES: [&str; 3] = [CERTIFICATE, TRUSTED_CERTIFICATE, "X509 CERTIFICATE"];
pub(crate) const CRL: &str = "X509 CRL";

/// Empty unless it is PEM.
pub(crate) fn labels(bytes: &[u8]) -> Vec<String> {
    blocks(bytes).iter().map(|block| block.label().to_owned()).collect()
}

/// Parses each block with one of these labels, or all of a DER file. There must be at least one.
pub(crate) fn decode<T, E: Display>(
    bytes: &[u8],
    labels: &[&str],
    what: &str,
    parse: impl Fn(Vec<u8>) -> Result<T, E>,
) -> Result<Vec<T>, String> {
    decode_by_label(bytes, labels, what, |_, der| parse(der))
}

/// The same, where `parse` also gets the label. A DER file has the first.
pub(crate) fn decode_by_label<T, E: Display>(
    bytes: &[u8],
    labels: &[&str],
    what: &str,
    parse: impl Fn(&str, Vec<u8>) -> Result<T, E>,
) -> Result<Vec<T>, String> {
    let blocks = blocks(bytes);
    if blocks.is_empty() {
        return parse(labels[0], bytes.to_vec()).map(|only| vec![only]).map_err(|error| {
            format!("not a {what} in PEM (saved as ASCII or UTF-8), and as DER: {error}")
        });
    }
    let wanted = blocks.iter().filter(|block| labels.contains(&block.label()));
    let parsed = wanted.zip(1..).map(|(block, number)| {
        let damaged = || format!("{what} {number} is damaged or cut short; copy it again");
        parse(block.label(), block.contents().ok_or_else(damaged)?)
            .map_err(|error| format!("can't use {what} {number}: {error}"))
    });
    match parsed.collect::<Result<Vec<_>, _>>()? {
        none if none.is_empty() => Err(format!(
            "no `BEGIN {}` block in it; it starts with `BEGIN {:.40}`",
            labels[0],
            blocks[0].label().escape_debug().to_string()
        )),
        all => Ok(all),
    }
}

pub(crate) fn encode(label: &str, der: &[u8]) -> Result<String, Error> {
    pem::encode_string(label, LineEnding::LF, der).map_err(|e| Error::Encoding(e.to_string()))
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::{Duration, SystemTime};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use qshield_crypto::algorithm;

    use crate::{Authority, Certificate};

    fn decode_key(bytes: &[u8]) -> Result<(), String> {
        crate::key::file::KeyFile::parse(bytes, &|| Err("encrypted".to_owned())).map(drop)
    }

    fn key_and_certificate() -> String {
        let now = SystemTime::now();
        let root =
            Authority::root(&algorithm::ECDSA_P256, "Test", now..now + Duration::from_secs(9));
        root.unwrap().credential().to_pem().unwrap().to_string()
    }

    #[test]
    fn pem_reads_as_people_save_it() {
        let clean = key_and_certificate().repeat(2);
        let expected = Certificate::parse_all(clean.as_bytes()).unwrap();
        for text in [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace('\n', " \n\n    "),
            clean.replace("-----\n-----", "----------"),
            format!("\u{feff}{clean}"),
            format!("Bag Attributes\n    friendlyName: é\n{clean}trailer"),
        ] {
            let read = Certificate::parse_all(text.as_bytes()).unwrap();
            assert!(read.iter().map(Certificate::der).eq(expected.iter().map(Certificate::der)));
            assert_eq!(
                decode_key(text.as_bytes()).unwrap_err(),
                "2 private keys in it; keep one to a file"
            );
        }
    }

    #[test]
    fn unusable_files_name_the_cause() {
        let pem = key_and_certificate();
        let encrypted = pem.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
        assert!(decode_key(encrypted.as_bytes()).unwrap_err().contains("encrypted"));
        let cut = &pem.as_bytes()[..pem.len() - 40];
        assert!(Certificate::parse_all(cut).unwrap_err().contains("certificate 1 is damaged"));
        let endless = Certificate::load_all(Path::new("/dev/zero")).unwrap_err();
        assert!(endless.to_string().contains("larger than 4 MiB"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn damage_never_panics_or_quotes_the_key(at: prop::sample::Index, junk: Vec<u8>) {
            let pem = key_and_certificate();
            let mut bytes = pem.clone().into_bytes();
            let at = at.index(bytes.len());
            bytes.splice(at..at, junk);
            for problem in [decode_key(&bytes).err(), Certificate::parse_all(&bytes).err()] {
                let problem = problem.unwrap_or_default();
                prop_assert!(pem.lines().filter(|line| line.len() == 64).all(|line| !problem.contains(line)));
            }
        }
    }
}
