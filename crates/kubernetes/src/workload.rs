//! What controls a pod, as users name it.

use std::fmt;
use std::str::FromStr;

use kube::api::ObjectMeta;
use qshield_base::text::sanitize;

use crate::names::is_name;

/// The kinds that replace their pods when their template changes.
const ROLLING_KINDS: [&str; 3] = ["Deployment", "StatefulSet", "DaemonSet"];

/// A pod that nothing controls is its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub(crate) namespace: String,
    pub(crate) kind: String,
    pub(crate) name: String,
}

impl Workload {
    pub(crate) fn of(pod: &ObjectMeta) -> Self {
        let owner = pod.owner_references.iter().flatten().find(|one| one.controller == Some(true));
        let itself = ("Pod", pod.name.as_deref().unwrap_or_default());
        let (kind, name) = owner.map_or(itself, |owner| (&owner.kind, &owner.name));
        let hash = pod.labels.as_ref().and_then(|labels| labels.get("pod-template-hash"));
        let (kind, name) = match hash.and_then(|hash| name.strip_suffix(hash)?.strip_suffix('-')) {
            Some(deployment) if kind == "ReplicaSet" => ("Deployment", deployment),
            _ => (kind, name),
        };
        // The API server doesn't check an owner's name.
        let [kind, name] = [kind, name].map(|text| sanitize(text, 253));
        Self { namespace: pod.namespace.clone().unwrap_or_default(), kind, name }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.namespace, self.kind.to_ascii_lowercase(), self.name)
    }
}

impl FromStr for Workload {
    type Err = String;

    /// Takes only one that can be rolled.
    fn from_str(text: &str) -> Result<Self, String> {
        match Vec::from_iter(text.split('/'))[..] {
            [namespace, kind, name] if is_name(namespace) && is_name(name) => {
                let kind = ROLLING_KINDS.into_iter().find(|one| one.eq_ignore_ascii_case(kind));
                let kind = kind.ok_or_else(|| {
                    format!("{text} isn't a Deployment, a StatefulSet or a DaemonSet; label its pods where they are made")
                })?;
                Ok(Self {
                    namespace: namespace.to_owned(),
                    kind: kind.to_owned(),
                    name: name.to_owned(),
                })
            }
            _ => Err(format!("{text:?} isn't NAMESPACE/KIND/NAME, such as shop/deployment/web")),
        }
    }
}
