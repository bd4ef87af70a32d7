use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use qshield_pki::{Contents, Examination, Expectations, Rejection};
use serde_json::{Value, json};

use super::describe;
use crate::support::output::Output;
use crate::support::passphrase;

#[derive(Args)]
pub(crate) struct Inspect {
    /// PEM, DER or PKCS#12. Nothing secret in it is printed
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// A PKCS#12 file's passphrase, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Inspect {
    pub(crate) fn execute(self) -> Result<()> {
        let passphrase = passphrase::source(self.passphrase_file.as_deref());
        let (found, now) = (Contents::load(&self.file, &passphrase)?, SystemTime::now());
        let expected = Expectations { roots: None, crls: Vec::new(), usage: None, at: now };
        let mut examined = Examination::of(found.certificates, &expected);
        let chain = if examined.path.is_empty() { json!({}) } else { describe::chain(&examined) };
        let Examination { path, others, problems, notes } = &mut examined;

        let mut items: Vec<Value> = found.crls.iter().map(describe::crl).collect();
        items.extend(path.iter().chain(&*others).map(describe::certificate));
        items.extend(found.requests.iter().map(describe::request));
        items.extend(found.public_keys.iter().map(|key| describe::key("public key", key)));
        items.extend(found.private_key.iter().map(|key| describe::key("private key", key)));
        if let Some(algorithm) = found.unread_key {
            let kind = if algorithm.is_some() { "private key" } else { "encrypted private key" };
            items.push(json!({ "kind": kind, "algorithm": algorithm }));
            notes.extend(
                algorithm.map(|name| {
                    format!("the key wasn't checked; {}", Rejection::Unsupported(name))
                }),
            );
        }

        if !others.is_empty() {
            notes.push(format!(
                "{} more certificates are outside the first chain, and weren't checked",
                others.len()
            ));
        }
        if let Some((key, leaf)) = found.private_key.zip(path.first())
            && key.bytes() != leaf.public_key().bytes()
        {
            problems.push(format!("the private key isn't that of \"{}\"", leaf.subject()));
        }
        for request in &found.requests {
            problems.extend(request.verify().err().map(|why| format!("the request: {why}")));
        }
        for crl in found.crls.iter().filter(|crl| crl.next_update < now) {
            problems.push(format!("the CRL from \"{}\" is stale; publish a new one", crl.issuer()));
        }
        if !found.crls.is_empty() {
            notes.push(
                "a CRL's signature is checked by `cert verify --crl`, and not here".to_owned(),
            );
        }
        let findings = json!({ "problems": problems, "notes": notes });
        self.output.print_fields(describe::merge([json!({ "items": items }), chain, findings]))
    }
}
