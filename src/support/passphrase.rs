//! Getting the passphrase of a key. It is never a flag's value, which `ps` would show.

use std::io::{self, IsTerminal};
use std::path::Path;

use qshield_base::files;
use qshield_pki::ca::Passphrase;

/// From the first line of the file if there is one, as OpenSSL reads it; else from the terminal.
pub(crate) fn read(file: Option<&Path>, whose: &str) -> Result<Passphrase, String> {
    let Some(path) = file else { return ask(&format!("Passphrase of {whose}: ")) };
    let text = files::read_text(path, 1 << 20).map_err(|error| error.to_string())?;
    let line = text.split(['\r', '\n']).next().unwrap_or_default();
    if line.trim().is_empty() {
        return Err(format!(
            "{}: the first line is empty; put the passphrase there",
            path.display()
        ));
    }
    Ok(line.to_owned().into())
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
            "it takes a passphrase, and there is no terminal; use `--passphrase-file`".to_owned()
        );
    }
    let typed = rpassword::prompt_password(prompt);
    typed.map(Passphrase::from).map_err(|error| format!("can't read the passphrase: {error}"))
}
