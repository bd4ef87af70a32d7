//! Real gateways, their certificates, and load to put on them.

pub(crate) mod chain;
pub(crate) mod gateway;
pub(crate) mod load;
