//! `token fetch` and `token rotate`: a gateway's bearer tokens.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use qshield_net::address::UpstreamAddress;
use qshield_proxy::settings::{self, CertificateFiles, ClientTls, Revocation};
use qshield_proxy::token::{Fetch, Keys, Login};
use qshield_tls::{PolicySource, ServerName};
use serde_json::json;

use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum BearerCommand {
    /// Prove a certificate to a gateway, and print the bearer token that it gives
    Fetch(Box<FetchFlags>),
    /// Make a gateway's file of token keys, or move it on by one key
    Rotate {
        #[arg(value_name = "FILE")]
        file: PathBuf,
        /// Replace every key, which ends every token at once
        #[arg(long)]
        drop_old: bool,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Args)]
pub(crate) struct FetchFlags {
    /// The gateway, as https://HOST[:PORT] or HOST:PORT
    #[arg(value_name = "URL", value_parser = gateway)]
    gateway: UpstreamAddress,
    /// The client's certificate chain
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// Its key, unless the same file holds it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The passphrase of an encrypted key, on the first line of this file
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// How to prove the certificate
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    login: LoginFlag,
    /// Trust only the CAs in this file [default: the local CA in the home]
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
    /// Trust the operating system's CAs instead
    #[arg(long, conflicts_with = "ca")]
    system_roots: bool,
    /// Refuse a gateway that these CRLs list
    #[arg(long, value_name = "FILE|URL", requires = "ca")]
    crl: Vec<settings::CrlSource>,
    /// The name to ask for and to expect in the gateway's certificate [default: the URL's host]
    #[arg(long, value_name = "NAME", value_parser = settings::server_name)]
    server_name: Option<ServerName<'static>>,
    /// One from `qshield policy list`, or a policy file [default: hybrid]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PolicySource>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum LoginFlag {
    /// Sign a challenge that is bound to the connection
    #[default]
    Challenge,
    /// Show it in the TLS handshake
    MutualTls,
}

impl BearerCommand {
    pub(super) fn execute(self, home: Option<&Path>) -> Result<()> {
        match self {
            Self::Fetch(flags) => flags.execute(home),
            Self::Rotate { file, drop_old, output } => {
                let done = match (Keys::rotate(&file, drop_old)?, drop_old) {
                    (false, _) => "created",
                    (true, false) => "rotated",
                    (true, true) => "replaced",
                };
                output.print_fields(json!({ "keys": file.display().to_string(), "result": done }))
            }
        }
    }
}

impl FetchFlags {
    fn execute(self, home: Option<&Path>) -> Result<()> {
        let Self { gateway, cert, key, ca, system_roots, crl, server_name, policy, .. } = self;
        let revocation = Revocation { crl, ..Revocation::default() };
        let fetch = Fetch {
            gateway,
            tls: ClientTls {
                policy,
                server_name,
                ca,
                system_roots,
                revocation,
                ..ClientTls::default()
            },
            identity: CertificateFiles {
                key: key.unwrap_or_else(|| cert.clone()),
                chain: cert,
                passphrase_file: self.passphrase_file,
            },
            login: match self.login {
                LoginFlag::Challenge => Login::Challenge,
                LoginFlag::MutualTls => Login::MutualTls,
            },
        };
        let (granted, warnings) = fetch.run(home)?;
        for warning in warnings {
            eprintln!("warning: {warning}");
        }
        self.output.print([[granted.access_token.clone()]], serde_json::to_value(&granted)?)
    }
}

/// The path plays no part, so the address of any of the service's resources will do.
fn gateway(text: &str) -> Result<UpstreamAddress, String> {
    match text.split_once("://") {
        None => text.parse(),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => {
            let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
            let has_port = authority.rsplit(']').next().is_some_and(|end| end.contains(':'));
            if has_port { authority.parse() } else { format!("{authority}:443").parse() }
        }
        Some(_) => Err("a token is fetched over https".to_owned()),
    }
}
