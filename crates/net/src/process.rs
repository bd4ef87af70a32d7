//! What a long-running command sets up once: its limits, its randomness and its threads.

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tracing::warn;

/// `workers` is one for each core if not given.
pub fn prepare_process(workers: Option<usize>) -> Result<Runtime> {
    raise_descriptor_limit();
    qshield_crypto::seed_random()?;
    runtime(workers).context("can't start the worker threads")
}

fn runtime(workers: Option<usize>) -> std::io::Result<Runtime> {
    let workers =
        workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    if workers == 1 {
        Builder::new_current_thread().enable_all().build()
    } else {
        Builder::new_multi_thread().worker_threads(workers).enable_all().build()
    }
}

/// Each connection takes two descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("can't raise the limit on open files: {error}");
    }
}
