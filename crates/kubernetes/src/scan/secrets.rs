//! The certificates in TLS secrets. The API server sends their private keys too, which aren't parsed.

use anyhow::Result;
use k8s_openapi::ByteString;
use kube::api::ListParams;
use qshield_findings::ClusterItem;
use serde::Deserialize;

use super::list::{Lister, Metadata, Query};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Secret {
    metadata: Metadata,
    data: Certificates,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Certificates {
    #[serde(rename = "tls.crt")]
    chain: ByteString,
    #[serde(rename = "ca.crt")]
    roots: ByteString,
}

pub(super) async fn read(lister: &mut Lister<'_>) -> Result<()> {
    let params = ListParams::default().fields("type=kubernetes.io/tls");
    let certificates = |Secret { metadata, data }| {
        let files = [("tls.crt", data.chain.0), ("ca.crt", data.roots.0)];
        let filled = files.into_iter().filter(|(_, bytes)| !bytes.is_empty());
        Vec::from_iter(filled.map(|(key, bytes)| ClusterItem::Certificates {
            path: format!("{}/{key}", metadata.path("secret")),
            bytes,
        }))
    };
    lister.each(Query { api: "/api/v1", plural: "secrets", params }, certificates).await?;
    Ok(())
}
