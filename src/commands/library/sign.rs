//! `sign` and `verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_crypto::keyring::Keyring;
use qshield_crypto::{Key, SigningKey};
use serde_json::json;

use crate::support::key_file::{Held, Unlock};
use crate::support::output::Output;
use crate::support::streams::{self, Streams};

/// ML-DSA and SLH-DSA take the whole message at once.
const MAX_MESSAGE_BYTES: u64 = 2 << 30;

#[derive(Args)]
pub(crate) struct Sign {
    /// A private key, or a keyring
    #[arg(short, long, value_name = "FILE")]
    key: PathBuf,
    /// What the signature is for, in up to 255 bytes; `verify` must be given the same
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    context: String,
    #[command(flatten)]
    unlock: Unlock,
    #[command(flatten)]
    streams: Streams,
}

#[derive(Args)]
pub(crate) struct Verify {
    /// A public key, a list of them, or a keyring
    #[arg(short, long, value_name = "FILE")]
    key: PathBuf,
    /// What `sign` wrote
    #[arg(short, long, value_name = "FILE")]
    signature: PathBuf,
    /// The context that it was signed under
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    context: String,
    /// What was signed
    #[arg(value_name = "FILE", default_value = "-")]
    input: PathBuf,
    #[command(flatten)]
    unlock: Unlock,
    #[command(flatten)]
    output: Output,
}

impl Sign {
    pub(crate) fn execute(self) -> Result<()> {
        let Self { key, context, unlock, streams } = self;
        streams.check_apart(unlock.passphrase_file.iter().chain([&key]))?;
        ensure!(!streams.writes_to_terminal(), "a signature is binary; give `--out FILE`");
        let held = unlock.load(&key)?;
        let (message, context) = (message(&streams.input)?, context.as_bytes());
        let signature = match held {
            Held::Ring(ring) => ring.sign(&message, context).map_err(Into::into),
            keys => keys.only().and_then(|key| {
                Ok(SigningKey::try_from(key)?.sign_with_context(&message, context)?)
            }),
        };
        let signature = signature.with_context(|| streams::name(&key))?;
        streams.write(|output| Ok(output.write_all(&signature)?))
    }
}

impl Verify {
    pub(crate) fn execute(self) -> Result<()> {
        let Self { key, signature, context, input, unlock, output } = self;
        streams::check_one_reader(&[&key, &signature, &input])?;
        let ring = match unlock.load(&key)? {
            Held::Ring(ring) => ring,
            Held::Keys(keys, _) => ring_of(&keys).with_context(|| streams::name(&key))?,
        };
        let signed = streams::read_all(&signature, 1 << 20, "it isn't a signature")?;
        let signer = ring
            .verify(&message(&input)?, context.as_bytes(), &signed)
            .with_context(|| format!("{} with {}", streams::name(&input), streams::name(&key)))?;
        let algorithm = signer.algorithm();
        if !algorithm.is_quantum_safe() {
            eprintln!("warning: {algorithm} is classical, so a quantum computer could forge this");
        }
        output.print_fields(json!({
            "verified": true,
            "key": signer.id().to_string(),
            "algorithm": algorithm.name(),
            "quantum_safe": algorithm.is_quantum_safe(),
        }))
    }
}

/// A ring verifies both what a key signs and what a ring signs with that key.
fn ring_of(keys: &[Key]) -> Result<Keyring> {
    let (first, others) = keys.split_first().context("there is no key in it")?;
    let mut ring = Keyring::new(first.to_public());
    others.iter().try_for_each(|key| ring.add(key.to_public()).map(drop))?;
    Ok(ring)
}

fn message(path: &Path) -> Result<Vec<u8>> {
    streams::read_all(path, MAX_MESSAGE_BYTES, "sign a file that holds its checksum")
}
