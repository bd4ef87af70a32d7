use std::path::PathBuf;

use clap::Args;
use qshield_crypto::Algorithm;
use qshield_net::address::ListenAddress;
use qshield_proxy::settings::{Acme, Url};

#[derive(Args)]
#[command(next_help_heading = "ACME")]
pub(crate) struct AcmeFlags {
    /// Get and renew a certificate for each --name from this directory, which agrees to its CA's terms
    #[arg(long, value_name = "URL", value_parser = Acme::directory)]
    acme: Option<Url>,
    /// Answer HTTP-01 at this address, which port 80 must reach [default: TLS-ALPN-01, on --listen]
    #[arg(long, value_name = "ADDR")]
    acme_http: Option<ListenAddress>,
    /// A contact for a new account
    #[arg(long, value_name = "ADDRESS", value_parser = Acme::email)]
    acme_email: Option<String>,
    /// The CAs to trust for the directory's HTTPS [default: the operating system's]
    #[arg(long, value_name = "FILE")]
    acme_ca: Vec<PathBuf>,
    /// The key ID for external account binding
    #[arg(long, value_name = "ID")]
    acme_eab_kid: Option<String>,
    /// Its HMAC key, in base64
    #[arg(long, value_name = "FILE")]
    acme_eab_key_file: Option<PathBuf>,
    /// The algorithm of each new key [default: ECDSA-P256, or ML-DSA if the policy forbids that]
    #[arg(long, value_name = "A", value_parser = qshield_pki::algorithm_for_new_key)]
    acme_algorithm: Option<&'static Algorithm>,
}

impl From<AcmeFlags> for Acme {
    fn from(flags: AcmeFlags) -> Self {
        Self {
            directory: flags.acme,
            ca: flags.acme_ca,
            email: flags.acme_email,
            eab_kid: flags.acme_eab_kid,
            eab_key_file: flags.acme_eab_key_file,
            http: flags.acme_http,
            algorithm: flags.acme_algorithm,
        }
    }
}
