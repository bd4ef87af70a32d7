//! The command line of `qshield ca`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use qshield_crypto::Algorithm;
use qshield_pki::algorithm_for_new_key as signature;
use qshield_pki::{Label, Pkcs11Uri, Reason, Serial, SubjectName, Usage};

use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum CaCommand {
    /// Make a root and an issuing CA; peers trust DIR/root.crt
    Init(Init),
    /// Make a key and a certificate for a server or a client
    Issue(Issue),
    /// Sign a request (CSR), taking its key and at most its names
    Sign(Sign),
    /// Revoke certificates, and publish DIR/crl.pem
    Revoke(Revoke),
    /// Publish DIR/crl.pem afresh; run it daily
    Crl(Publish),
    /// List all that the CA has issued
    List(Common),
    /// Start a new issuing CA; what the old ones signed stays good
    Roll(Roll),
    /// Replace a certificate in place with a later one for the same key
    Renew(Renew),
    /// Take the chain that another CA signed for the request of `init --csr` or `roll`
    Import(Import),
    /// Serve ACME, so that hosts get their own certificates
    #[cfg(target_os = "linux")]
    #[command(subcommand)]
    Acme(super::acme::AcmeCommand),
}

#[derive(Args)]
pub(crate) struct Common {
    /// The CA's folder
    #[arg(long, value_name = "DIR")]
    pub(super) dir: PathBuf,
    /// The issuing CA's passphrase, on the first line of this file. A new one's key is encrypted with it
    #[arg(long, value_name = "FILE")]
    pub(super) issuing_passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct Init {
    #[command(flatten)]
    pub(super) common: Common,
    /// The root's algorithm
    #[arg(long, value_name = "A", default_value = "SLH-DSA-SHA2-128s", value_parser = signature)]
    pub(super) root_algorithm: &'static Algorithm,
    /// The issuing CA's algorithm
    #[arg(long, value_name = "A", default_value = "ML-DSA-65", value_parser = signature)]
    pub(super) algorithm: &'static Algorithm,
    /// The start of the CAs' names [default: qshield and a random tag]
    #[arg(long, value_name = "TEXT", value_parser = ca_name)]
    pub(super) name: Option<String>,
    /// The root's lifetime
    #[arg(long, value_name = "TIME", default_value = "20y", value_parser = lifetime)]
    pub(super) root_valid: Duration,
    /// The issuing CA's lifetime
    #[arg(long, value_name = "TIME", default_value = "3y", value_parser = lifetime)]
    pub(super) valid: Duration,
    /// Encrypt the root's key with the first line of this file
    #[arg(long, value_name = "FILE")]
    pub(super) passphrase_file: Option<PathBuf>,
    /// Encrypt the root's key with a passphrase typed at the terminal
    #[arg(long, conflicts_with = "passphrase_file")]
    pub(super) ask_passphrase: bool,
    /// Keep the root's key on a PKCS#11 token. It is generated there unless it exists
    #[arg(long, value_name = "URI", conflicts_with_all = ["passphrase_file", "ask_passphrase"])]
    pub(super) root_key: Option<Pkcs11Uri>,
    /// The same for the issuing CA's key
    #[arg(long, value_name = "URI", conflicts_with = "issuing_passphrase_file")]
    pub(super) key: Option<Pkcs11Uri>,
    /// Make no root, and write a request for another CA to sign, as an intermediate under its root
    #[arg(long, conflicts_with_all = ["root_algorithm", "root_valid", "valid", "root_key", "passphrase_file", "ask_passphrase"])]
    pub(super) csr: bool,
}

#[derive(Args)]
pub(crate) struct Renew {
    #[command(flatten)]
    pub(super) common: Common,
    /// A chain that this CA issued
    #[arg(value_name = "FILE")]
    pub(super) file: PathBuf,
    /// The new lifetime [default: as before]
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    pub(super) valid: Option<Duration>,
    /// Do nothing unless it expires within this time
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    pub(super) within: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Import {
    #[command(flatten)]
    pub(super) common: Common,
    /// The signed certificate, those above it and the root, in any order
    #[arg(value_name = "FILE", required = true)]
    pub(super) files: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Issue {
    /// A DNS name, an IP address or a URI such as spiffe://example/api; repeat it for more
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',')]
    pub(super) name: Vec<SubjectName>,
    /// The new key's algorithm [default: the issuing CA's]
    #[arg(long, value_name = "A", value_parser = signature)]
    pub(super) algorithm: Option<&'static Algorithm>,
    /// Keep the key on a PKCS#11 token, and write no PREFIX.key. It is generated there unless it exists
    #[arg(long, value_name = "URI")]
    pub(super) key: Option<Pkcs11Uri>,
    #[command(flatten)]
    pub(super) grant: Grant,
}

#[derive(Args)]
pub(crate) struct Sign {
    /// The request, PEM or DER
    #[arg(value_name = "CSR")]
    pub(super) request: PathBuf,
    /// The names to certify, in place of those that the request asks for
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) name: Vec<SubjectName>,
    #[command(flatten)]
    pub(super) grant: Grant,
}

