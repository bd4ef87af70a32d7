//! About how many bytes an end sends at once in a full handshake. It errs a little high.

use qshield_crypto::Algorithm;
use qshield_pki::CertifiedKey;

/// Record and message headers, tags, extensions, a certificate request, and Finished.
const FRAMING: usize = 420;
/// For RSA, whose size isn't in the table.
const LONGEST_RSA_SIGNATURE: usize = 1024;

pub(crate) fn of_server(credential: &CertifiedKey, group: &Algorithm) -> usize {
    group.output_len().unwrap_or_default() + of_client(credential)
}

pub(crate) fn of_client(credential: &CertifiedKey) -> usize {
    let chain: usize = credential.chain().iter().map(|one| one.der().len()).sum();
    chain + credential.key().algorithm().output_len().unwrap_or(LONGEST_RSA_SIGNATURE) + FRAMING
}
