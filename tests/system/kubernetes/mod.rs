//! qshield against a real Kubernetes API server.

mod cluster;
mod scan;
