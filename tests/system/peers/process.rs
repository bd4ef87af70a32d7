//! A peer's process, and what it prints.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::PATIENCE;

/// A running peer, with its standard output and error read as one. It is killed when dropped.
pub struct Process {
    child: Child,
    chunks: Receiver<Vec<u8>>,
    output: Vec<u8>,
    description: String,
}

/// How a peer ended, and all that it printed.
pub struct Report {
    pub succeeded: bool,
    pub output: String,
    description: String,
}

impl Process {
    /// Starts a peer that the test can type to.
    pub fn spawn(command: Command) -> Self {
        Self::spawn_with_input(command, Stdio::piped())
    }

    pub fn spawn_with_input(mut command: Command, input: impl Into<Stdio>) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let description = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (mut reader, writer) = std::io::pipe().unwrap();
        command.stdin(input).stdout(writer.try_clone().unwrap()).stderr(writer);
        let child =
            command.spawn().unwrap_or_else(|error| panic!("can't start {description}: {error}"));
        let (sender, chunks) = mpsc::channel();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(count @ 1..) = reader.read(&mut buffer) {
                let _ = sender.send(buffer[..count].to_vec());
            }
        });
        Self { child, chunks, output: Vec::new(), description }
    }

    /// Runs a peer that ends by itself.
    pub fn run(command: Command) -> Report {
        Self::spawn(command).finish()
    }

    pub fn type_line(&mut self, line: &str) {
        // A peer that was refused may be gone already, which its report will show.
        let _ = self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes());
    }

    /// Waits until the peer prints this text, or ends without it.
    pub fn prints(&mut self, text: &str) -> bool {
        self.prints_times(1, text)
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        self.wait_for_times(1, text);
    }

    #[track_caller]
    pub fn wait_for_times(&mut self, times: usize, text: &str) {
        assert!(self.prints_times(times, text), "the peer ended without printing {text:?}");
    }

    /// What has been waited for so far, and perhaps more.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Closes the peer's input, and waits for it to end.
    pub fn finish(&mut self) -> Report {
        drop(self.child.stdin.take());
        while self.read_more() {}
        let succeeded = self.child.wait().unwrap().success();
        Report { succeeded, output: self.output(), description: self.description.clone() }
    }

    fn prints_times(&mut self, times: usize, text: &str) -> bool {
        while self.output().matches(text).count() < times {
            if !self.read_more() {
                return false;
            }
        }
        true
    }

    fn read_more(&mut self) -> bool {
        match self.chunks.recv_timeout(PATIENCE) {
            Ok(chunk) => self.output.extend(chunk),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("{} went silent", self.description),
        }
        true
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            self.output.extend(self.chunks.try_iter().flatten());
            eprintln!("{} printed:\n{}", self.description, self.output());
        }
    }
}

impl Report {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.check(self.succeeded, "failed")
    }

    #[track_caller]
    pub fn assert_failure(&self) -> &Self {
        self.check(!self.succeeded, "should have failed")
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        self.check(self.output.contains(text), &format!("didn't print {text:?}"))
    }

    #[track_caller]
    pub fn assert_never_says(&self, text: &str) -> &Self {
        self.check(!self.output.contains(text), &format!("printed {text:?}"))
    }

    #[track_caller]
    fn check(&self, holds: bool, complaint: &str) -> &Self {
        assert!(holds, "{} {complaint}:\n{}", self.description, self.output);
        self
    }
}
