//! What a node of a fleet tells its own operator.

use std::time::SystemTime;

use serde_json::json;

pub struct NodeStatus {
    pub name: String,
    pub instance: String,
    pub revision: u32,
    pub step: &'static str,
    pub policy: String,
    /// The one that it is connected to.
    pub control_plane: Option<String>,
    pub certificate_expires: SystemTime,
}

impl NodeStatus {
    pub(crate) fn to_json(&self) -> String {
        let left = self.certificate_expires.duration_since(SystemTime::now()).unwrap_or_default();
        let fields = json!({
            "schema": 1,
            "name": self.name,
            "instance": self.instance,
            "revision": self.revision,
            "step": self.step,
            "policy": self.policy,
            "control_plane": self.control_plane,
            "certificate_expires": humantime::format_rfc3339_seconds(self.certificate_expires).to_string(),
            "certificate_seconds_left": left.as_secs(),
        });
        format!("{fields}\n")
    }
}
