//! Getting a passphrase or a PIN. Neither is ever a flag's value, which `ps` would show.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use qshield_base::files;
use zeroize::Zeroizing;

pub type Passphrase = Zeroizing<String>;

/// Asks at the terminal, with this text.
pub type Prompt = fn(&str) -> Result<Passphrase, String>;

/// Where a key's passphrase comes from if it needs one. It is read once, so the file may be a pipe.
#[derive(Clone, Default)]
pub struct PassphraseSource {
    file: Option<PathBuf>,
    /// Also for a token's PIN, if its URI has no `pin-source`.
    pub(crate) prompt: Option<Prompt>,
    known: Arc<OnceLock<Passphrase>>,
}

impl PassphraseSource {
    pub fn new(file: Option<&Path>, prompt: Option<Prompt>) -> Self {
        Self { file: file.map(Path::to_owned), prompt, known: Arc::default() }
    }

    /// `whose` is for the prompt.
    pub fn get(&self, whose: &str) -> Result<Passphrase, String> {
        if let Some(known) = self.known.get() {
            return Ok(known.clone());
        }
        let read = match (&self.file, self.prompt) {
            (Some(file), _) => first_line(file)?,
            (None, Some(prompt)) => prompt(&format!("Passphrase of {whose}: "))?,
            (None, None) => return Err(NO_PASSPHRASE.to_owned()),
        };
        Ok(self.known.get_or_init(|| read).clone())
    }

    /// For a new key: the one in the file, or else one that was typed to open another key.
    pub fn for_new_key(&self) -> Result<Option<Passphrase>, String> {
        match self.file {
            Some(_) => self.get("the key").map(Some),
            None => Ok(self.known.get().cloned()),
        }
    }
}

const NO_PASSPHRASE: &str = "the key is encrypted; give `--passphrase-file` or `passphrase_file`";

/// As OpenSSL reads such a file.
pub(crate) fn first_line(path: &Path) -> Result<Passphrase, String> {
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
