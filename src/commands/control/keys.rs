//! The fleet's own keys: its root key, rotation, and a company's chain above its CAs.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use qshield_agent::Client;
use qshield_base::text::printable;
use qshield_control::{ControlHome, NextKeys};
use qshield_crypto::algorithm::{self, Algorithm};
use qshield_fleet::api::{ChainRequest, KeyStatus, KeysChanged, RotateRequest};
use qshield_fleet::keys::{Phase, RootKey};
use qshield_fleet::rules::ALGORITHMS;
use qshield_pki::{Certificate, Pkcs11Uri, Signer};

use super::as_administrator;
use super::follow::{self, Follow};
use super::table::print;
use crate::support::output::Output;
use crate::support::passphrase;

#[derive(Args)]
pub(super) struct AddRoot {
    /// From `qshield key generate --algorithm SLH-DSA-SHA2-128s`: a file, or a pkcs11: URI
    #[arg(long, value_name = "FILE|URI")]
    root_key: PathBuf,
    /// Its passphrase, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    root_passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct RotateKeys {
    /// The key that was given to `add-root`. Going on with a rotation doesn't need it
    #[arg(long, value_name = "FILE|URI")]
    root_key: Option<PathBuf>,
    /// Replace the root key too, with this one
    #[arg(long, value_name = "FILE|URI", requires = "root_key")]
    new_root_key: Option<PathBuf>,
    /// The passphrase of those, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    root_passphrase_file: Option<PathBuf>,
    /// Make the new keys on this PKCS#11 token [default: where the present ones are]
    #[arg(long, value_name = "URI", requires = "root_key")]
    pkcs11: Option<Pkcs11Uri>,
    /// The keys may be in other hands: revoke every token, and send no key through the database
    #[arg(long, requires = "root_key")]
    stolen: bool,
    /// Stop once the new CAs are trusted, so that outside clients can fetch them; run it again to go on
    #[arg(long, conflicts_with = "stolen")]
    pause: bool,
    /// Go on without the nodes that don't confirm
    #[arg(long)]
    force: bool,
    /// Go on even if that cuts off outside clients, or nodes would have to enrol again
    #[arg(long)]
    cut_off: bool,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct CaRequest {
    /// Which of the nodes' CAs
    #[arg(long, value_name = "A", default_value = "ML-DSA-65", value_parser = fleet_algorithm)]
    algorithm: &'static Algorithm,
}

#[derive(Args)]
pub(super) struct CaImport {
    /// The signed certificates, those above them and the root, in any order
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

impl AddRoot {
    pub(super) async fn execute(self, home: ControlHome) -> Result<()> {
        let root = Signer::load(
            &self.root_key,
            &passphrase::source(self.root_passphrase_file.as_deref()),
        )?;
        let (id, mut client) = (RootKey::of(&root)?.id(), as_administrator(home.clone()).await?);
        match client.keys().await?.root_key {
            Some(present) if present == id => {}
            Some(present) => bail!(
                "the fleet's root key is {present} already; `qshield control rotate-keys --new-root-key` replaces it"
            ),
            None => {
                home.prepare_root(&root)?;
                let changed = client.add_root().await?;
                await_nodes(&mut client, &self.follow, &changed).await?;
                eprintln!(
                    "Keep the root key offline, apart from the key folder and its backups. Without it, the keys can't be rotated."
                );
            }
        }
        status(&mut client, &self.output).await
    }
}

impl RotateKeys {
    pub(super) async fn execute(self, home: ControlHome) -> Result<()> {
        let mut client = as_administrator(home.clone()).await?;
        let mut keys = client.keys().await?;
        ensure!(
            keys.root_key.is_some(),
            "the fleet has no root key to sign new keys with; run `qshield control add-root` first"
        );
        // A rotation that was begun earlier has keys that this command didn't choose, and that may be stolen too.
        let is_begun = keys.phase != Phase::Done || home.has_prepared(keys.generation + 1)?;
        let wants_more = self.new_root_key.is_some() || self.pkcs11.is_some() || self.stolen;
        if is_begun || self.root_key.is_none() {
            let generation = keys.generation + u32::from(is_begun && keys.phase == Phase::Done);
            ensure!(generation > 1, "give the fleet's root key with --root-key");
            let first = if generation > keys.generation { Phase::Trust } else { keys.phase };
            eprintln!(
                "{}",
                if is_begun && wants_more {
                    "finishing the rotation that was begun; these flags apply to the one that follows it"
                } else if is_begun {
                    "going on with the rotation that was begun"
                } else {
                    "no rotation is under way; --root-key begins one"
                }
            );
            client = self.carry_out(&home, client, generation, first).await?;
            keys = client.keys().await?;
        }
        if self.root_key.is_some() && keys.phase == Phase::Done && (!is_begun || wants_more) {
            self.prepare(&home, &keys)?;
            client = self.carry_out(&home, client, keys.generation + 1, Phase::Trust).await?;
        }
        status(&mut client, &self.output).await
    }

