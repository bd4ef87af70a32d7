//! Certificate and key files, PEM or DER.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use qshield_crypto::SigningKey;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::pem::{self, LineEnding};
use zeroize::Zeroizing;

use crate::{Certificate, Error};

/// Twenty times a system's whole CA bundle.
const MAX_FILE_BYTES: u64 = 4 << 20;
const PEM_BEGIN: &str = "-----BEGIN ";

pub(crate) fn read_certificates(path: &Path) -> Result<Vec<Certificate>, Error> {
    parse_certificates(&read(path)?).map_err(|problem| Error::file(path, problem))
}

pub(crate) fn read_key(path: &Path) -> Result<SigningKey, Error> {
    parse_key(&read(path)?).map_err(|problem| Error::file(path, problem))
}

fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, Error> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(64 << 10));
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::file(path, format_args!("can't read it: {error}")))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::file(path, "larger than 4 MiB, the limit for certificates and keys"));
    }
    if bytes.is_empty() {
        return Err(Error::file(path, "the file is empty"));
    }
    Ok(bytes)
}

fn parse_certificates(bytes: &[u8]) -> Result<Vec<Certificate>, String> {
    let blocks = pem_blocks(bytes);
    if blocks.is_empty() {
        return Certificate::from_der(bytes.to_vec().into()).map(|only| vec![only]).map_err(|_| {
            "not a certificate in PEM (saved as ASCII or UTF-8) or DER; convert PKCS#12 with \
             `openssl pkcs12 -noenc`, and PKCS#7 with `openssl pkcs7 -print_certs`"
                .to_owned()
        });
    }
    let certificates = blocks
        .iter()
        .filter(|block| label(block) == "CERTIFICATE")
        .zip(1..)
        .map(|(block, number)| {
            let der = CertificateDer::from_pem_slice(block.as_bytes()).map_err(|_| {
                format!("certificate {number} is damaged or cut short; copy it again")
            })?;
            Certificate::from_der(der)
                .map_err(|error| format!("can't parse certificate {number}: {error}"))
        })
        .collect::<Result<Vec<_>, _>>()?;
    if certificates.is_empty() {
        return Err("no `BEGIN CERTIFICATE` block in it; is it a key or a request?".to_owned());
    }
    Ok(certificates)
}

fn parse_key(bytes: &[u8]) -> Result<SigningKey, String> {
    let blocks = pem_blocks(bytes);
    if blocks.is_empty() {
        return SigningKey::from_der(bytes)
            .map_err(|error| format!("not PEM (saved as ASCII or UTF-8), and as DER {error}"));
    }
    let keys: Vec<_> =
        blocks.iter().filter(|block| label(block).ends_with("PRIVATE KEY")).collect();
    match keys[..] {
        [] => Err("no private key in it; name the key's file with `--key` or `key`".to_owned()),
        [key] if label(key).starts_with("ENCRYPTED") || key.contains("Proc-Type:") => {
            Err("the key is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`".to_owned())
        }
        [key] => {
            let der = PrivateKeyDer::from_pem_slice(key.as_bytes()).map(Zeroizing::new).map_err(
                |_| "the private key is damaged, or isn't PKCS#8, SEC1 or PKCS#1".to_owned(),
            )?;
            SigningKey::from_der(der.secret_der()).map_err(|error| error.to_string())
        }
        _ => Err(format!("{} private keys in it; keep one to a file", keys.len())),
    }
}

/// Cuts text at each BEGIN line and drops indentation. The PEM parser would pass over a block
/// that is indented or glued to the last one, and a chain would silently lose a link.
fn pem_blocks(bytes: &[u8]) -> Vec<Zeroizing<String>> {
    let text = Zeroizing::new(String::from_utf8_lossy(bytes).into_owned());
    text.split(PEM_BEGIN)
        .skip(1)
        .map(|block| {
            let lines = block.split(['\r', '\n']).flat_map(|line| [line.trim(), "\n"]);
            let mut tidy = String::with_capacity(PEM_BEGIN.len() + block.len() + 1);
            tidy.extend([PEM_BEGIN].into_iter().chain(lines));
            Zeroizing::new(tidy)
        })
        .collect()
}

fn label(block: &str) -> &str {
    block[PEM_BEGIN.len()..].split(['-', '\n']).next().unwrap_or_default()
}

pub(crate) fn to_pem(label: &str, der: &[u8]) -> Result<String, Error> {
    pem::encode_string(label, LineEnding::LF, der).map_err(|e| Error::Encoding(e.to_string()))
}

/// Writes a file that only its owner can read: whole or not at all, and never over another.
pub(crate) fn write_secret(path: &Path, text: &str) -> Result<(), Error> {
    write(path, text, 0o600, |file| file.persist_noclobber(path))
}

/// Writes or replaces a world-readable file, whole or not at all.
pub(crate) fn write_public(path: &Path, text: &str) -> Result<(), Error> {
    write(path, text, 0o644, |file| file.persist(path))
}

fn write(
    path: &Path,
    text: &str,
    mode: u32,
    persist: impl FnOnce(tempfile::NamedTempFile) -> Result<File, tempfile::PersistError>,
) -> Result<(), Error> {
    let folder = path.parent().unwrap_or(Path::new("."));
    tempfile::NamedTempFile::new_in(folder)
        .and_then(|mut file| {
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
            file.as_file().sync_all()?;
            persist(file)?;
            File::open(folder)?.sync_all()
        })
        .map_err(|error| Error::file(path, format_args!("can't write it: {error}")))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use qshield_crypto::algorithm;

    use super::*;
    use crate::Authority;

    fn key_and_certificate() -> String {
        let now = SystemTime::now();
        let root =
            Authority::root(&algorithm::ECDSA_P256, "Test", now..now + Duration::from_secs(9));
        root.unwrap().credential().to_pem().unwrap().to_string()
    }

    #[test]
    fn pem_reads_as_people_save_it() {
        let clean = key_and_certificate().repeat(2);
        let expected = parse_certificates(clean.as_bytes()).unwrap();
        for text in [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace('\n', " \n\n    "),
            clean.replace("-----\n-----", "----------"),
            format!("\u{feff}{clean}"),
            format!("Bag Attributes\n    friendlyName: é\n{clean}trailer"),
        ] {
            let read = parse_certificates(text.as_bytes()).unwrap();
            assert!(read.iter().map(Certificate::der).eq(expected.iter().map(Certificate::der)));
            assert_eq!(
                parse_key(text.as_bytes()).unwrap_err(),
                "2 private keys in it; keep one to a file"
            );
        }
    }

    #[test]
    fn unusable_files_name_the_cause() {
        let pem = key_and_certificate();
        let encrypted = pem.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
        assert!(parse_key(encrypted.as_bytes()).unwrap_err().contains("encrypted"));
        let cut = &pem.as_bytes()[..pem.len() - 40];
        assert!(parse_certificates(cut).unwrap_err().contains("certificate 1 is damaged"));
        let endless = read_certificates(Path::new("/dev/zero")).unwrap_err();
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
            for problem in [parse_key(&bytes).err(), parse_certificates(&bytes).err()] {
                let problem = problem.unwrap_or_default();
                prop_assert!(pem.lines().filter(|line| line.len() == 64).all(|line| !problem.contains(line)));
            }
        }
    }
}
