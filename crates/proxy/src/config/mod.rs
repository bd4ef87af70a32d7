//! What an operator asked for, by flags or in a file. Nothing here opens a socket or loads a certificate.

pub(crate) mod acme;
pub(crate) mod balancing;
pub(crate) mod file;
pub(crate) mod http;
pub(crate) mod http_ambiguity;
pub(crate) mod http_headers;
pub(crate) mod http_path;
pub(crate) mod http_quota;
pub(crate) mod http_rule;
pub(crate) mod intercept;
pub(crate) mod links;

pub(crate) mod mesh;
pub mod settings;
pub(crate) mod warnings;
