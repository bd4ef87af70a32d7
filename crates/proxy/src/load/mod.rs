//! Turning settings into services, by reading the files that they name.

pub(crate) mod acme;
pub(crate) mod crl_download;
pub(crate) mod crls;
pub(crate) mod deadline;
pub(crate) mod endpoints;
pub(crate) mod file_cache;
pub(crate) mod fleet_config;
pub(crate) mod prepare;
pub(crate) mod reload;
mod tls;
pub(crate) mod token_fetch;
pub(crate) mod watched;
pub(crate) mod window_advice;
