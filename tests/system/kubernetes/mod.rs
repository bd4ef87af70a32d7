//! qshield against a real Kubernetes API server.

mod chart;
mod cluster;
mod enrolment;
mod image;
mod pods;
mod policies;
mod proposals;
mod scan;
mod traffic;
