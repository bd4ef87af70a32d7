//! A method for each route of the API.

use std::time::Duration;

use anyhow::Result;
use hyper::Method;
use qshield_fleet::api::*;
use qshield_pki::Label;
use serde_json::Value;

use super::Client;

const NO_BODY: Option<&()> = None;

impl Client {
    pub async fn nodes(&mut self) -> Result<Nodes> {
        self.call(Method::GET, "/v1/nodes", NO_BODY).await
    }

    pub async fn invite(&mut self, request: &InviteRequest) -> Result<Invite> {
        self.call(Method::POST, "/v1/invites", Some(request)).await
    }

    pub async fn remove(&mut self, request: &RemoveRequest) -> Result<Removal> {
        self.call(Method::POST, "/v1/remove", Some(request)).await
    }

    pub async fn grants(&mut self) -> Result<Grants> {
        self.call(Method::GET, "/v1/grants", NO_BODY).await
    }

    pub async fn grant(&mut self, request: &GrantRequest) -> Result<Grant> {
        self.call(Method::POST, "/v1/grants", Some(request)).await
    }

    pub async fn preview(&mut self, request: &ChangeRequest) -> Result<Preview> {
        self.call(Method::POST, "/v1/preview", Some(request)).await
    }

    pub async fn apply(&mut self, request: &ChangeRequest) -> Result<Applied> {
        self.call(Method::POST, "/v1/apply", Some(request)).await
    }

    pub async fn rollback(&mut self, request: &RollbackRequest) -> Result<Applied> {
        self.call(Method::POST, "/v1/rollback", Some(request)).await
    }

    pub async fn keys(&mut self) -> Result<KeyStatus> {
        self.call(Method::GET, "/v1/keys", NO_BODY).await
    }

    /// Takes up the root key that was put in the replica's key folder.
    pub async fn add_root(&mut self) -> Result<KeysChanged> {
        self.call(Method::POST, "/v1/keys/root", NO_BODY).await
    }

    pub async fn rotate_keys(&mut self, request: &RotateRequest) -> Result<KeysChanged> {
        self.call(Method::POST, "/v1/keys/rotate", Some(request)).await
    }

    pub async fn import_chain(&mut self, request: &ChainRequest) -> Result<KeysChanged> {
        self.call(Method::POST, "/v1/keys/chains", Some(request)).await
    }

    pub async fn alerts(&mut self) -> Result<Alerts> {
        self.call(Method::GET, "/v1/alerts", NO_BODY).await
    }

    pub async fn flows(&mut self) -> Result<Flows> {
        self.call(Method::GET, "/v1/flows", NO_BODY).await
    }

    pub async fn protect(&mut self, request: &ProtectRequest) -> Result<FlowsChanged> {
        self.call(Method::POST, "/v1/protect", Some(request)).await
    }

    pub async fn unprotect(&mut self, request: &UnprotectRequest) -> Result<FlowsChanged> {
        self.call(Method::POST, "/v1/unprotect", Some(request)).await
    }

    pub async fn targets(&mut self) -> Result<TargetList> {
        self.call(Method::GET, "/v1/targets", NO_BODY).await
    }

    pub async fn send_findings(&mut self, request: &FindingsUpload) -> Result<FindingsStored> {
        self.call(Method::POST, "/v1/findings", Some(request)).await
    }

    pub async fn revoke(&mut self, name: &Label) -> Result<Revoked> {
        self.call(Method::DELETE, &format!("/v1/grants/{name}"), NO_BODY).await
    }

    /// Without a tenant, for every one that has no target of its own.
    pub async fn set_target(
        &mut self,
        tenant: Option<&Label>,
        request: &TargetRequest,
    ) -> Result<TargetList> {
        let path = format!("/v1/targets/{}", tenant.map_or("*", Label::as_str));
        self.call(Method::PUT, &path, Some(request)).await
    }

    /// Answers when the rollout has finished, or after `wait`.
    pub async fn rollout(&mut self, wait: Duration) -> Result<Progress> {
        self.get("rollout", &[("wait", format!("{}ms", wait.as_millis()))]).await
    }

    pub async fn history(&mut self, limit: u32, before: Option<u32>) -> Result<History> {
        self.get("history", &[("limit", Some(limit)), ("before", before)]).await
    }

    pub async fn traffic(&mut self, period: &PeriodQuery) -> Result<Traffic> {
        self.get("traffic", period).await
    }

    pub async fn inventory(
        &mut self,
        tenant: Option<&Label>,
        after: Option<&str>,
        limit: u32,
    ) -> Result<Inventory> {
        self.get(
            "findings",
            &[
                ("tenant", tenant.map(Label::as_str)),
                ("after", after),
                ("limit", Some(&limit.to_string())),
            ],
        )
        .await
    }

    /// As JSON, since the signature covers its exact fields. Its `report` is an [`EvidenceReport`].
    pub async fn evidence(&mut self, period: &PeriodQuery) -> Result<Value> {
        self.get("evidence", period).await
    }

    async fn get<T: serde::de::DeserializeOwned>(
        &mut self,
        route: &str,
        query: &impl serde::Serialize,
    ) -> Result<T> {
        let path = format!("/v1/{route}?{}", serde_urlencoded::to_string(query)?);
        self.call(Method::GET, &path, NO_BODY).await
    }
}
