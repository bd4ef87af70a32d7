//! What nodes report: collecting and storing it, and the alerts and targets that use it.

pub(crate) mod alerts;
pub(crate) mod collect;
pub(crate) mod ingest;
pub(crate) mod targets;
