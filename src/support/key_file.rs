//! Reading a file of keys, whatever form they have.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use parking_lot::Mutex;
use qshield_base::files;
use qshield_crypto::keyring::Keyring;
use qshield_crypto::{Encoding, Error, Key};
use qshield_pki::{Passphrase, PassphraseSource};
use zeroize::Zeroizing;

use super::{passphrase, streams};

const MAX_BYTES: u64 = 4 << 20;

#[derive(Args)]
pub(crate) struct Unlock {
    /// An encrypted key's passphrase, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    pub(crate) passphrase_file: Option<PathBuf>,
    /// The last one that opened a key. A pipe can be read only once, and nobody wants to type twice.
    #[arg(skip)]
    known: Mutex<Option<Passphrase>>,
}

pub(crate) enum Held {
    /// At least one, and how they were written.
    Keys(Vec<Key>, Encoding),
    Ring(Keyring),
}

impl Unlock {
    pub(crate) fn new(passphrase_file: Option<PathBuf>) -> Self {
        Self { passphrase_file, known: Mutex::default() }
    }

    /// `-` is standard input.
    pub(crate) fn load(&self, path: &Path) -> Result<Held> {
        self.parse(&read(path)?).with_context(|| streams::name(path))
    }

    /// The one key in a file, or a keyring's primary key.
    pub(crate) fn load_one<K: TryFrom<Key, Error = Error>>(&self, path: &Path) -> Result<K> {
        let convert = |key: Key| Ok(K::try_from(key)?);
        self.load(path)?.only().and_then(convert).with_context(|| streams::name(path))
    }

    /// The same, with the passphrase that the file was under.
    pub(crate) fn load_with_passphrase(&self, path: &Path) -> Result<(Key, Option<Passphrase>)> {
        let only = |(held, passphrase): (Held, _)| Ok((held.only()?, passphrase));
        self.unlock(&read(path)?).and_then(only).with_context(|| streams::name(path))
    }

    pub(crate) fn parse(&self, bytes: &[u8]) -> Result<Held> {
        self.unlock(bytes).map(|(held, _)| held)
    }

    fn unlock(&self, bytes: &[u8]) -> Result<(Held, Option<Passphrase>)> {
        self.trying(|passphrase| match Keyring::is_in(bytes) {
            true => Keyring::import_with_passphrase(bytes, passphrase).map(Held::Ring),
            false => {
                Key::import_all(bytes, passphrase).map(|keys| Held::Keys(keys, Encoding::of(bytes)))
            }
        })
    }

    /// Gets the passphrase only if `open` needs one, and then gives that too.
    pub(crate) fn trying<T>(
        &self,
        open: impl Fn(Option<&str>) -> Result<T, Error>,
    ) -> Result<(T, Option<Passphrase>)> {
        match open(None) {
            Err(Error::NeedsPassphrase) => {
                let mut known = self.known.lock();
                if let Some(passphrase) = &*known
                    && let Ok(opened) = open(Some(passphrase))
                {
                    return Ok((opened, known.clone()));
                }
                let passphrase =
                    self.source().get("the key").map_err(|problem| anyhow!(problem))?;
                let opened = open(Some(&passphrase))?;
                *known = Some(passphrase);
                Ok((opened, known.clone()))
            }
            opened => Ok((opened?, None)),
        }
    }

    pub(crate) fn source(&self) -> PassphraseSource {
        passphrase::source(self.passphrase_file.as_deref())
    }
}

impl Held {
    /// Those that may open or verify.
    pub(crate) fn active(self) -> Vec<Key> {
        match self {
            Self::Keys(keys, _) => keys,
            Self::Ring(ring) => ring.active_keys().cloned().collect(),
        }
    }

    pub(crate) fn only(self) -> Result<Key> {
        match self {
            Self::Ring(ring) => Ok(ring.primary().key().clone()),
            Self::Keys(mut keys, _) if keys.len() == 1 => Ok(keys.remove(0)),
            Self::Keys(keys, _) => bail!("{} keys in it; keep one to a file", keys.len()),
        }
    }
}

pub(crate) fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    if streams::is_standard(path) {
        return Ok(streams::read_all(path, MAX_BYTES, "keep a key to a file of its own")?.into());
    }
    Ok(files::read(path, MAX_BYTES)?)
}

/// Comes before the arguments are parsed, since an error would quote them.
pub(crate) fn check_none_is_a_key(arguments: impl Iterator<Item = OsString>) -> Result<()> {
    let marks = ["AGE-SECRET-KEY-", "PRIVATE KEY-----", "\"PRIV\"", "\"QSHIELD_KEYRING\""];
    for argument in arguments.map(|argument| argument.to_string_lossy().to_ascii_uppercase()) {
        if argument.contains("PKCS11:") && argument.contains("PIN-VALUE") {
            bail!(
                "others can see `pin-value` on a command line; put the PIN in a file, and give `pin-source=file:/PATH`"
            );
        } else if marks.iter().any(|mark| argument.contains(mark)) {
            bail!(
                "an argument is a private key, which others can see on a command line; name its file"
            );
        }
    }
    Ok(())
}
