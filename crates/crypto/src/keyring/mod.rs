//! Keys that take over from one another, so that an algorithm can change while old data still opens.
//!
//! ```
//! use qshield_crypto::keyring::Keyring;
//! use qshield_crypto::{KemKey, algorithm};
//!
//! let mut ring = Keyring::new(KemKey::generate()?);
//! let old = ring.seal(b"sealed with X-Wing", b"")?;
//! ring.rotate_to(&algorithm::MLKEM1024)?;
//! let new = ring.seal(b"sealed with ML-KEM-1024", b"")?;
//! assert!(ring.open(&old, b"").is_ok() && ring.open(&new, b"").is_ok());
//! # Ok::<(), qshield_crypto::Error>(())
//! ```

mod envelope;
mod stored;

use std::fmt;
use std::time::SystemTime;

use zeroize::Zeroizing;

use crate::algorithm::{self, Algorithm, Family, Purpose};
use crate::key::encoding::MAX_KEYS;
use crate::{Error, Key, KeyId};

/// Keys of one purpose, encrypting or signing. The primary one seals or signs, and the others only
/// open or verify.
#[derive(Clone, Debug)]
pub struct Keyring {
    /// Oldest first, and never empty.
    entries: Vec<Entry>,
    primary: usize,
    passphrase: Passphrase,
}

/// What the ring is encrypted with when it is written.
#[derive(Clone, Default)]
struct Passphrase(Option<Zeroizing<String>>);

/// A key in a keyring.
#[derive(Clone, Debug)]
pub struct Entry {
    id: KeyId,
    key: Key,
    added: SystemTime,
    is_retired: bool,
}

/// A key's state in a migration.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum State {
    /// A quantum computer would break it.
    Classical,
    /// Safe while either its classical or its post-quantum half holds.
    Hybrid,
    /// Believed to resist a quantum computer.
    PostQuantum,
    /// Kept, but it opens and verifies nothing.
    Retired,
}

impl Keyring {
    /// Starts with this key as the primary one. With a public key the ring only seals or verifies.
    pub fn new(primary: impl Into<Key>) -> Self {
        Self {
            entries: vec![Entry::new(primary.into())],
            primary: 0,
            passphrase: Passphrase::default(),
        }
    }

    /// Encrypts the ring with this whenever it is exported or saved. `None` leaves it unencrypted.
    pub fn set_passphrase(&mut self, passphrase: Option<&str>) {
        self.passphrase = Passphrase(passphrase.map(|text| text.to_owned().into()));
    }

    /// The one that it was opened with, or given.
    pub fn passphrase(&self) -> Option<&str> {
        self.passphrase.0.as_deref().map(String::as_str)
    }

    /// Every key, oldest first.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The key that seals or signs.
    pub fn primary(&self) -> &Entry {
        &self.entries[self.primary]
    }

    /// The keys that aren't retired, newest first.
    pub fn active_keys(&self) -> impl Iterator<Item = &Key> {
        self.entries.iter().rev().filter(|entry| !entry.is_retired).map(Entry::key)
    }

    /// A copy without the private keys, for those who only seal or verify.
    pub fn to_public(&self) -> Self {
        let public = |entry: &Entry| Entry { key: entry.key.to_public(), ..*entry };
        Self {
            entries: self.entries.iter().map(public).collect(),
            primary: self.primary,
            passphrase: Passphrase::default(),
        }
    }

    /// Makes a new primary key of the present one's algorithm, or of the default hybrid if that is
    /// classical.
    pub fn rotate(&mut self) -> Result<KeyId, Error> {
        self.rotate_to(match self.primary().key.algorithm() {
            present if present.is_quantum_safe() => present,
            present if present.purpose() == Purpose::Signature => &algorithm::MLDSA65_ED25519,
            _ => &algorithm::X_WING,
        })
    }

    /// Makes a new primary key of this algorithm.
    pub fn rotate_to(&mut self, algorithm: &'static Algorithm) -> Result<KeyId, Error> {
        self.check_successor(algorithm)?;
        let id = self.add(Key::generate_for(algorithm)?)?;
        self.promote(id).map(|()| id)
    }

    /// Adds a key that only opens or verifies: an old one, or a new one that every reader should
    /// have before it is [promoted](Self::promote).
    pub fn add(&mut self, key: impl Into<Key>) -> Result<KeyId, Error> {
        let entry = Entry::new(key.into());
        let id = entry.id;
        self.push(entry).map(|()| id)
    }

