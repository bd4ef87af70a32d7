//! Reading a cluster for the inventory. It only lists, and changes nothing.

pub(crate) mod ingress;
mod list;
mod secrets;
mod workloads;

use anyhow::Result;
use kube::Client;
use qshield_findings::ClusterItem;

use list::Lister;

pub struct Selection {
    /// All of them, if empty.
    pub namespaces: Vec<String>,
    pub reads_secrets: bool,
}

/// Passes on what it finds as it goes, and gives the number of objects that it read.
pub async fn read(
    client: &Client,
    selection: &Selection,
    mut found: impl FnMut(ClusterItem),
) -> Result<u64> {
    let mut namespaces = Vec::from_iter(selection.namespaces.iter().map(|one| Some(one.as_str())));
    namespaces.sort();
    namespaces.dedup();
    if namespaces.is_empty() {
        namespaces.push(None);
    }
    let mut objects = 0;
    for namespace in namespaces {
        let mut lister = Lister { client, namespace, found: &mut found, objects: 0 };
        lister.check_namespace().await?;
        workloads::read(&mut lister).await?;
        ingress::read(&mut lister).await?;
        if selection.reads_secrets {
            secrets::read(&mut lister).await?;
        }
        objects += lister.objects;
    }
    Ok(objects)
}
