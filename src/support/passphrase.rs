//! Getting a key's passphrase from a file or the terminal.

use std::io::{self, IsTerminal};
use std::path::Path;

use qshield_pki::{Passphrase, PassphraseSource};

/// From the first line of the file if there is one, and else from the terminal.
pub(crate) fn source(file: Option<&Path>) -> PassphraseSource {
    PassphraseSource::new(file, Some(ask))
}

pub(crate) fn read(file: Option<&Path>, whose: &str) -> Result<Passphrase, String> {
    source(file).get(whose)
}

/// Nothing, unless there is a file or the user wants to be asked.
pub(crate) fn for_new(
    whose: &str,
    file: Option<&Path>,
    ask: bool,
) -> Result<Option<Passphrase>, String> {
    match file {
        Some(_) => read(file, whose).map(Some),
        None => ask.then(|| choose(whose)).transpose(),
    }
}

fn choose(whose: &str) -> Result<Passphrase, String> {
    let first = ask(&format!("Passphrase for {whose}: "))?;
    if first.is_empty() || first != ask("The same again: ")? {
        return Err("the passphrases are empty or differ; nothing was made".to_owned());
    }
    Ok(first)
}

fn ask(prompt: &str) -> Result<Passphrase, String> {
    // In a pipe the terminal is still there, for messages.
    if !io::stdin().is_terminal() && !io::stderr().is_terminal() {
        return Err(
            "it takes a passphrase, and there is no terminal; use `--passphrase-file`, or for an issuing CA `--issuing-passphrase-file`".to_owned()
        );
    }
    let typed = rpassword::prompt_password(prompt);
    typed.map(Passphrase::from).map_err(|error| format!("can't read the passphrase: {error}"))
}
