//! What a gateway reports: outcomes, the access log, metrics, and a fleet's usage counters.

pub(crate) mod access_line;
pub(crate) mod access_log;
mod line_writer;
pub(crate) mod metrics;
pub(crate) mod node_status;
pub(crate) mod outcome;
pub(crate) mod path_watch;
pub(crate) mod renewals;
pub(crate) mod usage;
