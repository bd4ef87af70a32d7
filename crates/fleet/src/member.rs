//! Who a node is.

use qshield_pki::NodeId;
use serde::{Deserialize, Serialize};

use crate::clock::Millis;
use crate::mesh::PodRef;
use crate::names::Labels;

/// What enrolment fixes of a node. The node can prove it to a control plane that has no record of it,
/// as after a restore.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Member {
    pub name: String,
    pub labels: Labels,
    /// A single node's ID is a hash of this and the fields above. A replica's is too short for that, so
    /// here it has the control plane's seal on the other fields.
    pub nonce: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<Replica>,
}

/// One of the processes that share a name.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Replica {
    #[serde(with = "as_text")]
    pub node_id: NodeId,
    /// The SLH-DSA key that signs its requests for certificates. Sealing it costs far less than
    /// certifying it would.
    #[serde(with = "crate::base64")]
    pub renewal_key: Vec<u8>,
    /// When its latest certificates expire.
    pub expires: Millis,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Box<PodRef>>,
}

impl Member {
    pub fn node_id(&self) -> NodeId {
        if let Some(replica) = &self.replica {
            return replica.node_id;
        }
        let text = serde_json::json!([self.name, self.labels, self.nonce]).to_string();
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes());
        NodeId::new(hash.as_ref().first_chunk().copied().unwrap_or_default())
    }

    pub fn is_replica(&self) -> bool {
        self.replica.is_some()
    }

    pub fn is_pod(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| replica.pod.is_some())
    }

    /// Unique in the fleet.
    pub fn listed_name(&self) -> String {
        match &self.replica {
            Some(replica) => format!("{}/{}", self.name, replica.node_id.instance()),
            None => self.name.clone(),
        }
    }
}

mod as_text {
    use qshield_pki::NodeId;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(id: &NodeId, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(id)
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<NodeId, D::Error> {
        String::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
