//! Logging a repeated job only when it starts to fail, and when it works again.

use anyhow::Result;
use tracing::{error, info};

pub(crate) struct FailureLog {
    job: &'static str,
    is_failing: bool,
}

impl FailureLog {
    pub(crate) fn new(job: &'static str) -> Self {
        Self { job, is_failing: false }
    }

    /// Says whether it worked.
    pub(crate) fn note(&mut self, result: Result<()>) -> bool {
        match (&result, self.is_failing) {
            (Err(cause), false) => error!("can't {}, and will keep trying: {cause:#}", self.job),
            (Ok(()), true) => info!("can {} again", self.job),
            _ => {}
        }
        self.is_failing = result.is_err();
        result.is_ok()
    }
}
