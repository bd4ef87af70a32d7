//! What an operator asked for, by flags or in a file. Nothing here opens a socket or loads a certificate.

pub(crate) mod acme;
pub(crate) mod balancing;
pub(crate) mod file;
pub(crate) mod http;
pub(crate) mod intercept;
pub(crate) mod links;
pub(crate) mod mesh;
pub mod settings;
mod values;
pub(crate) mod warnings;
