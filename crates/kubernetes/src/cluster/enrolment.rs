//! Checking a pod's service-account token, and that the pod still runs.

use anyhow::Result;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::Api;
use kube::api::PostParams;
use qshield_base::text::sanitize;
use qshield_fleet::mesh::PodRef;
use qshield_fleet::mesh::policy::pod_labels;
use qshield_fleet::names::Labels;

use super::objects::{Pod, PodSummary, pod_resource};
use super::{Cluster, ask};
use crate::names::{SIDECAR_CONTAINER, TOKEN_AUDIENCE};

/// A replica sends its labels with each request for certificates.
const MAX_LABELS: usize = 128;
const MAX_TOKEN_BYTES: usize = 16 << 10;

pub struct EnrolledPod {
    pub pod: PodRef,
    pub node_name: String,
    pub labels: Labels,
}

/// The inner error is why it is refused. The outer one means that the API server couldn't say.
type Verdict<T> = Result<Result<T, String>>;

impl Cluster {
    /// The API server remembers a token's review for some seconds, so the pod is looked up too.
    pub async fn check_token(&self, token: &str) -> Verdict<EnrolledPod> {
        if !(1..=MAX_TOKEN_BYTES).contains(&token.len()) {
            return Ok(Err("its token is empty or over 16 KiB".to_owned()));
        }
        let audiences = Some(vec![TOKEN_AUDIENCE.to_owned()]);
        let review = TokenReview {
            spec: TokenReviewSpec { audiences, token: Some(token.to_owned()) },
            ..TokenReview::default()
        };
        let review =
            ask(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await?;
        match bound_pod(review) {
            Ok(pod) => self.look_up(pod).await,
            Err(why) => Ok(Err(why)),
        }
    }

    /// For a renewal, which must work while the API server is away.
    pub async fn check_still_runs(&self, pod: &PodRef) -> Verdict<()> {
        let is_listed = self
            .pods
            .lock()
            .as_ref()
            .map(|all| all.get(&pod.uid).is_some_and(|one| !one.has_finished));
        if is_listed == Some(true) {
            return Ok(Ok(()));
        }
        match self.look_up(pod.clone()).await {
            // This process has never reached it, so nothing says that the pod has gone.
            Err(_) if is_listed.is_none() => Ok(Ok(())),
            verdict => verdict.map(|found| found.map(drop)),
        }
    }

    async fn look_up(&self, pod: PodRef) -> Verdict<EnrolledPod> {
        let pods =
            Api::<Pod>::namespaced_with(self.client.clone(), &pod.namespace, &pod_resource());
        let live = ask(pods.get_opt(&pod.name)).await?;
        let name = format!("the pod {}/{}", pod.namespace, pod.name);
        let Some(live) = live.filter(|live| live.metadata.uid.as_ref() == Some(&pod.uid)) else {
            return Ok(Err(format!("{name} was deleted")));
        };
        let labels = live.metadata.labels.clone().unwrap_or_default();
        Ok(match PodSummary::of(live) {
            PodSummary { has_finished: true, .. } => Err(format!("{name} has finished")),
            _ if labels.len() > MAX_LABELS => {
                Err(format!("{name} has over the limit of {MAX_LABELS} labels"))
            }
            PodSummary { identity: Some(identity), .. } => {
                let labels = pod_labels(&pod.namespace, &labels);
                Ok(EnrolledPod { pod, node_name: identity.to_string(), labels })
            }
            _ => Err(format!(
                "{name} has no {SIDECAR_CONTAINER}; label its namespace, and create it again"
            )),
        })
    }
}

fn bound_pod(review: TokenReview) -> Result<PodRef, String> {
    let status = review.status.unwrap_or_default();
    if status.authenticated != Some(true) {
        let why = sanitize(status.error.as_deref().unwrap_or("it gave no reason"), 300);
        return Err(format!("the API server refused its token: {why}"));
    } else if !status.audiences.iter().flatten().any(|one| one == TOKEN_AUDIENCE) {
        return Err(format!("its token isn't for the audience {TOKEN_AUDIENCE}"));
    }
    let user = status.user.unwrap_or_default();
    let extra = |key| {
        user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{key}"))?.first().cloned()
    };
    let pod = || {
        let (namespace, _) =
            user.username.as_ref()?.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Some(PodRef {
            namespace: namespace.to_owned(),
            name: extra("pod-name")?,
            uid: extra("pod-uid")?,
        })
    };
    pod().ok_or_else(|| {
        "its token isn't bound to a pod; use a projected service-account token".to_owned()
    })
}
