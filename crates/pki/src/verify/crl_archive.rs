//! The newest CRL seen from each CA, kept so that a restart doesn't let an older one back in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use qshield_base::files;

use super::revocation::MAX_FILE_BYTES;
use crate::{CrlFile, CrlId, Error, Serial, SignedCrl};

const FORMAT: u32 = 1;
/// Beside a CRL, a line for each revocation that it has dropped: the serial, and seconds since 1970.
const DROPPED: &str = "dropped";

/// `HOME/crls`, with one file for each CA and scope.
pub struct CrlArchive(PathBuf);

impl CrlArchive {
    pub fn in_home(home: &Path) -> Self {
        Self(home.join("crls"))
    }

    /// The one on record from the same CA as `crl`, and with its scope.
    pub fn find(&self, crl: &SignedCrl) -> Result<Option<SignedCrl>, Error> {
        // The first release kept a partition under its CA's name alone.
        for id in [crl.id(), CrlId { scope: None, ..crl.id() }] {
            if let Some(held) = self.load(id, crl)?.filter(|held| held.id() == crl.id()) {
                return Ok(Some(held));
            }
        }
        Ok(None)
    }

    /// Records `crl`, unless another gateway with this home has meanwhile recorded a newer.
    pub fn keep(&self, crl: &SignedCrl, now: SystemTime) -> Result<(), Error> {
        let _lock = files::make_and_lock(&self.0)?;
        files::mark_format(&self.0, FORMAT)?;
        let crl = match self.find(crl)? {
            Some(held) if !held.is_older_than(crl, now) => return Ok(()),
            Some(held) => crl.clone().succeeding(&held),
            None => crl.clone(),
        };
        let path = self.path(crl.id());
        // This comes first, so that a crash between the two forgets nothing.
        if !crl.dropped.is_empty() {
            files::write_public(&path.with_extension(DROPPED), &write_dropped(&crl.dropped))?;
        }
        Ok(files::write_public(&path, &crl.crl.to_pem()?)?)
    }

    /// `like` gives the CA that must have signed it.
    fn load(&self, id: CrlId, like: &SignedCrl) -> Result<Option<SignedCrl>, Error> {
        let path = self.path(id);
        if !path.exists() {
            return Ok(None);
        }
        files::check_format(&self.0, FORMAT)?;
        let held =
            CrlFile::load(&path).and_then(|file| file.verify(std::slice::from_ref(&like.signer)));
        let damaged = "this copy of the newest CRL is damaged; make sure that the CRL in use is the newest, and delete it";
        let held = held.map_err(|_| Error::file(&path, damaged))?.pop();
        let dropped = Arc::new(read_dropped(&path.with_extension(DROPPED))?);
        Ok(held.map(|held| SignedCrl { dropped, ..held }))
    }

    fn path(&self, id: CrlId) -> PathBuf {
        let scope = id.scope.map(|digest| format!("-{}", hex::encode(digest))).unwrap_or_default();
        self.0.join(format!("{}{scope}.crl", hex::encode(id.issuer.0)))
    }
}

fn write_dropped(dropped: &BTreeMap<Serial, SystemTime>) -> String {
    let seconds = |time: &SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    dropped.iter().map(|(serial, time)| format!("{serial} {}\n", seconds(time))).collect()
}

fn read_dropped(path: &Path) -> Result<BTreeMap<Serial, SystemTime>, Error> {
    if !path.exists() {
        return Ok(BTreeMap::new());
    }
    let entry = |line: &str| {
        let (serial, seconds) = line.split_once(' ')?;
        // A CRL's dates end with the year 9999.
        let seconds = seconds.parse().ok().filter(|seconds| *seconds < 253_402_300_800)?;
        Some((Serial::new(&hex::decode(serial).ok()?), UNIX_EPOCH + Duration::from_secs(seconds)))
    };
    let bytes = files::read(path, MAX_FILE_BYTES)?;
    let entries = String::from_utf8_lossy(&bytes).lines().map(entry).collect::<Option<_>>();
    entries.ok_or_else(|| {
        Error::file(path, "this list of earlier revocations is damaged; make sure that the CA has them all, and delete it")
    })
}
