//! A CA that is an intermediate under another's root: writing its request, and taking the chain back.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use qshield_base::files;

use super::hierarchy::{ISSUER_INFIX, NewKey, begin_folder, claim_folder};
use super::records::files_in;
use super::{
    Ca, FORMAT, ISSUING, IssuerPlan, Plan, ROOT_CERTIFICATE, SUBORDINATE, UNFINISHED,
    first_certificate,
};
use crate::{Certificate, Error, IssuerChain, PassphraseSource, Request};

impl Ca {
    /// Makes a CA with no root of its own. Gives the file with its request.
    pub fn init_subordinate(
        folder: &Path,
        plan: &Plan,
        passphrase: &PassphraseSource,
    ) -> Result<PathBuf, Error> {
        let _lock = claim_folder(folder)?;
        let key = plan.first_key(passphrase)?;
        begin_folder(folder)?;
        files::write_public(&folder.join(SUBORDINATE), &plan.name()?)?;
        let request = write_request(folder, &key, 1)?;
        files::remove(&folder.join(UNFINISHED))?;
        Ok(request)
    }

    /// Makes the next issuing CA's key. Gives the file with its request.
    pub fn request_next(&self, plan: &IssuerPlan) -> Result<PathBuf, Error> {
        let (key, number) = self.next_key(plan)?;
        write_request(&self.folder, &key, number)
    }

    /// Takes the certificate for a request, or a renewed one for a key in use, with its chain and root.
    pub fn import(
        folder: &Path,
        given: &[Certificate],
        passphrase: PassphraseSource,
        now: SystemTime,
    ) -> Result<Self, Error> {
        let at_fault = |why: &str| Error::file(folder, why);
        if !folder.join(SUBORDINATE).exists() || folder.join(UNFINISHED).exists() {
            return Err(at_fault(
                "no CA here has asked for a certificate; make one with `qshield ca init --csr`",
            ));
        }
        let _lock = files::lock(folder)?;
        files::check_format(folder, FORMAT)?;
        let root_path = folder.join(ROOT_CERTIFICATE);
        let known_root = root_path.exists().then(|| first_certificate(&root_path)).transpose()?;
        let given = Vec::from_iter(given.iter().chain(&known_root).cloned());
        for request in files_in::<u32>(&folder.join(ISSUING), "csr")?.into_values().rev() {
            let Some(chain) = IssuerChain::find(&given, &Request::load(&request)?.key, now) else {
                continue;
            };
            let (chain, path) =
                (chain.map_err(|why| at_fault(&why))?, request.with_extension("crt"));
            let own = &chain.certificates[0];
            if !own.may_sign_crls() {
                return Err(at_fault(
                    "the certificate's key usage lacks cRLSign, so nothing could be revoked; have it signed again",
                ));
            } else if known_root.is_some_and(|known| known.issuer_id() != chain.root.issuer_id()) {
                return Err(at_fault(
                    "the chain leads to another root than root.crt; make a CA in a new folder for that one",
                ));
            } else if path.exists() && first_certificate(&path)?.issuer_id() != own.issuer_id() {
                return Err(at_fault(
                    "this key has signed under another name; have the name kept, or run `qshield ca roll` for a new key",
                ));
            }
            files::write_public(&root_path, &chain.root.to_pem()?)?;
            let pem = chain
                .certificates
                .iter()
                .map(Certificate::to_pem)
                .collect::<Result<String, _>>()?;
            let ca = Self { folder: folder.to_owned(), root: chain.root, now, passphrase, _lock };
            ca.change_crls(|| Ok(files::write_public(&path, &pem)?))?;
            return Ok(ca);
        }
        Err(at_fault(
            "none of those certificates is for a request of this CA's; give the one that was signed for issuing/N.csr",
        ))
    }
}

fn write_request(folder: &Path, key: &NewKey, number: u32) -> Result<PathBuf, Error> {
    let name = files::read_text(&folder.join(SUBORDINATE), 1 << 20)?;
    let request =
        Request::sign_for_ca(&key.signer, &format!("{}{ISSUER_INFIX}{number}", name.trim()))?;
    let path = folder.join(ISSUING).join(format!("{number}.csr"));
    files::write_secret(&path.with_extension("key"), &key.text)?;
    files::write_new(&path, &request)?;
    Ok(path)
}
