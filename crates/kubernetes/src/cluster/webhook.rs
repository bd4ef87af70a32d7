//! Telling the API server which CA to trust for the webhook.

use anyhow::Result;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use kube::Api;
use kube::api::{Patch, PatchParams};
use qshield_fleet::base64;
use serde_json::json;
use tracing::info;

use super::{Cluster, ask};

impl Cluster {
    pub async fn publish_webhook_ca(&self, configuration: &str, pem: &str) -> Result<()> {
        let api = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        let present = ask(api.get(configuration)).await?;
        let outdated = present.webhooks.iter().flatten().filter(|webhook| {
            webhook.client_config.ca_bundle.as_ref().is_none_or(|bundle| bundle.0 != pem.as_bytes())
        });
        let settings = json!({ "caBundle": base64::encode(pem.as_bytes()) });
        let webhooks = Vec::from_iter(
            outdated.map(|one| json!({ "name": one.name, "clientConfig": settings })),
        );
        if !webhooks.is_empty() {
            let patch = Patch::Strategic(json!({ "webhooks": webhooks }));
            ask(api.patch(configuration, &PatchParams::default(), &patch)).await?;
            info!("gave the webhook's CA to the MutatingWebhookConfiguration {configuration}");
        }
        Ok(())
    }
}
