//! qshield against a real Kubernetes API server.

mod cluster;
mod enrolment;
mod pods;
mod policies;
mod proposals;
mod scan;
mod traffic;
