//! What two releases of qshield say to each other. A change that an earlier release would misread
//! needs a new [`VERSION`].
//!
//! | From | Message | Meaning |
//! |---|---|---|
//! | New | [`Hello`] | It is a qshield that can take over |
//! | Old | [`Offer`] | The listening sockets, and a node's state. Its agent is paused from here on |
//! | New | [`Progress::Ready`] | It has done all that can fail, and accepted no client |
//! | Old | [`Commit`] | It may accept clients |
//! | New | [`Progress::Serving`] | It does. Only now does the old process stop accepting |
//!
//! From then on, the newest process sends [`Order`]s, and each old one sends [`Reply`]s.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::node::Snapshot;
use crate::telemetry::usage::ExportedCounts;

pub(crate) const VERSION: u32 = 1;
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Deserialize, Serialize)]
pub(crate) struct Hello {
    pub(crate) versions: Vec<u32>,
    pub(crate) pid: u32,
    pub(crate) release: String,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Offer {
    pub(crate) version: u32,
    /// The path that the next upgrade starts.
    pub(crate) program: OsString,
    /// How many upgrades will have led to the new process.
    pub(crate) generation: u32,
    /// What each descriptor that comes with this message is.
    pub(crate) descriptors: Vec<Descriptor>,
    pub(crate) node: Option<Snapshot>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Descriptor {
    Listener {
        is_admin: bool,
        /// The settings asked for port 0.
        is_ephemeral: bool,
        /// A Unix socket whose file the last process must remove.
        owns_file: bool,
    },
    /// From socket activation, whether or not a listener uses it.
    Activated,
    /// The BPF link behind `initial_window`.
    WindowHook,
    HomeLock,
}

#[derive(Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Progress {
    Ready,
    Serving,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Commit {
    /// Oldest first, each with the bytes of its replies that were read and not yet handled. The channel
    /// to each comes with this message.
    pub(crate) earlier: Vec<(ProcessInfo, Vec<u8>)>,
    pub(crate) sender: ProcessInfo,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct ProcessInfo {
    pub(crate) pid: u32,
    pub(crate) version: u32,
    /// It is the first process, and stays to the end because a supervisor may be watching it.
    pub(crate) stays: bool,
    pub(crate) is_drained: bool,
    /// Orders that it has yet to answer.
    pub(crate) unanswered: u32,
}

/// Each is answered with [`Reply::Done`].
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case", tag = "order")]
pub(crate) enum Order {
    Ping,
    /// The newest process has accepted the files that have this digest.
    Reload {
        files: String,
    },
    /// It has applied this from its fleet.
    Enforce {
        node: Snapshot,
    },
    ReopenLog,
    Stop {
        at_once: bool,
    },
    /// The newest process is exiting with this error.
    Abort {
        error: String,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Done,
    /// It has no connections left.
    Drained,
    /// It got this signal, which is meant for the whole service.
    Signal(Request),
    /// Handshakes that it has made, for the node's next report.
    Usage(ExportedCounts),
}

/// What an operator asks of a gateway with a signal.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Reload,
    ReopenLog,
    Upgrade,
    Stop { at_once: bool },
}
