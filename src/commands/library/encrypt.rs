//! `encrypt` and `decrypt`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_crypto::{KemKey, KemPublicKey, age};

use crate::support::key_file::{Held, Unlock};
use crate::support::streams::{self, Streams};

#[derive(Args)]
pub(crate) struct Encrypt {
    #[command(flatten)]
    recipients: Recipients,
    /// Write text
    #[arg(short, long)]
    armor: bool,
    #[command(flatten)]
    unlock: Unlock,
    #[command(flatten)]
    streams: Streams,
}

#[derive(Args)]
pub(crate) struct Decrypt {
    #[command(flatten)]
    identities: Identities,
    #[command(flatten)]
    streams: Streams,
}

#[derive(Args)]
pub(crate) struct Recipients {
    /// An age1pq… recipient, or a file: a list of them, an X-Wing key or a keyring. Repeat for more
    #[arg(
        short,
        long,
        short_alias = 'R',
        alias = "recipients-file",
        value_name = "RECIPIENT",
        required = true
    )]
    pub(crate) recipient: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Identities {
    /// A file of age identities, an X-Wing or X25519 key, or a keyring. Repeat for more
    #[arg(short, long, value_name = "KEY", required = true)]
    identity: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) unlock: Unlock,
}

impl Encrypt {
    pub(crate) fn execute(self) -> Result<()> {
        let Self { recipients, armor, unlock, streams } = self;
        streams.check_apart(recipients.recipient.iter().chain(&unlock.passphrase_file))?;
        ensure!(
            armor || !streams.writes_to_terminal(),
            "the result is binary; give `--out FILE` or `--armor`"
        );
        let (recipients, input) = (recipients.load(&unlock)?, streams::open(&streams.input)?);
        streams.write(|output| {
            match armor {
                true => age::encrypt_armored(&recipients, input, output),
                false => age::encrypt(&recipients, input, output),
            }
            .with_context(|| streams::name(&streams.input))
        })
    }
}

impl Decrypt {
    pub(crate) fn execute(self) -> Result<()> {
        let Self { identities, streams } = self;
        streams.check_apart(identities.files())?;
        let (keys, input) = (identities.load()?, streams::open(&streams.input)?);
        streams.write(|output| {
            age::decrypt(&keys, input, output).with_context(|| streams::name(&streams.input))
        })
    }
}

impl Recipients {
    pub(crate) fn load(&self, unlock: &Unlock) -> Result<Vec<KemPublicKey>> {
        let mut all = Vec::new();
        for (given, number) in self.recipient.iter().zip(1..) {
            let (held, name) = match literal(given) {
                Some(text) => (unlock.parse(text.as_bytes()), format!("recipient {number}")),
                None => (Ok(unlock.load(given)?), streams::name(given)),
            };
            let keys = match held.with_context(|| name.clone())? {
                Held::Ring(ring) => vec![ring.primary().key().clone()],
                Held::Keys(keys, _) => keys,
            };
            for key in keys {
                let key = KemPublicKey::try_from(key)
                    .and_then(|key| age::check_recipient(&key).map(|()| key));
                all.extend(
                    Some(key.with_context(|| name.clone())?).filter(|key| !all.contains(key)),
                );
            }
        }
        Ok(all)
    }
}

/// A file's name has a dot or a slash, or is short. A recipient is none of those.
fn literal(given: &Path) -> Option<&str> {
    let text = given.to_str()?.trim();
    let is_age = text.to_ascii_lowercase().starts_with("age1")
        && text.len() > 40
        && !text.contains(['.', '/']);
    (is_age || (text.starts_with("ssh-") && text.contains(' '))).then_some(text)
}

impl Identities {
    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.identity.iter().chain(&self.unlock.passphrase_file)
    }

    pub(crate) fn load(&self) -> Result<Vec<KemKey>> {
        let mut all = Vec::new();
        for path in &self.identity {
            for key in self.unlock.load(path)?.active() {
                all.push(key.try_into().with_context(|| streams::name(path))?);
            }
        }
        Ok(all)
    }
}