    fn prepare(&self, home: &ControlHome, keys: &KeyStatus) -> Result<()> {
        ensure!(
            self.cut_off || keys.unready_nodes.is_empty(),
            "these nodes haven't connected with this release, and would have to enrol again: {}; upgrade and start them, or add --cut-off",
            printable(&keys.unready_nodes.join(", "))
        );
        let passphrase = passphrase::source(self.root_passphrase_file.as_deref());
        let load = |location: &Option<PathBuf>| {
            location.as_ref().map(|location| Signer::load(location, &passphrase)).transpose()
        };
        let (mut root, mut new_root) =
            (load(&self.root_key)?.context("give --root-key")?, load(&self.new_root_key)?);
        // A run that was cut short may have replaced it already.
        if let Some(new) = new_root
            .take_if(|new| RootKey::of(new).is_ok_and(|new| Some(new.id()) == keys.root_key))
        {
            root = new;
        }
        home.prepare_rotation(NextKeys {
            generation: keys.generation + 1,
            root,
            new_root,
            token: self.pkcs11.clone(),
            follows_theft: self.stolen,
        })
    }

    /// From the phase `first` on. Gives a client with the new keys.
    async fn carry_out(
        &self,
        home: &ControlHome,
        mut client: Client,
        generation: u32,
        first: Phase,
    ) -> Result<Client> {
        for phase in
            [Phase::Trust, Phase::Reissue, Phase::Done].into_iter().filter(|phase| *phase >= first)
        {
            let changed = client
                .rotate_keys(&RotateRequest {
                    generation,
                    phase,
                    force: self.force,
                    cut_off: self.cut_off,
                })
                .await?;
            changed.notes.iter().for_each(|note| eprintln!("note: {}", printable(note)));
            if phase == Phase::Trust {
                client = as_administrator(home.clone()).await?;
            }
            let state = self.follow.until_confirmed(&mut client).await?;
            let (what, waiting) = (phase.describe(), printable(&follow::waiting(&state)));
            ensure!(
                state.finished,
                "stopped at {what}, for {waiting}; run the same command again once they are back or removed, or add --force"
            );
            eprintln!(
                "revision {}: {what}; {} of {} nodes confirmed it in {} ms",
                changed.revision, state.confirmed, state.nodes, state.elapsed_ms
            );
            if !waiting.is_empty() {
                eprintln!("warning: went on without {waiting}; each catches up when it can");
            }
            let next = "give outside clients the new node-ca.crt and control-ca.crt, and then run `qshield control rotate-keys` again";
            if self.pause && phase == Phase::Trust {
                eprintln!("paused; {next}");
                break;
            } else if changed.has_outside_clients && !self.cut_off && !self.stolen {
                bail!(
                    "stopped, since the next phase would cut off clients outside the fleet; {next}"
                );
            } else if phase == Phase::Done {
                eprintln!(
                    "The old keys are deleted. Back up the key folder and the database again."
                );
            }
        }
        Ok(client)
    }
}

impl CaRequest {
    pub(super) fn execute(self, home: &ControlHome) -> Result<()> {
        Ok(std::io::stdout().write_all(home.ca_request(self.algorithm)?.as_bytes())?)
    }
}

impl CaImport {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let given = self
            .files
            .iter()
            .map(|file| Certificate::load_all(file))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let certificates = given.iter().map(Certificate::to_pem).collect::<Result<_, _>>()?;
        let changed = client.import_chain(&ChainRequest { certificates }).await?;
        await_nodes(client, &self.follow, &changed).await?;
        status(client, &self.output).await
    }
}

pub(super) async fn status(client: &mut Client, output: &Output) -> Result<()> {
    let keys = client.keys().await?;
    let stage = if keys.phase == Phase::Done { "in force" } else { keys.phase.describe() };
    let mut lines = vec![
        format!("generation {}: {stage}", keys.generation),
        format!(
            "root key: {}",
            keys.root_key.as_deref().unwrap_or("none; add one with `qshield control add-root`")
        ),
    ];
    lines.extend(
        keys.chains
            .iter()
            .map(|chain| format!("{} is under {} until {}", chain.ca, chain.root, chain.expires)),
    );
    if !keys.unready_nodes.is_empty() {
        lines.push(format!(
            "would have to enrol again after a rotation: {}",
            keys.unready_nodes.join(", ")
        ));
    }
    print(output, lines, keys)
}

async fn await_nodes(client: &mut Client, follow: &Follow, changed: &KeysChanged) -> Result<()> {
    changed.notes.iter().for_each(|note| eprintln!("note: {}", printable(note)));
    let behind = follow.until_nodes_have(client, changed.revision).await?;
    if !behind.is_empty() {
        eprintln!("warning: {} will get it on connecting", printable(&behind.join(", ")));
    }
    Ok(())
}

fn fleet_algorithm(name: &str) -> Result<&'static Algorithm, String> {
    let found = algorithm::by_name(&format!("ECDSA-{name}")).or_else(|| algorithm::by_name(name));
    found
        .filter(|one| ALGORITHMS.contains(one))
        .ok_or_else(|| format!("choose from {}", ALGORITHMS.map(Algorithm::name).join(", ")))
}
