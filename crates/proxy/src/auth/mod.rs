//! Bearer tokens and rate limits, for HTTP listeners.

pub(crate) mod challenge;
pub(crate) mod forwarded_for;
pub(crate) mod rate_limit;
pub(crate) mod token;
pub(crate) mod token_keys;
