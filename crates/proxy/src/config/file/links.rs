//! The keys about links in the file that `qshield run` takes.

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;

use super::{certificates, paths, policy, switch};
use crate::config::links::{Links, Qkd, kme_id};
use crate::config::settings;

/// What is left out comes from `inherited`. A `qkd` table is taken whole.
pub(crate) fn read(table: &mut Table<'_>, inherited: Links) -> Result<Links, FileError> {
    let is_on = table.one("link", switch)?;
    let qkd = table.table("qkd")?.map(qkd).transpose()?;
    let inherited_qkd = inherited.qkd.filter(|_| is_on != Some(false));
    Ok(Links { is_on: is_on.unwrap_or(inherited.is_on), qkd: qkd.or(inherited_qkd) })
}

fn qkd(mut table: Table<'_>) -> Result<Box<Qkd>, FileError> {
    let (url, mode) = (table.one("url", str::parse)?, table.one("mode", str::parse)?);
    let (ca, certificates) = (paths(&mut table, "ca")?, certificates(&mut table)?);
    let server_name = table.one("server_name", settings::server_name)?;
    let (policy, peers) = (policy(&mut table)?, table.list("peer", str::parse)?);
    let kme_id = table.one("kme_id", kme_id)?;
    table.finish()?;
    if kme_id.is_some() && server_name.is_some() {
        return Err(table.error("`kme_id` is checked in place of `server_name`; give only one"));
    }
    let missing =
        |key: &str, what: &str| table.error(format_args!("`{key}` is missing; give {what}"));
    Ok(Box::new(Qkd {
        url: url.ok_or_else(|| missing("url", "the key manager's address"))?,
        mode: mode.unwrap_or_default(),
        policy,
        server_name,
        kme_id,
        ca: ca.ok_or_else(|| missing("ca", "the file of the key manager's CA"))?,
        certificates: certificates
            .ok_or_else(|| missing("cert", "the certificate that the key manager knows us by"))?,
        peers: peers.unwrap_or_default(),
    }))
}
