//! An `nft` that keeps running, and so can own tables: the kernel ties those to its netlink socket.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;

use super::firewall::{TIME_LIMIT, failure, spawn, too_slow};

/// `nft` says nothing when a command succeeds. So this follows each, and its answer marks the end.
const PROBE: &str = "describe tcp dport";
const PROBE_ANSWER: &str = "payload expression";

/// It ends when this is dropped, or at the end of its input if this process dies.
pub struct NftSession {
    child: Child,
    input: PipeWriter,
    /// For each command, its first error.
    results: Receiver<Option<String>>,
    has_ended: bool,
}

impl NftSession {
    /// `on_exit` is called from another thread.
    pub fn start(on_exit: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let ((its_input, input), (output, its_output)) = (io::pipe()?, io::pipe()?);
        let (sender, results) = mpsc::sync_channel(1);
        thread::Builder::new().spawn(move || {
            read_results(output, sender);
            on_exit();
        })?;
        let mut command = Command::new("nft");
        // With a home, it would keep a history file there.
        command.arg("--interactive").env("HOME", "/dev/null");
        command.stdin(its_input).stdout(its_output.try_clone()?).stderr(its_output);
        Ok(Self { child: spawn(&mut command, "nftables")?, input, results, has_ended: false })
    }

    /// The kernel applies all of the line, or none.
    pub fn run(&mut self, line: String) -> io::Result<()> {
        let mut input = self.input.try_clone()?;
        thread::Builder::new().spawn(move || writeln!(input, "{line}\n{PROBE}"))?;
        match self.results.recv_timeout(TIME_LIMIT) {
            Ok(None) => Ok(()),
            Ok(Some(error)) => Err(failure("nft", "nftables", &error)),
            Err(silence) => {
                self.has_ended = true;
                let _ = self.child.kill();
                Err(match silence {
                    RecvTimeoutError::Timeout => too_slow("nft"),
                    RecvTimeoutError::Disconnected => io::Error::other(
                        "`nft --interactive` ended; run it by hand to see whether this build has that mode",
                    ),
                })
            }
        }
    }

    pub fn is_running(&mut self) -> bool {
        // Its output ends a moment before it can be waited for.
        self.has_ended |= self.results.try_recv() == Err(mpsc::TryRecvError::Disconnected);
        !self.has_ended
    }
}

impl Drop for NftSession {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn read_results(output: PipeReader, results: SyncSender<Option<String>>) {
    let mut error = None;
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        if line.contains(PROBE_ANSWER) {
            if results.send(error.take()).is_err() {
                return;
            }
        } else if line.contains("Error") {
            error.get_or_insert(line);
        }
    }
}
