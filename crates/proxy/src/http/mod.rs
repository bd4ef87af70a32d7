//! HTTP listeners: who is calling, whether they may, and passing the request on.

pub(crate) mod body;
pub(crate) mod caller;
pub(crate) mod client_io;
pub(crate) mod config_snapshot;
pub(crate) mod connection_state;
pub(crate) mod exchange;
pub(crate) mod forward;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod headers;
pub(crate) mod http_connection;
pub(crate) mod login;
pub(crate) mod refusal;
pub(crate) mod request_line;

use std::sync::Arc;
use std::time::Duration;

use crate::auth::rate_limit::{Quota, RateLimiter};
use crate::auth::token::TokenIssuer;
use crate::config::http::UpstreamHttp;
use crate::config::http_rule::Rule;
use crate::upstream::Upstreams;
use crate::upstream::http_pool::Pool;

pub(crate) const HTTP1: &str = "http/1.1";
pub(crate) const HTTP2: &str = "h2";

/// What a route adds when its listener speaks HTTP.
pub(crate) struct HttpRoute {
    pub(crate) rules: Vec<Rule>,
    pub(crate) quotas: Vec<Quota>,
    pub(crate) rate_limiter: Arc<RateLimiter>,
    pub(crate) token_issuer: Option<TokenIssuer>,
    pub(crate) upstream_http: UpstreamHttp,
    pub(crate) reuses_after_body: bool,
    pub(crate) response_timeout: Option<Duration>,
    /// The route's upstreams again, asked for HTTP/2.
    pub(crate) http2_upstreams: Upstreams,
    pub(crate) pool: Pool,
}
