//! The command line of `qshield key`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use qshield_crypto::algorithm::{self, Algorithm};
use qshield_crypto::{Encoding, KemKey, KeyId, SigningKey};

use crate::commands::pki::describe;
use crate::support::key_file::Unlock;
use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum KeyCommand {
    /// Make a private key
    Generate(Generate),
    /// Print the public half of a key or a keyring; of an age identity, its recipient
    Public(Public),
    /// Write a key in another encoding, or under another passphrase
    Convert(Convert),
    /// Give a keyring a new primary key, making the ring if there is none
    Rotate(Rotate),
    /// Put a key in a keyring, where it only opens or verifies; in a new ring it is the primary
    Add(Add),
    /// Make one of a keyring's keys the primary
    Promote(Member),
    /// Stop one of a keyring's keys from opening or verifying
    Retire(Member),
    /// Undo `retire`
    Reinstate(Member),
    /// Destroy a retired key; what it sealed can never be opened again
    Remove(Member),
    /// Give a keyring a passphrase, or change or remove it
    Passphrase(ChangePassphrase),
    /// List the keys in a keyring or any other file
    List(List),
}

#[derive(Args)]
pub(crate) struct Generate {
    /// `age`, `encryption` or `signing` for the hybrid that does that job, or an algorithm's name
    #[arg(long, value_name = "A", default_value = "encryption", value_parser = choice)]
    pub(super) algorithm: Choice,
    /// How to write it [default: pem, or age]
    #[arg(long, value_enum, value_name = "ENCODING", ignore_case = true)]
    pub(super) to: Option<Form>,
    /// Encrypt it with the first line of this file
    #[arg(long, value_name = "FILE")]
    pub(super) passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    pub(super) destination: Destination,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct Public {
    #[arg(value_name = "FILE", default_value = "-")]
    pub(super) file: PathBuf,
    /// How to write it [default: as the file is]
    #[arg(long, value_enum, value_name = "ENCODING", ignore_case = true)]
    pub(super) to: Option<Form>,
    /// Print the JWK set that verifies tokens
    #[arg(long, conflicts_with = "to")]
    pub(super) jwks: bool,
    #[command(flatten)]
    pub(super) unlock: Unlock,
}

#[derive(Args)]
pub(crate) struct Convert {
    /// A key, or a keyring for its primary key
    #[arg(value_name = "FILE", default_value = "-")]
    pub(super) file: PathBuf,
    /// How to write it
    #[arg(long, value_enum, value_name = "ENCODING", ignore_case = true, default_value = "pem")]
    pub(super) to: Form,
    #[command(flatten)]
    pub(super) unlock: Unlock,
    /// Encrypt the result with the first line of this file [default: the key's own passphrase, if any]
    #[arg(long, value_name = "FILE")]
    pub(super) new_passphrase_file: Option<PathBuf>,
    /// Write an encrypted key unencrypted
    #[arg(long, conflicts_with_all = ["new_passphrase_file", "ask_passphrase"])]
    pub(super) no_passphrase: bool,
    #[command(flatten)]
    pub(super) destination: Destination,
}

#[derive(Args)]
pub(super) struct Destination {
    /// A new file, which only you can read. `generate` also takes a pkcs11: URI
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub(super) out: PathBuf,
    /// Encrypt it with a passphrase typed at the terminal
    #[arg(long)]
    pub(super) ask_passphrase: bool,
}

#[derive(Args)]
pub(crate) struct Rotate {
    #[arg(value_name = "KEYRING")]
    pub(super) ring: PathBuf,
    /// As for `generate` [default: the primary key's, or the hybrid if that is classical]
    #[arg(long, value_name = "A", value_parser = choice)]
    pub(super) algorithm: Option<Choice>,
    /// The ring's passphrase, on the first line of this file. A new ring is encrypted with it
    #[arg(long, value_name = "FILE")]
    pub(super) passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct Add {
    #[arg(value_name = "KEYRING")]
    pub(super) ring: PathBuf,
    #[arg(value_name = "KEY")]
    pub(super) key: PathBuf,
    /// Add an encrypted key although the keyring has no passphrase
    #[arg(long)]
    pub(super) no_passphrase: bool,
    #[command(flatten)]
    pub(super) unlock: Unlock,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct Member {
    #[arg(value_name = "KEYRING")]
    pub(super) ring: PathBuf,
    /// From `qshield key list`
    #[arg(value_name = "ID")]
    pub(super) id: KeyId,
    #[command(flatten)]
    pub(super) unlock: Unlock,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct ChangePassphrase {
    #[arg(value_name = "KEYRING")]
    pub(super) ring: PathBuf,
    #[command(flatten)]
    pub(super) unlock: Unlock,
    /// The new one, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    pub(super) new_passphrase_file: Option<PathBuf>,
    /// Leave the ring unencrypted
    #[arg(long, conflicts_with = "new_passphrase_file")]
    pub(super) no_passphrase: bool,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct List {
    #[arg(value_name = "FILE", default_value = "-")]
    pub(super) file: PathBuf,
    #[command(flatten)]
    pub(super) unlock: Unlock,
    #[command(flatten)]
    pub(super) output: Output,
}

/// An algorithm, and the encoding that goes with the name it was asked for by.
#[derive(Clone, Copy)]
pub(super) struct Choice(pub(super) &'static Algorithm, pub(super) Encoding);

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Form {
    Pem,
    Der,
    Jwk,
    Age,
}

impl From<Form> for Encoding {
    fn from(form: Form) -> Self {
        match form {
            Form::Pem => Self::Pem,
            Form::Der => Self::Der,
            Form::Jwk => Self::Jwk,
            Form::Age => Self::Age,
        }
    }
}

fn choice(name: &str) -> Result<Choice, String> {
    let offered = KemKey::algorithms().chain(SigningKey::algorithms());
    let found = match name.to_ascii_lowercase().as_str() {
        "age" => return Ok(Choice(&algorithm::X_WING, Encoding::Age)),
        "encryption" => Some(&algorithm::X_WING),
        "signing" => Some(&algorithm::MLDSA65_ED25519),
        _ => algorithm::by_name(name),
    };
    let usable = found.filter(|found| offered.clone().any(|one| one == *found));
    usable.map(|algorithm| Choice(algorithm, Encoding::Pem)).ok_or_else(|| {
        let hint = match found == Some(&algorithm::X25519MLKEM768) {
            true => "that is TLS's group, and X-Wing is the same pair as a key",
            false => "unsupported algorithm for a new key",
        };
        format!(
            "{hint}; choose from age, encryption, signing, {}",
            describe::texts(offered).join(", ")
        )
    })
}
