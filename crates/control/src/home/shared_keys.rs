//! The key folder as the files of a Kubernetes Secret, for replicas that have no lasting home.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use qshield_base::files;
use qshield_kubernetes::KeysSecret;

/// Does nothing if the Secret is empty.
pub(crate) fn fetch(secret: &KeysSecret, folder: &Path) -> Result<()> {
    if secret.files().next().is_none() {
        return Ok(());
    }
    super::keys::make_whole(folder, |staging| {
        // Kubernetes allows no slash in these names, and no `..` at their start.
        secret
            .files()
            .try_for_each(|(name, bytes)| Ok(files::write_secret(&staging.join(name), bytes)?))
    })
}

/// For keys that nothing has used yet. If it fails they are deleted, since another replica may store its own.
pub(crate) async fn share(secret: KeysSecret, folder: &Path) -> Result<()> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        all.insert(entry.file_name().to_string_lossy().into_owned(), fs::read(entry.path())?);
    }
    let stored = secret.fill(all).await;
    if stored.is_err() {
        fs::remove_dir_all(folder)?;
    }
    stored
}
