//! The commands that change and list a keyring.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use qshield_crypto::algorithm::Purpose;
use qshield_crypto::keyring::{Entry, Keyring, State};
use qshield_crypto::{Error, Key, KeyId};
use serde_json::{Value, json};

use super::flags::{Add, Choice, List, Member, Rotate};
use crate::commands::pki::describe;
use crate::support::key_file::{self, Held};
use crate::support::output::{Output, plain};
use crate::support::streams;

const COLUMNS: [&str; 6] = ["id", "algorithm", "use", "state", "primary", "added"];

impl Rotate {
    pub(super) fn execute(self) -> Result<()> {
        let Self { ring: path, algorithm, output } = self;
        let ring = match algorithm {
            Some(Choice(algorithm, _)) => {
                start_or_change(&path, Key::generate_for(algorithm)?, |ring, key| {
                    ring.add(key).and_then(|id| ring.promote(id))
                })?
            }
            None if !path.exists() => bail!(
                "{}: no keyring is there; to make one, add `--algorithm encryption` or `--algorithm signing`",
                path.display()
            ),
            None => change(&path, |ring| ring.rotate().map(drop))?,
        };
        print_ring(&ring, &output)
    }
}

impl Add {
    pub(super) fn execute(self) -> Result<()> {
        let (key, passphrase) = self.unlock.load_with_passphrase(&self.key)?;
        ensure!(
            passphrase.is_none() || self.no_passphrase,
            "{}: the key is encrypted, and a keyring can't be; add `--no-passphrase` to store it unencrypted",
            streams::name(&self.key)
        );
        let ring = start_or_change(&self.ring, key, |ring, key| ring.add(key).map(drop))?;
        print_ring(&ring, &self.output)
    }
}

impl Member {
    pub(super) fn apply(self, step: fn(&mut Keyring, KeyId) -> Result<(), Error>) -> Result<()> {
        print_ring(&change(&self.ring, |ring| step(ring, self.id))?, &self.output)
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

fn start_or_change(
    path: &Path,
    key: Key,
    join: impl FnOnce(&mut Keyring, Key) -> Result<(), Error>,
) -> Result<Keyring> {
    let ring = Keyring::new(key.clone());
    match ring.create(path) {
        Err(Error::Io(error)) if error.kind() == ErrorKind::AlreadyExists => {
            change(path, |ring| join(ring, key))
        }
        created => created.map(|()| ring).with_context(|| path.display().to_string()),
    }
}

fn change(path: &Path, step: impl FnOnce(&mut Keyring) -> Result<(), Error>) -> Result<Keyring> {
    match Keyring::update(path, step) {
        // Read again only to choose the message.
        Err(Error::Damaged(_)) if !Keyring::is_in(&key_file::read(path)?) => bail!(
            "{}: it isn't a keyring; to start one from a key, run `qshield key add NEW-RING KEY`",
            path.display()
        ),
        changed => changed.with_context(|| path.display().to_string()),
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
