//! The commands that make a root or an issuing CA.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use qshield_pki::ca::{Ca, IssuerPlan, Plan, RootKey};
use qshield_pki::{Certificate, KeyStorage};
use serde_json::json;

use super::flags::{Common, Import, Init, Roll, RootKeyFlags};
use crate::commands::pki::describe;
use crate::support::passphrase;

impl Init {
    pub(super) fn execute(self) -> Result<()> {
        let Self { common, root_algorithm, algorithm, name, root_valid, valid, key, .. } = self;
        let root_storage = match self.root_key {
            Some(uri) => KeyStorage::Token(uri.into(), passphrase::source(None)),
            None => {
                let new = passphrase::for_new(
                    "the root's key",
                    self.passphrase_file.as_deref(),
                    self.ask_passphrase,
                );
                KeyStorage::File(new.map_err(|problem| anyhow!(problem))?)
            }
        };
        let issuer = IssuerPlan { algorithm: Some(algorithm), lifetime: valid, key };
        let plan = Plan { name, root_algorithm, root_lifetime: root_valid, root_storage, issuer };
        if self.csr {
            return common.print_request(&Ca::init_subordinate(
                &common.dir,
                &plan,
                &common.passphrase(),
            )?);
        }
        let ca = Ca::init(&common.dir, &plan, common.passphrase(), SystemTime::now())?;
        if let KeyStorage::File(passphrase) = plan.root_storage {
            eprintln!(
                "Move {} ({}) offline. Only rolling or revoking an issuing CA needs it.",
                ca.root_key_path().display(),
                if passphrase.is_some() { "encrypted" } else { "not encrypted" }
            );
        }
        common.print_hierarchy(&ca)
    }
}

impl Roll {
    pub(super) fn execute(self) -> Result<()> {
        let Self { common, algorithm, valid, key, root } = self;
        let (ca, plan) = (common.open()?, IssuerPlan { algorithm, lifetime: valid, key });
        if ca.is_subordinate() {
            return common.print_request(&ca.request_next(&plan)?);
        }
        ca.roll(&plan, &root.into())?;
        eprintln!("Give gateways the new {} before you issue again.", ca.crl_path().display());
        common.print_hierarchy(&ca)
    }
}

impl Import {
    pub(super) fn execute(self) -> Result<()> {
        let Self { common, files } = self;
        let given = files
            .iter()
            .map(|file| Certificate::load_all(file))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let ca = Ca::import(&common.dir, &given, common.passphrase(), SystemTime::now())?;
        let (root, (issuing, path)) = (ca.root().public_key(), ca.issuing_ca()?);
        if issuing.public_key().algorithm()?.is_quantum_safe()
            && !root.algorithm()?.is_quantum_safe()
        {
            eprintln!(
                "warning: the root is {root}, so these chains are classical, and policies that require post-quantum signatures refuse them"
            );
        }
        eprintln!(
            "{} issues from now on. Gateways that check CRLs need the new {}, and those of the CAs above it.",
            path.display(),
            ca.crl_path().display()
        );
        common.print_hierarchy(&ca)
    }
}

impl Common {
    fn print_request(&self, request: &Path) -> Result<()> {
        eprintln!(
            "Have this request signed as a subordinate CA, and give the result and its chain to `qshield ca import`."
        );
        self.output.print_fields(json!({ "csr": request.display().to_string() }))
    }

    fn print_hierarchy(&self, ca: &Ca) -> Result<()> {
        let (issuing, issuing_path) = ca.issuing_ca()?;
        self.output.print_fields(json!({
            "root": ca.root_path().display().to_string(),
            "root_algorithm": ca.root().public_key().to_string(),
            "root_not_after": describe::time(ca.root().not_after()),
            "issuing_ca": issuing_path.display().to_string(),
            "algorithm": issuing.public_key().to_string(),
            "not_after": describe::time(issuing.not_after()),
            "crl": ca.crl_path().display().to_string(),
        }))
    }
}

impl From<RootKeyFlags> for RootKey {
    fn from(flags: RootKeyFlags) -> Self {
        Self {
            location: flags.root_key,
            passphrase: passphrase::source(flags.passphrase_file.as_deref()),
        }
    }
}
