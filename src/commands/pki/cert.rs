use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use qshield_pki::{
    Certificate, CrlFile, Examination, Expectations, Request, Signer, SubjectName, Usage,
};
use qshield_tls::{PolicySource, ServerName};
use serde_json::json;

use super::describe;
use crate::support::key_file::Unlock;
use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum CertCommand {
    /// Check a certificate or chain against a CA, and say why it fails
    Verify(Box<Verify>),
    /// Print a signing request (CSR) for a key, for any CA to sign
    Request(MakeRequest),
}

#[derive(Args)]
pub(crate) struct MakeRequest {
    /// The key's file, or a pkcs11: URI
    #[arg(long, value_name = "FILE|URI")]
    key: PathBuf,
    /// A DNS name, an IP address or a URI; repeat it for more
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',')]
    name: Vec<SubjectName>,
    #[command(flatten)]
    unlock: Unlock,
}

#[derive(Args)]
pub(crate) struct Verify {
    /// A certificate, with any intermediates
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// The CAs to trust
    #[arg(long, value_name = "FILE", required = true)]
    ca: Vec<PathBuf>,
    /// The time to verify at, in RFC 3339, such as 2030-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    at: Option<SystemTime>,
    /// Require a fresh CRL from each CA in the chain, and check it
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// Require that it may be used at this end of a connection
    #[arg(long, value_name = "server|client")]
    usage: Option<Usage>,
    /// Require that it is for this DNS name or IP address, and unless told otherwise for a server
    #[arg(long, value_name = "NAME", value_parser = qshield_tls::server_name)]
    name: Option<ServerName<'static>>,
    /// Require that this policy permits every algorithm in the chain
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PolicySource>,
    #[command(flatten)]
    output: Output,
}

impl CertCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::Verify(verify) => verify.execute(),
            Self::Request(MakeRequest { key, name, unlock }) => {
                let request = Request::sign(&Signer::load(&key, &unlock.source())?, &name)?;
                Ok(std::io::stdout().write_all(request.as_bytes())?)
            }
        }
    }
}

impl Verify {
    fn execute(self) -> Result<()> {
        let Self { file, ca, at, crl, usage, name, policy, output } = self;
        let given = Certificate::load_all(&file)?;
        let roots = ca
            .iter()
            .map(|path| Certificate::load_all(path))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let known = [&roots[..], &given].concat();
        let crls = crl
            .iter()
            .map(|path| CrlFile::load(path)?.verify(&known))
            .collect::<Result<Vec<_>, _>>()?;
        let at = at.unwrap_or_else(SystemTime::now);

        // A name is asked for in order to serve it.
        let usage = usage.or(name.as_ref().map(|_| Usage::Server));
        let expected = Expectations { roots: Some(roots), crls: crls.concat(), usage, at };
        let mut examined = Examination::of(given, &expected);
        if let Some(name) = name.filter(|name| !examined.path[0].is_valid_for(name)) {
            examined.problems.push(format!("the certificate isn't for {}", name.to_str()));
        }
        if let Some(policy) = policy.map(|source| source.load()).transpose()? {
            let forbidden = examined.algorithms().map(|all| policy.forbidden_in(&all));
            examined.problems.extend(match forbidden {
                Ok(link) => link.map(|link| format!("policy {} forbids {link}", policy.name())),
                Err(unknown) => Some(unknown.to_string()),
            });
        }
        let unused = examined
            .others
            .iter()
            .map(|one| format!("\"{}\" isn't on the path, and wasn't checked", one.subject()));
        examined.notes.extend(unused);

        let Examination { path, problems, notes, .. } = &examined;
        output.print_fields(describe::merge([
            json!({ "chain": path.iter().map(describe::certificate).collect::<Vec<_>>() }),
            describe::chain(&examined),
            json!({ "problems": problems, "notes": notes, "at": describe::time(at), "verified": problems.is_empty() }),
        ]))?;
        match problems.first() {
            Some(problem) => bail!("{}: {problem}", file.display()),
            None => Ok(()),
        }
    }
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    let parsed = text.parse::<jiff::Timestamp>().ok().filter(|time| time.as_second() >= 0);
    parsed
        .map(SystemTime::from)
        .ok_or("write a time after 1970 with its zone, such as 2030-01-31T12:00:00Z")
}
