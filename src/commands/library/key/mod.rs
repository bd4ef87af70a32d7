mod flags;
mod ring;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use flags::{Choice, Convert, Destination, Generate, Public};
use qshield_base::files;
use qshield_crypto::jwt::KeySet;
use qshield_crypto::keyring::Keyring;
use qshield_crypto::{Encoding, Key};
use qshield_pki::{Passphrase, Pkcs11Uri, Signer};
use serde_json::json;

use crate::support::key_file::Held;
use crate::support::{passphrase, streams};

pub(crate) use flags::KeyCommand;

impl KeyCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::Generate(generate) => generate.execute(),
            Self::Public(public) => public.execute(),
            Self::Convert(convert) => convert.execute(),
            Self::Rotate(rotate) => rotate.execute(),
            Self::Add(add) => add.execute(),
            Self::Promote(member) => member.apply(Keyring::promote),
            Self::Retire(member) => member.apply(Keyring::retire),
            Self::Reinstate(member) => member.apply(Keyring::reinstate),
            Self::Remove(member) => member.apply(Keyring::remove),
            Self::Passphrase(change) => change.execute(),
            Self::List(list) => list.execute(),
        }
    }
}

impl Generate {
    fn execute(self) -> Result<()> {
        let Self { algorithm: Choice(algorithm, usual), to, passphrase_file, destination, output } =
            self;
        if Pkcs11Uri::is(&destination.out) {
            let uri: Pkcs11Uri =
                destination.out.to_string_lossy().parse().map_err(anyhow::Error::msg)?;
            let key = Signer::find_or_generate(&uri, algorithm, &passphrase::source(None))?;
            ensure!(
                key.algorithm() == algorithm,
                "{}: the token has a key of {} there, and a key is never overwritten; choose another `object`",
                uri.name(),
                key.algorithm()
            );
            return output.print_fields(json!({ "uri": uri.to_string(), "algorithm": algorithm.name(), "id": key.public_key().id().to_string() }));
        }
        let key = Key::generate_for(algorithm)?;
        destination.write(&key, to.map_or(usual, Into::into), passphrase_file.as_deref(), None)?;
        warn_if_classical(&key);
        if streams::is_standard(&destination.out) {
            return Ok(());
        }
        let file = destination.out.display().to_string();
        output.print_fields(
            json!({ "file": file, "algorithm": algorithm.name(), "id": key.id().to_string() }),
        )
    }
}

impl Public {
    fn execute(self) -> Result<()> {
        let held = self.unlock.load(&self.file)?;
        let (bytes, is_binary) = self.encode(held).with_context(|| streams::name(&self.file))?;
        print(&bytes, is_binary)
    }

    /// Gives also whether the result is binary.
    fn encode(&self, held: Held) -> Result<(Vec<u8>, bool)> {
        let (keys, encoding) = match (held, self.to.map(Encoding::from)) {
            (held, _) if self.jwks => {
                return Ok((KeySet::new(held.active())?.to_jwks()?.into(), false));
            }
            (Held::Ring(ring), None) => return Ok((ring.to_public().export()?.to_vec(), false)),
            (Held::Keys(keys, Encoding::Der), None) => (keys, Encoding::Pem),
            (Held::Keys(keys, Encoding::Age), None) => (keys, Encoding::Age),
            (Held::Keys(keys, _), Some(list @ (Encoding::Pem | Encoding::Age))) => (keys, list),
            (Held::Keys(keys, Encoding::Pem), None) => (keys, Encoding::Pem),
            (held, to) => (vec![held.only()?], to.unwrap_or(Encoding::Jwk)),
        };
        let each =
            keys.iter().map(|key| key.to_public().export(encoding).map(|bytes| bytes.to_vec()));
        Ok((each.collect::<Result<Vec<_>, _>>()?.concat(), encoding == Encoding::Der))
    }
}

impl Convert {
    fn execute(self) -> Result<()> {
        let (key, passphrase) = self.unlock.load_with_passphrase(&self.file)?;
        let (kept, encoding) = (passphrase.filter(|_| !self.no_passphrase), self.to.into());
        ensure!(
            kept.is_none() || encoding != Encoding::Jwk,
            "the key is encrypted, and a JWK can't be; add `--no-passphrase` to write it unencrypted"
        );
        self.destination.write(&key, encoding, self.new_passphrase_file.as_deref(), kept)
    }
}

impl Destination {
    /// `kept` is the passphrase to use if no new one is given.
    fn write(
        &self,
        key: &Key,
        encoding: Encoding,
        passphrase_file: Option<&Path>,
        kept: Option<Passphrase>,
    ) -> Result<()> {
        ensure!(
            !Pkcs11Uri::is(&self.out),
            "a key can't be copied to a token; make one there with `qshield key generate`"
        );
        let is_file = !streams::is_standard(&self.out);
        ensure!(
            !is_file || self.out.symlink_metadata().is_err(),
            "{}: it exists, and a key is never overwritten; move it away, or choose another `--out`",
            self.out.display()
        );
        ensure!(
            is_file || !key.is_private() || !io::stdout().is_terminal(),
            "a private key isn't shown on a terminal; give `--out FILE`"
        );
        let passphrase = passphrase::for_new("the new key", passphrase_file, self.ask_passphrase);
        let bytes = match passphrase.map_err(|problem| anyhow!(problem))?.or(kept) {
            Some(passphrase) => key.export_with_passphrase(encoding, &passphrase)?.into(),
            None => key.export(encoding)?,
        };
        match is_file {
            true => Ok(files::write_secret(&self.out, &bytes)?),
            false => print(&bytes, encoding == Encoding::Der),
        }
    }
}

fn warn_if_classical(key: &Key) {
    if !key.algorithm().is_quantum_safe() {
        eprintln!(
            "warning: {} is classical, so a quantum computer would break key {}",
            key.algorithm(),
            key.id()
        );
    }
}

fn print(bytes: &[u8], is_binary: bool) -> Result<()> {
    let mut output = io::stdout();
    ensure!(!is_binary || !output.is_terminal(), "DER is binary; send it to a file");
    output.write_all(bytes).and_then(|()| output.flush()).context("can't write standard output")
}