    /// Makes a key the primary one. A classical key never takes over from a quantum-safe one.
    pub fn promote(&mut self, id: KeyId) -> Result<(), Error> {
        self.check_successor(self.usable(id)?.algorithm())?;
        self.primary = self.position(id)?;
        Ok(())
    }

    /// Stops a key from opening or verifying. It stays in the ring, so that this can be undone.
    pub fn retire(&mut self, id: KeyId) -> Result<(), Error> {
        let position = self.position(id)?;
        if position == self.primary {
            return Err(Error::Refused(format!("key {id} is the primary one; rotate first")));
        }
        self.entries[position].is_retired = true;
        Ok(())
    }

    /// Undoes [`retire`](Self::retire).
    pub fn reinstate(&mut self, id: KeyId) -> Result<(), Error> {
        let position = self.position(id)?;
        self.entries[position].is_retired = false;
        Ok(())
    }

    /// Destroys a retired key. What it sealed can never be opened again.
    pub fn remove(&mut self, id: KeyId) -> Result<(), Error> {
        let position = self.position(id)?;
        if !self.entries[position].is_retired {
            return Err(Error::Refused(format!(
                "key {id} is in use; retire it first, and see that nothing fails"
            )));
        }
        self.entries.remove(position);
        self.primary -= usize::from(position < self.primary);
        Ok(())
    }

    fn push(&mut self, entry: Entry) -> Result<(), Error> {
        if self.entries.len() == MAX_KEYS {
            return Err(Error::Refused(format!(
                "a keyring holds at most {MAX_KEYS} keys; remove a retired one"
            )));
        }
        let kind = |key: &Key| (key.algorithm().purpose(), key.is_private());
        let first = &self.entries[0].key;
        if kind(&entry.key) != kind(first) {
            return Err(entry.key.is_not(match kind(first) {
                (_, false) => "a public key of the keyring's purpose, as it is a public copy",
                (Purpose::Signature, _) => "a private key for signing, as the keyring's are",
                _ => "a private key for decrypting, as the keyring's are",
            }));
        } else if self.position(entry.id).is_ok() {
            return Err(Error::Refused(format!("key {} is in the keyring already", entry.id)));
        }
        self.entries.push(entry);
        Ok(())
    }

    fn check_successor(&self, next: &Algorithm) -> Result<(), Error> {
        let present = self.primary().key.algorithm();
        if present.is_quantum_safe() && !next.is_quantum_safe() {
            return Err(Error::Refused(format!(
                "{next} is classical, and can't take over from {present}"
            )));
        }
        Ok(())
    }

    fn position(&self, id: KeyId) -> Result<usize, Error> {
        let found = self.entries.iter().position(|entry| entry.id == id);
        found.ok_or_else(|| Error::Refused(format!("the keyring has no key {id}")))
    }

    fn usable(&self, id: KeyId) -> Result<&Key, Error> {
        let entry = &self.entries[self.position(id)?];
        if entry.is_retired { Err(Error::RetiredKey(id)) } else { Ok(&entry.key) }
    }
}

impl Entry {
    fn new(key: Key) -> Self {
        Self { id: key.id(), key, added: SystemTime::now(), is_retired: false }
    }

    /// The name that the ring's data knows it by.
    pub fn id(&self) -> KeyId {
        self.id
    }

    /// The key itself.
    pub fn key(&self) -> &Key {
        &self.key
    }

    /// When it joined the ring.
    pub fn added(&self) -> SystemTime {
        self.added
    }

    /// Its state.
    pub fn state(&self) -> State {
        if self.is_retired { State::Retired } else { State::of(self.key.algorithm()) }
    }
}

impl State {
    /// That of a key of this algorithm which isn't retired.
    pub fn of(algorithm: &Algorithm) -> Self {
        match algorithm.family() {
            Family::Classical => Self::Classical,
            Family::Hybrid => Self::Hybrid,
            Family::PostQuantum => Self::PostQuantum,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Classical => "classical",
            Self::Hybrid => "hybrid",
            Self::PostQuantum => "post-quantum",
            Self::Retired => "retired",
        })
    }
}

impl fmt::Debug for Passphrase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0.is_some(), f)
    }
}
