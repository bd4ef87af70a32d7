//! Requests that are refused.

use anyhow::Result;

/// A request that was understood and turned down. Any other error is the control plane's own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Refused(pub(crate) String);

pub(crate) fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(refusal(why))
}

pub(crate) fn refusal(why: impl ToString) -> anyhow::Error {
    Refused(why.to_string()).into()
}

pub(crate) fn check_period_holds(count: usize, most: usize, what: &str) -> Result<()> {
    if count > most {
        return refuse(format!("the period has over {most} {what}; choose a shorter one"));
    }
    Ok(())
}
