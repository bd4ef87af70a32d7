//! What the CA has issued and revoked.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::SystemTime;

use qshield_base::files;

use super::{Ca, ISSUED, REVOKED, first_certificate};
use crate::{Certificate, Error, Reason, Serial};

pub struct Record {
    pub certificate: Certificate,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Valid,
    Expired,
    /// Itself, or with its issuing CA.
    Revoked(SystemTime, Option<Reason>),
}

impl Ca {
    /// The issuing CAs, and then what they signed, oldest first.
    pub fn records(&self) -> Result<Vec<Record>, Error> {
        let issued = files_in::<Serial>(&self.path(ISSUED), "crt")?;
        let mut leaves =
            issued.values().map(|path| first_certificate(path)).collect::<Result<Vec<_>, _>>()?;
        leaves.sort_by_key(Certificate::not_before);
        self.with_status(
            self.issuers()?.into_iter().map(|one| one.certificate).chain(leaves).collect(),
        )
    }

    pub(super) fn with_status(&self, certificates: Vec<Certificate>) -> Result<Vec<Record>, Error> {
        let (by_root, by_issuers) = (self.revoked_issuers()?, self.revocations()?);
        let issuers: Vec<_> = self.issuers()?.into_iter().map(|one| one.certificate).collect();
        let record = |certificate: Certificate| {
            let mut above =
                issuers.iter().filter(|one| **one == certificate || certificate.names_issuer(one));
            let revoked = by_issuers
                .get(&certificate.serial())
                .or_else(|| above.find_map(|issuer| by_root.get(&issuer.serial())));
            let status = match revoked {
                Some((time, reason)) => Status::Revoked(*time, *reason),
                None if self.now > certificate.not_after() => Status::Expired,
                None => Status::Valid,
            };
            Record { certificate, status }
        };
        Ok(certificates.into_iter().map(record).collect())
    }

    pub(super) fn issued_path(&self, serial: &Serial) -> PathBuf {
        self.path(ISSUED).join(format!("{serial}.crt"))
    }

    /// Leaves an earlier record as it is.
    pub(super) fn record_revocation(
        &self,
        serial: &Serial,
        reason: Option<Reason>,
    ) -> Result<(), Error> {
        let path = self.path(REVOKED).join(format!("{serial}.txt"));
        if path.exists() {
            return Ok(());
        }
        let time = humantime::format_rfc3339_seconds(self.now);
        Ok(files::write_new(
            &path,
            &format!("{time} {}\n", reason.map_or("unspecified", Reason::name)),
        )?)
    }

    /// Of servers' and clients' certificates. The root's CRL is the record for issuing CAs.
    pub(super) fn revocations(
        &self,
    ) -> Result<BTreeMap<Serial, (SystemTime, Option<Reason>)>, Error> {
        let read = |(serial, path): (Serial, PathBuf)| {
            let text =
                fs::read_to_string(&path).map_err(|error| files::unreadable(&path, &error))?;
            let mut words = text.split_whitespace();
            let time = words.next().and_then(|time| humantime::parse_rfc3339(time).ok());
            let time = time.ok_or_else(|| {
                Error::file(&path, "it should start with a time, such as 2030-01-31T12:00:00Z")
            })?;
            Ok((serial, (time, words.next().and_then(|reason| reason.parse().ok()))))
        };
        files_in(&self.path(REVOKED), "txt")?.into_iter().map(read).collect()
    }
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Valid => "valid",
            Self::Expired => "expired",
            Self::Revoked(..) => "revoked",
        }
    }
}

/// The files with this extension whose stem is a `K`. A write that was cut short leaves others.
pub(super) fn files_in<K: FromStr + Ord>(
    folder: &Path,
    extension: &str,
) -> Result<BTreeMap<K, PathBuf>, Error> {
    // Git and some backup tools keep no empty folder.
    files::make_folder(folder)?;
    let paths = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .map_err(|error| files::unreadable(folder, &error))?;
    let keyed = |path: PathBuf| {
        path.extension().filter(|found| *found == extension)?;
        Some((path.file_stem()?.to_str()?.parse().ok()?, path))
    };
    Ok(paths.into_iter().filter_map(keyed).collect())
}
