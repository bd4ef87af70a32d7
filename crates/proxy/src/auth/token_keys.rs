//! The file of keys that seal tokens.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use aws_lc_rs::hmac::{self, HMAC_SHA384};
use qshield_base::files;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::token::{decode, encode};

const VERSION: u32 = 1;
const KEY_BYTES: usize = 48;

/// The key that seals comes first. All of them open.
pub struct Keys(Vec<hmac::Key>);

/// A key is handed out as `next` one rotation before it seals, so a gateway that is one file
/// behind its neighbours still opens their tokens.
#[derive(Deserialize, Serialize)]
struct Stored {
    version: u32,
    previous: Option<Zeroizing<String>>,
    current: Zeroizing<String>,
    next: Zeroizing<String>,
}

impl Keys {
    pub(crate) fn load(path: &Path) -> Result<Self> {
        ensure!(
            path.exists(),
            "{}: no such file; make it with `qshield token rotate FILE`",
            path.display()
        );
        Stored::load(path).map(|(_, keys)| keys)
    }

    /// Makes the file, or moves it one key on. With `drop_old` no earlier token opens any more.
    /// Says whether there was a file before.
    pub fn rotate(path: &Path, drop_old: bool) -> Result<bool> {
        // Through a symlink, it is the target that gateways read.
        let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let _lock = files::lock(files::folder_of(path))?;
        let old = path.exists().then(|| Stored::load(path)).transpose()?;
        let existed = old.is_some();
        let (previous, current) = match old.filter(|_| !drop_old) {
            Some((old, _)) => (Some(old.current), old.next),
            None => (None, new_key()?),
        };
        let stored = Stored { version: VERSION, previous, current, next: new_key()? };
        files::replace_secret(
            path,
            &Zeroizing::new(serde_json::to_string_pretty(&stored)? + "\n"),
        )?;
        Ok(existed)
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let marks = |keys: &Self| {
            keys.0.iter().map(|key| hmac::sign(key, b"").as_ref().to_vec()).collect::<Vec<_>>()
        };
        marks(self) == marks(other)
    }

    pub(crate) fn sign(&self, message: &[u8]) -> hmac::Tag {
        hmac::sign(&self.0[0], message)
    }

    pub(crate) fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        self.0.iter().any(|key| hmac::verify(key, message, tag).is_ok())
    }
}

impl Stored {
    fn load(path: &Path) -> Result<(Self, Keys)> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = files::read_text(path, 1 << 20)?;
        // The parser's own message could quote a key.
        let damaged = || {
            anyhow!("{}: not a file of token keys, or a damaged one; copy it again", path.display())
        };
        let Versioned { version } = serde_json::from_str(&text).map_err(|_| damaged())?;
        ensure!(version == VERSION, "{}: a newer qshield made this file; upgrade", path.display());
        let stored: Self = serde_json::from_str(&text).map_err(|_| damaged())?;
        let key = |text: &Zeroizing<String>| {
            let bytes =
                decode(text).map(Zeroizing::new).filter(|bytes| bytes.len() == KEY_BYTES)?;
            Some(hmac::Key::new(HMAC_SHA384, &bytes))
        };
        let keys = [&stored.current, &stored.next].into_iter().chain(&stored.previous).map(key);
        let keys = keys.collect::<Option<_>>().ok_or_else(damaged)?;
        Ok((stored, Keys(keys)))
    }
}

fn new_key() -> Result<Zeroizing<String>> {
    let mut bytes = Zeroizing::new([0; KEY_BYTES]);
    aws_lc_rs::rand::fill(&mut *bytes).map_err(|_| anyhow!("the random generator failed"))?;
    Ok(encode(&*bytes).into())
}
