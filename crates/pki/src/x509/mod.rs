//! Reading certificates, CRLs and signing requests.

pub(crate) mod certificate;
pub(crate) mod chain_summary;
pub(crate) mod claims;
pub(crate) mod crl;
pub(crate) mod crl_scope;
pub(crate) mod fingerprint;
pub(crate) mod node_id;
pub(crate) mod pem;
mod pss_keys;
pub(crate) mod public_key;
pub(crate) mod rejection;
pub(crate) mod relaxed;
pub(crate) mod request;
pub(crate) mod signed;
pub(crate) mod subject;
mod trust_settings;
