//! The commands that change and list a keyring.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use qshield_crypto::algorithm::Purpose;
use qshield_crypto::keyring::{Entry, Keyring, State};
use qshield_crypto::{Error, Key, KeyId};
use qshield_pki::Passphrase;
use serde_json::{Value, json};

use super::flags::{Add, ChangePassphrase, Choice, List, Member, Rotate};
use crate::commands::pki::describe;
use crate::support::key_file::{self, Held, Unlock};
use crate::support::output::{Output, plain};
use crate::support::passphrase;

const COLUMNS: [&str; 6] = ["id", "algorithm", "use", "state", "primary", "added"];

impl Rotate {
    pub(super) fn execute(self) -> Result<()> {
        let Self { ring: path, algorithm, passphrase_file, output } = self;
        let is_meant_encrypted = passphrase_file.is_some();
        let unlock = Unlock::new(passphrase_file);
        let check = |ring: &Keyring| match is_meant_encrypted && ring.passphrase().is_none() {
            true => Err(Error::Refused(
                "the keyring has no passphrase; give it one with `qshield key passphrase`"
                    .to_owned(),
            )),
            false => Ok(()),
        };
        let ring = match algorithm {
            Some(Choice(algorithm, _)) => {
                let passphrase = unlock.source().for_new_key().map_err(anyhow::Error::msg)?;
                start_or_change(
                    &path,
                    &unlock,
                    passphrase,
                    Key::generate_for(algorithm)?,
                    |ring, key| {
                        check(ring).and_then(|()| ring.add(key)).and_then(|id| ring.promote(id))
                    },
                )?
            }
            None if !path.exists() => bail!(
                "{}: no keyring is there; to make one, add `--algorithm encryption` or `--algorithm signing`",
                path.display()
            ),
            None => change(&path, &unlock, None, |ring| {
                check(ring).and_then(|()| ring.rotate()).map(drop)
            })?,
        };
        print_ring(&ring, &output)
    }
}

impl Add {
    pub(super) fn execute(self) -> Result<()> {
        let (key, passphrase) = self.unlock.load_with_passphrase(&self.key)?;
        let passphrase = passphrase.filter(|_| !self.no_passphrase);
        let must_be_encrypted = passphrase.is_some();
        let ring = start_or_change(&self.ring, &self.unlock, passphrase, key, |ring, key| {
            if must_be_encrypted && ring.passphrase().is_none() {
                let why = "the key is encrypted, and the keyring isn't; run `qshield key passphrase` first, or add `--no-passphrase` to store it unencrypted";
                return Err(Error::Refused(why.to_owned()));
            }
            ring.add(key).map(drop)
        })?;
        print_ring(&ring, &self.output)
    }
}

impl Member {
    pub(super) fn apply(self, step: fn(&mut Keyring, KeyId) -> Result<(), Error>) -> Result<()> {
        print_ring(
            &change(&self.ring, &self.unlock, None, |ring| step(ring, self.id))?,
            &self.output,
        )
    }
}

impl ChangePassphrase {
    pub(super) fn execute(self) -> Result<()> {
        let new = passphrase::for_new(
            "the keyring",
            self.new_passphrase_file.as_deref(),
            !self.no_passphrase,
        )
        .map_err(anyhow::Error::msg)?;
        let set = |ring: &mut Keyring| {
            ring.set_passphrase(new.as_deref().map(String::as_str));
            Ok(())
        };
        print_ring(&change(&self.ring, &self.unlock, None, set)?, &self.output)
    }
}

impl List {
    pub(super) fn execute(self) -> Result<()> {
        match self.unlock.load(&self.file)? {
            Held::Ring(ring) => print_ring(&ring, &self.output),
            Held::Keys(keys, _) => print(
                keys.iter().map(|key| describe_key(key, State::of(key.algorithm()))),
                &self.output,
            ),
        }
    }
}

/// A new ring gets `passphrase`.
fn start_or_change(
    path: &Path,
    unlock: &Unlock,
    passphrase: Option<Passphrase>,
    key: Key,
    join: impl Fn(&mut Keyring, Key) -> Result<(), Error>,
) -> Result<Keyring> {
    let mut ring = Keyring::new(key.clone());
    ring.set_passphrase(passphrase.as_deref().map(String::as_str));
    match ring.create(path) {
        Err(Error::Io(error)) if error.kind() == ErrorKind::AlreadyExists => {
            change(path, unlock, ring.passphrase(), |ring| join(ring, key.clone()))
        }
        created => created.map(|()| ring).with_context(|| path.display().to_string()),
    }
}

/// `known` is a passphrase that was read already, perhaps from a pipe.
fn change(
    path: &Path,
    unlock: &Unlock,
    known: Option<&str>,
    step: impl Fn(&mut Keyring) -> Result<(), Error>,
) -> Result<Keyring> {
    match unlock
        .trying(|passphrase| Keyring::update_with_passphrase(path, passphrase.or(known), &step))
    {
        // Read again only to choose the message.
        Err(error)
            if matches!(error.downcast_ref(), Some(Error::Damaged(_)))
                && !Keyring::is_in(&key_file::read(path)?) =>
        {
            bail!(
                "{}: it isn't a keyring; to start one from a key, run `qshield key add NEW-RING KEY`",
                path.display()
            )
        }
        changed => changed.map(|(ring, _)| ring).with_context(|| path.display().to_string()),
    }
}

fn print_ring(ring: &Keyring, output: &Output) -> Result<()> {
    super::warn_if_classical(ring.primary().key());
    let describe = |entry: &Entry| {
        let place = json!({ "primary": entry.id() == ring.primary().id(), "added": describe::time(entry.added()) });
        describe::merge([describe_key(entry.key(), entry.state()), place])
    };
    print(ring.entries().iter().map(describe), output)
}

fn describe_key(key: &Key, state: State) -> Value {
    json!({
        "id": key.id().to_string(),
        "algorithm": key.algorithm().name(),
        "use": if key.algorithm().purpose() == Purpose::Signature { "signing" } else { "encryption" },
        "state": state.to_string(),
        "private": key.is_private(),
    })
}

fn print(keys: impl Iterator<Item = Value>, output: &Output) -> Result<()> {
    let keys: Vec<_> = keys.collect();
    let cell = |value: &Value| match value.as_bool() {
        Some(is_primary) => if is_primary { "yes" } else { "" }.to_owned(),
        None => plain(value),
    };
    let rows = keys.iter().map(|key| COLUMNS.map(|column| cell(&key[column])));
    output.print([COLUMNS.map(str::to_uppercase)].into_iter().chain(rows), json!({ "keys": keys }))
}
