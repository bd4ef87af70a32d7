//! The commands that run a gateway, and the flags that they share.

mod acme_flags;
pub(crate) mod balance_flags;
pub(crate) mod connect;
pub(crate) mod http_flags;
pub(crate) mod intercept;
pub(crate) mod join;
pub(crate) mod link_flags;
pub(crate) mod listener_flags;
pub(crate) mod run;
pub(crate) mod serve;

use qshield_proxy::settings::Conflict;

/// Exits as for any other bad usage.
pub(crate) fn usage(subcommand: &str, Conflict(key, problem): Conflict) -> ! {
    crate::bad_usage(subcommand, &format!("--{}: {problem}", key.replace('_', "-")))
}
