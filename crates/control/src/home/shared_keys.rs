//! The key folder as the files of a Kubernetes Secret, for replicas that have no lasting home.

use anyhow::Result;
use qshield_kubernetes::KeysSecret;

use super::key_folder::{Files, KeyFolder};

/// Does nothing if the Secret is empty.
pub(crate) fn fetch(secret: &KeysSecret, folder: &KeyFolder) -> Result<()> {
    // Kubernetes allows no slash in these names, and no `..` at their start.
    let all = secret
        .files()
        .map(|(name, bytes)| Ok((name.to_owned(), String::from_utf8(bytes.to_vec())?.into())));
    match all.collect::<Result<Files>>()? {
        none if none.is_empty() => Ok(()),
        all if folder.path.exists() => folder.store(&all),
        all => folder.make_whole(|staging| staging.store(&all)),
    }
}

pub(crate) async fn share(secret: KeysSecret, folder: &KeyFolder) -> Result<()> {
    secret
        .fill(
            folder
                .all_files()?
                .into_iter()
                .map(|(name, text)| (name, text.as_bytes().to_vec()))
                .collect(),
        )
        .await
}
