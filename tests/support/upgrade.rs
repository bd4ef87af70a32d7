//! Upgrading a running gateway. All its processes write to the first one's log.

use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use super::{Gateway, Sandbox, eventually};

const UPGRADED: &str = "upgraded: process ";
const FAILED: &str = "upgrade failed";

impl Gateway {
    /// Gives the new process, once the old one accepts no more.
    #[track_caller]
    pub fn upgrade(&self) -> Pid {
        self.upgrade_from(self.pid())
    }

    #[track_caller]
    pub fn upgrade_from(&self, process: Pid) -> Pid {
        let line = self.signal_and_wait(process, UPGRADED);
        let pid = line.split_once(UPGRADED).unwrap().1.split(' ').next().unwrap();
        Pid::from_raw(pid.parse().unwrap()).unwrap()
    }

    /// Gives the line that says why.
    #[track_caller]
    pub fn fail_to_upgrade(&self) -> String {
        self.signal_and_wait(self.pid(), FAILED)
    }

    #[track_caller]
    fn signal_and_wait(&self, process: Pid, text: &str) -> String {
        let earlier = self.log().matches(text).count();
        kill_process(process, Signal::USR2).unwrap();
        self.wait_for_nth(earlier, text)
    }
}

impl Sandbox {
    /// Points the symlink `qshield` at a program, as an installer would.
    pub fn install(&self, program: impl AsRef<Path>) {
        std::os::unix::fs::symlink(program, self.path("link")).unwrap();
        std::fs::rename(self.path("link"), self.path("qshield")).unwrap();
    }

    pub fn install_qshield(&self) {
        self.install(env!("CARGO_BIN_EXE_qshield"));
    }

    /// Another process writes the file, since one that a test's thread has open can't be run.
    pub fn install_script(&self, script: &str) {
        self.write("script.txt", format!("#!/bin/sh\n{script}\n"));
        assert!(self.command("install", "script.txt script").status().unwrap().success());
        self.install(self.path("script"));
    }

    /// As `start`, through the symlink that [`Self::install`] repoints.
    pub fn start_installed(&self, arguments: &str) -> Gateway {
        self.install_qshield();
        let mut command = self.command(self.path("qshield"), arguments);
        let usual = self.qshield("");
        command.envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let gateway = Gateway::spawn(command);
        gateway.wait_for("listening on ");
        gateway
    }
}

/// Its state's letter, or nothing once it has been waited for.
pub fn process_state(pid: Pid) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// An orphan may stay a zombie, if this machine's init is slow to wait for it.
#[track_caller]
pub fn wait_until_exited(pid: Pid) {
    eventually("the process exits", || matches!(process_state(pid), None | Some('Z')));
}
