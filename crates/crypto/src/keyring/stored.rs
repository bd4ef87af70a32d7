//! A keyring as JSON, and in a file.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use base64ct::{Base64, Encoding};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Entry, Keyring, State};
use crate::key::encoding::{MAX_BYTES, der, text_of};
use crate::platform::{LOCK_TIMEOUT, lock_folder};
use crate::{Algorithm, Error, KemKey, SigningKey, algorithm, atomic_file, passphrase};

const VERSION: u32 = 1;
/// A ring of the first version, under a passphrase.
const ENCRYPTED_VERSION: u32 = 2;

#[derive(Deserialize)]
struct Versioned {
    qshield_keyring: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Encrypted {
    qshield_keyring: u32,
    encrypted: String,
}

/// An unknown field is refused, since saving again would lose it.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    qshield_keyring: u32,
    primary: String,
    keys: Vec<StoredKey>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct StoredKey {
    id: String,
    algorithm: String,
    state: String,
    /// Seconds since 1970.
    added: u32,
    /// PKCS#8 or SubjectPublicKeyInfo, in base64.
    key: Zeroizing<String>,
}

impl Keyring {
    /// Whether these bytes are meant as a keyring, and not as a key. They may still be damaged.
    pub fn is_in(bytes: &[u8]) -> bool {
        text_of(bytes)
            .is_some_and(|text| text.starts_with('{') && text.contains("\"qshield_keyring\""))
    }

    /// Reads what [`export`](Self::export) wrote.
    pub fn import(bytes: &[u8]) -> Result<Self, Error> {
        Self::import_with_passphrase(bytes, None)
    }

    /// The same for a ring that may be encrypted. If it is, it keeps the passphrase.
    pub fn import_with_passphrase<'a>(
        bytes: &[u8],
        passphrase: impl Into<Option<&'a str>>,
    ) -> Result<Self, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::Refused("larger than 4 MiB, the limit for a keyring".to_owned()));
        } else if !Self::is_in(bytes) {
            return Err(Error::Damaged("it isn't a keyring, or isn't saved as UTF-8".to_owned()));
        }
        let text = text_of(bytes).unwrap_or_default();
        match parse::<Versioned>(text)?.qshield_keyring {
            VERSION => {}
            ENCRYPTED_VERSION => {
                let (Encrypted { encrypted, .. }, passphrase) = (parse(text)?, passphrase.into());
                let mut ring = Self::import(&passphrase::decrypt(
                    &encrypted,
                    passphrase.ok_or(Error::NeedsPassphrase)?,
                )?)?;
                ring.set_passphrase(passphrase);
                return Ok(ring);
            }
            _ => {
                return Err(Error::Damaged(
                    "a newer qshield wrote this keyring; upgrade".to_owned(),
                ));
            }
        }
        let stored: Stored = parse(text)?;
        let offered =
            || KemKey::algorithms().chain(SigningKey::algorithms()).chain([&algorithm::RSA]);
        if let Some(key) =
            stored.keys.iter().find(|key| offered().all(|one| one.name() != key.algorithm))
        {
            let name =
                algorithm::by_name(&key.algorithm).map_or("an unknown algorithm", Algorithm::name);
            return Err(Error::Damaged(format!(
                "the keyring has a key of {name}; upgrade, or turn on its Cargo feature"
            )));
        }
        let mut entries = stored.keys.iter().zip(1..).map(|(key, number)| {
            key.entry().ok_or_else(|| {
                damaged(&format!("key {number} is unreadable, or isn't what its fields say"))
            })
        });
        let first = entries.next().ok_or_else(|| damaged("it has no key"))??;
        let mut ring = Self { entries: vec![first], primary: 0, passphrase: Default::default() };
        entries.try_for_each(|entry| ring.push(entry?))?;
        let is_primary =
            |entry: &Entry| entry.id.to_string() == stored.primary && !entry.is_retired;
        let primary = ring.entries.iter().position(is_primary);
        ring.primary = primary.ok_or_else(|| damaged("its primary key is missing or retired"))?;
        Ok(ring)
    }

    /// The ring as JSON. Its private keys are unencrypted unless it has a [passphrase](Self::set_passphrase).
    pub fn export(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        let keys = self.entries.iter().map(StoredKey::of).collect::<Result<Vec<_>, _>>()?;
        // With room for all of it, so that growing leaves no copy behind.
        let mut text =
            Zeroizing::new(Vec::with_capacity(keys.iter().map(|key| key.key.len() + 512).sum()));
        let stored =
            Stored { qshield_keyring: VERSION, primary: self.primary().id.to_string(), keys };
        serde_json::to_writer_pretty(&mut *text, &stored).map_err(|_| Error::Failed)?;
        if let Some(passphrase) = self.passphrase() {
            let encrypted = Encrypted {
                qshield_keyring: ENCRYPTED_VERSION,
                encrypted: passphrase::encrypt(&text, passphrase)?,
            };
            text = serde_json::to_vec_pretty(&encrypted).map_err(|_| Error::Failed)?.into();
        }
        text.push(b'\n');
        Ok(text)
    }

    /// Reads a keyring's file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load_with_passphrase(path, None)
    }

    /// The same for a ring that may be encrypted.
    pub fn load_with_passphrase<'a>(
        path: impl AsRef<Path>,
        passphrase: impl Into<Option<&'a str>>,
    ) -> Result<Self, Error> {
        let file = File::open(path)?;
        let mut bytes =
            Zeroizing::new(Vec::with_capacity(MAX_BYTES.min(file.metadata()?.len() as usize)));
        file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Self::import_with_passphrase(&bytes, passphrase)
    }

    /// Writes a new file that only its owner can read. It never replaces one: see
    /// [`update`](Self::update).
    pub fn create(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, _lock) = (path.as_ref(), lock_folder_of(path.as_ref(), LOCK_TIMEOUT)?);
        match path.symlink_metadata() {
            Ok(_) => Err(Error::Io(ErrorKind::AlreadyExists.into())),
            Err(_) => self.write(path),
        }
    }

    /// Changes a keyring's file, whole or not at all, and gives the changed ring. Other processes
    /// that do so wait their turn, for up to a minute, so no key is lost to a race or a crash.
    pub fn update<T>(
        path: impl AsRef<Path>,
        change: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        Self::update_with_passphrase(path, None, change)
    }

    /// The same for a ring that may be encrypted.
    pub fn update_with_passphrase<'a, T>(
        path: impl AsRef<Path>,
        passphrase: impl Into<Option<&'a str>>,
        change: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let path = path.as_ref().canonicalize()?;
        let _lock = lock_folder_of(&path, LOCK_TIMEOUT)?;
        let mut ring = Self::load_with_passphrase(&path, passphrase)?;
        let in_use = |entry: &&Entry| !entry.is_retired;
        let identity = |entry: &Entry| (entry.id, entry.key.is_private());
        let needed: Vec<_> = ring.entries.iter().filter(in_use).map(identity).collect();
        change(&mut ring)?;
        if !needed.iter().all(|one| ring.entries.iter().any(|entry| identity(entry) == *one)) {
            return Err(Error::Refused(
                "the change would lose keys, so it wasn't saved".to_owned(),
            ));
        }
        ring.write(&path).map(|()| ring)
    }

    fn write(&self, path: &Path) -> Result<(), Error> {
        let mut draft = atomic_file::open(path)?;
        draft.write_all(&self.export()?)?;
        Ok(draft.commit()?)
    }
}

