//! The bodies of the control API, which the server and the commands share.
//! Times are RFC 3339, and durations are text such as `24h`.

mod evidence;
mod flows;
mod keys;
mod membership;
mod policy;
mod telemetry;

use serde::{Deserialize, Serialize};

pub use self::evidence::*;
pub use self::flows::*;
pub use self::keys::*;
pub use self::membership::*;
pub use self::policy::*;
pub use self::telemetry::*;

#[derive(Debug, Deserialize, Serialize)]
pub struct ErrorBody {
    pub error: String,
    /// Nothing was done, so the request can be repeated there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub try_another_replica: bool,
    /// Of a change that would cut peers off.
    #[serde(flatten)]
    pub preview: Option<Box<Preview>>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct PeriodQuery {
    pub from: Option<String>,
    pub to: Option<String>,
}