#[derive(Args)]
pub(super) struct Grant {
    #[command(flatten)]
    pub(super) common: Common,
    /// Writes the chain to PREFIX.crt, and a new key to PREFIX.key
    #[arg(long, value_name = "PREFIX", value_parser = prefix)]
    pub(super) out: PathBuf,
    /// The tenant that its holder belongs to
    #[arg(long, value_name = "NAME")]
    pub(super) tenant: Option<Label>,
    /// A role that its holder has; repeat it for more
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub(super) role: Vec<Label>,
    /// The end of a connection that it is for. A server's certificate can serve under its names
    #[arg(long, value_name = "server|client|both", value_delimiter = ',', required = true, value_parser = usages)]
    pub(super) usage: Vec<&'static [Usage]>,
    /// Its lifetime
    #[arg(long, value_name = "TIME", default_value = "90d", value_parser = lifetime)]
    pub(super) valid: Duration,
}

#[derive(Args)]
pub(crate) struct Revoke {
    #[command(flatten)]
    pub(super) common: Common,
    #[command(flatten)]
    pub(super) which: Which,
    /// Such as key-compromise, superseded or privilege-withdrawn
    #[arg(long)]
    pub(super) reason: Option<Reason>,
    #[command(flatten)]
    pub(super) root: RootKeyFlags,
}

#[derive(Args)]
#[group(required = true)]
pub(super) struct Which {
    /// The certificate with this serial number; an issuing CA's takes the root's key
    #[arg(long, value_name = "HEX")]
    pub(super) serial: Vec<Serial>,
    /// The first certificate in this file
    #[arg(long, value_name = "FILE")]
    pub(super) cert: Vec<PathBuf>,
    /// Every certificate with this name
    #[arg(long, value_name = "NAME")]
    pub(super) name: Vec<SubjectName>,
}

#[derive(Args)]
pub(crate) struct Publish {
    #[command(flatten)]
    pub(super) common: Common,
    /// Time until the CRLs are stale [default: as last time, at first 7d]
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    pub(super) valid: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Roll {
    #[command(flatten)]
    pub(super) common: Common,
    /// The new issuing CA's algorithm [default: the last one's]
    #[arg(long, value_name = "A", value_parser = signature)]
    pub(super) algorithm: Option<&'static Algorithm>,
    /// Its lifetime
    #[arg(long, value_name = "TIME", default_value = "3y", value_parser = lifetime)]
    pub(super) valid: Duration,
    /// Keep its key at this URI on a PKCS#11 token [default: as the last one's is kept]
    #[arg(long, value_name = "URI")]
    pub(super) key: Option<Pkcs11Uri>,
    #[command(flatten)]
    pub(super) root: RootKeyFlags,
}

#[derive(Args)]
pub(super) struct RootKeyFlags {
    /// The root's key [default: DIR/root.key]
    #[arg(long, value_name = "FILE|URI")]
    pub(super) root_key: Option<PathBuf>,
    /// Its passphrase, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    pub(super) passphrase_file: Option<PathBuf>,
}

pub(super) fn usages(text: &str) -> Result<&'static [Usage], String> {
    Ok(match (!text.eq_ignore_ascii_case("both")).then(|| text.parse()).transpose()? {
        Some(Usage::Server) => &[Usage::Server],
        Some(Usage::Client) => &[Usage::Client],
        None => &Usage::BOTH,
    })
}

fn prefix(text: &str) -> Result<PathBuf, &'static str> {
    match text.rsplit(std::path::is_separator).next() {
        Some("" | "." | "..") => {
            Err("that is a folder; add the start of the files' name, as in certs/api")
        }
        _ => Ok(text.into()),
    }
}

pub(super) fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text).ok();
    parsed
        .filter(|time| qshield_pki::ca::LIFETIMES.contains(time))
        .ok_or("write a time from 1s to 100y with its unit, such as 12h, 90d or 3y")
}

fn ca_name(text: &str) -> Result<String, &'static str> {
    let fits = (1..=40).contains(&text.chars().count()) && !text.contains(char::is_control);
    fits.then(|| text.to_owned()).ok_or("give 1 to 40 characters on one line")
}
