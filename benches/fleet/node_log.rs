//! Reads the nodes' log, which is how a node says that it listens and that it has attached.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::{Span, info_span};

use crate::warnings::Warnings;

/// The longest that no node may make progress.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct NodeLog {
    heard: Mutex<Heard>,
    news: Condvar,
    pub(crate) warnings: Warnings,
}

/// By each node's index.
#[derive(Default)]
struct Heard {
    listeners: HashMap<usize, SocketAddr>,
    /// Since they were last taken.
    attachments: HashMap<usize, Attachment>,
    failure: Option<String>,
}

/// A new control channel.
pub(crate) struct Attachment {
    pub(crate) at: Instant,
    pub(crate) group: String,
}

/// Marks what is logged inside it as this node's.
pub(crate) fn span(index: usize) -> Span {
    info_span!("node", index)
}

impl NodeLog {
    pub(crate) fn install() -> Arc<Self> {
        let log = Arc::<Self>::default();
        tracing_subscriber::fmt()
            .with_writer(log.clone())
            .with_target(false)
            .with_ansi(false)
            .init();
        log
    }

    pub(crate) fn clear(&self) {
        *self.heard() = Heard::default();
        self.warnings.clear();
    }

    /// Ends every wait.
    pub(crate) fn fail(&self, why: String) {
        self.heard().failure.get_or_insert(why);
        self.news.notify_all();
    }

    pub(crate) fn check_none_stopped(&self) -> Result<()> {
        self.heard().failure.as_ref().map_or(Ok(()), |why| bail!("{why}"))
    }

    pub(crate) fn listener(&self, index: usize) -> Result<SocketAddr> {
        self.heard()
            .listeners
            .get(&index)
            .copied()
            .with_context(|| format!("node {index} isn't listening"))
    }

    /// Waits until this many different nodes have attached.
    pub(crate) fn await_attachments(&self, count: usize) -> Result<()> {
        let mut heard = self.heard();
        loop {
            let so_far = heard.attachments.len();
            if let Some(why) = &heard.failure {
                bail!("{why}");
            } else if so_far >= count {
                return Ok(());
            }
            let is_still =
                |now: &mut Heard| now.attachments.len() == so_far && now.failure.is_none();
            let wait = self.news.wait_while_for(&mut heard, is_still, PATIENCE);
            ensure!(!wait.timed_out(), "only {so_far} of {count} nodes attached");
        }
    }

    pub(crate) fn take_attachments(&self) -> Vec<Attachment> {
        self.heard().attachments.drain().map(|(_, attachment)| attachment).collect()
    }

    fn read(&self, line: &str) -> Option<()> {
        let after = |mark: &str| line.split_once(mark)?.1.split([' ', '}', '\n']).next();
        let index = after("node{index=")?.parse().ok()?;
        if line.contains("following the control plane") {
            let attachment = Attachment { at: Instant::now(), group: after(" over ")?.to_owned() };
            self.heard().attachments.insert(index, attachment);
            self.news.notify_all();
        } else {
            let address = after("listening on ")?.parse().ok()?;
            self.heard().listeners.insert(index, address);
        }
        Some(())
    }

    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock()
    }
}

/// Each write is one whole line.
impl Write for &NodeLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        if line.contains(" INFO ") {
            self.read(&line);
        } else {
            self.warnings.note("nodes", line.trim_end());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
