//! The keys about ACME.

use std::path::PathBuf;

use qshield_base::toml_file::Table;

use super::{Result, listen_address, paths};
use crate::config::acme::Acme;

/// What is left out comes from `inherited`. A route with its own `cert` has no ACME unless it says so.
pub(super) fn read(table: &mut Table<'_>, inherited: Acme, has_own_cert: bool) -> Result<Acme> {
    let directory = table.one("acme", Acme::directory)?;
    let inherited = if has_own_cert && directory.is_none() { Acme::default() } else { inherited };
    let key_file = table.one("acme_eab_key_file", str::parse::<PathBuf>)?;
    Ok(Acme {
        directory: directory.or(inherited.directory),
        ca: paths(table, "acme_ca")?.unwrap_or(inherited.ca),
        email: table.one("acme_email", Acme::email)?.or(inherited.email),
        eab_kid: table.one("acme_eab_kid", str::parse)?.or(inherited.eab_kid),
        eab_key_file: key_file.map(|path| table.resolve(&path)).or(inherited.eab_key_file),
        http: listen_address(table, "acme_http")?.or(inherited.http),
        algorithm: table
            .one("acme_algorithm", qshield_pki::algorithm_for_new_key)?
            .or(inherited.algorithm),
    })
}