impl StoredKey {
    fn of(entry: &Entry) -> Result<Self, Error> {
        let added = entry.added.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Ok(Self {
            id: entry.id.to_string(),
            algorithm: entry.key.algorithm().to_string(),
            state: entry.state().to_string(),
            added: added.as_secs().try_into().unwrap_or(u32::MAX),
            key: Base64::encode_string(&der::write(&entry.key)?).into(),
        })
    }

    fn entry(&self) -> Option<Entry> {
        let key = der::read(&Zeroizing::new(Base64::decode_vec(&self.key).ok()?), None).ok()?;
        let added = SystemTime::UNIX_EPOCH + Duration::from_secs(self.added.into());
        let entry = Entry {
            id: key.id(),
            key,
            added,
            is_retired: self.state == State::Retired.to_string(),
        };
        let said = (&*self.id, &*self.algorithm, &*self.state);
        (said
            == (&*entry.id.to_string(), entry.key.algorithm().name(), &*entry.state().to_string()))
            .then_some(entry)
    }
}

/// The file itself is replaced at each change, so it can't hold the lock.
fn lock_folder_of(path: &Path, timeout: Duration) -> Result<File, Error> {
    let absolute = std::path::absolute(path)?;
    lock_folder(absolute.parent().unwrap_or(&absolute), timeout)?.ok_or_else(|| {
        Error::Refused("another process keeps its folder locked; end it, or try later".to_owned())
    })
}

/// The parser's own message may quote a value.
fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| {
        damaged(&format!("its JSON is wrong at line {}, column {}", error.line(), error.column()))
    })
}

fn damaged(why: &str) -> Error {
    Error::Damaged(format!("the keyring is damaged: {why}; restore it from a copy"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_that_is_kept_is_given_up_on() {
        let folder = tempfile::tempdir().unwrap();
        let lock = || lock_folder_of(&folder.path().join("ring"), Duration::from_millis(10));
        let held = lock().unwrap();
        assert!(lock().unwrap_err().to_string().contains("keeps its folder locked"));
        drop(held);
        assert!(lock().is_ok());
    }
}
