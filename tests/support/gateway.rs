use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{PATIENCE, assert_reason, eventually};

/// A running qshield and all that it has logged. It is killed when dropped.
pub struct Gateway {
    child: Child,
    log: Arc<(Mutex<Log>, Condvar)>,
}

#[derive(Default)]
struct Log {
    lines: Vec<String>,
    ended: bool,
}

impl Gateway {
    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let log = Arc::<(Mutex<Log>, Condvar)>::default();
        let shared = log.clone();
        std::thread::spawn(move || {
            for line in stderr.lines() {
                shared.0.lock().unwrap().lines.push(line.unwrap());
                shared.1.notify_all();
            }
            shared.0.lock().unwrap().ended = true;
            shared.1.notify_all();
        });
        Self { child, log }
    }

    /// The first listener's address.
    pub fn address(&self) -> SocketAddr {
        self.listener(0)
    }

    /// In the order that they opened: a file's `[[serve]]` tables, then its `[[connect]]` tables.
    pub fn listener(&self, index: usize) -> SocketAddr {
        self.address_after(index, "listening on ")
    }

    pub fn log(&self) -> String {
        self.log.0.lock().unwrap().lines.join("\n")
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_nth(0, text)
    }

    /// Waits for a line with this text, counting from 0.
    #[track_caller]
    pub fn wait_for_nth(&self, index: usize, text: &str) -> String {
        let find =
            |log: &Log| log.lines.iter().filter(|line| line.contains(text)).nth(index).cloned();
        let log = self.wait_while(|log| find(log).is_none() && !log.ended);
        let (found, all) = (find(&log), log.lines.join("\n"));
        drop(log);
        found.unwrap_or_else(|| panic!("no line {index} with {text:?} in:\n{all}"))
    }

    /// The same for a line of JSON.
    #[track_caller]
    pub fn json_line(&self, index: usize, text: &str) -> Value {
        self.wait_for_nth(index, text).parse().unwrap()
    }

    /// Waits for an access log line, counting from 0. Lines come as connections end.
    #[track_caller]
    pub fn access(&self, index: usize) -> Value {
        self.json_line(index, "{\"schema\"")
    }

    /// Waits for the first access log line with this outcome.
    #[track_caller]
    pub fn outcome(&self, outcome: &str) -> Value {
        self.json_line(0, &format!("\"outcome\":\"{outcome}\""))
    }

    /// That line's reason has this text in it.
    #[track_caller]
    pub fn assert_outcome(&self, outcome: &str, reason: &str) {
        assert_reason(&self.outcome(outcome), outcome, reason);
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.address_after(0, "metrics on ")
    }

    /// The admin listener's whole response.
    pub fn admin(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(self.admin_address()).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: admin\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    /// Sums a metric over the series that have this text in their labels.
    pub fn metric(&self, name: &str, labels: &str) -> u64 {
        let page = self.admin("/metrics");
        let series = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(labels));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &str, value: u64) {
        eventually(&format!("{name} with {labels:?} is {value}"), || {
            self.metric(name, labels) == value
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
        if signal == Signal::STOP {
            // On a busy machine, its threads may serve a while longer.
            let threads =
                || std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
            let is_stopped = |thread: std::fs::DirEntry| {
                std::fs::read_to_string(thread.path().join("stat"))
                    .is_ok_and(|stat| stat.contains(") T "))
            };
            eventually("it has stopped", || threads().all(is_stopped));
        }
    }

    /// As `kill -9` does. Returns once it is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn wait_for_exit(&mut self) -> i32 {
        // A command that derives a dozen keys from a passphrase is slow on a busy machine.
        let ended = (0..4).any(|_| self.wait_while(|log| !log.ended).ended);
        assert!(ended, "still running:\n{}", self.log());
        self.child.wait().unwrap().code().unwrap()
    }

    pub fn stdout(&mut self) -> String {
        self.read_stdout().join().unwrap()
    }

    pub(super) fn read_stdout(&mut self) -> std::thread::JoinHandle<String> {
        let pipe = self.child.stdout.take().unwrap();
        std::thread::spawn(|| std::io::read_to_string(pipe).unwrap())
    }

    fn wait_while(&self, waiting: impl FnMut(&mut Log) -> bool) -> MutexGuard<'_, Log> {
        self.log.1.wait_timeout_while(self.log.0.lock().unwrap(), PATIENCE, waiting).unwrap().0
    }

    fn address_after(&self, index: usize, text: &str) -> SocketAddr {
        let line = self.wait_for_nth(index, text);
        line.split_once(text).unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("qshield logged:\n{}", self.log());
        }
    }
}
