use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Gateway, backend};

/// A scratch folder. Commands run in it, with `home/` in it as their home.
pub struct Sandbox {
    folder: tempfile::TempDir,
    has_own_clock: bool,
    keeps_timers: bool,
    /// For every command.
    pub environment: Vec<(&'static str, OsString)>,
}

#[derive(Debug)]
pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Runs a command that ends by itself.
    pub fn run(command: Command) -> Self {
        let mut process = Gateway::spawn(command);
        // Read meanwhile, since a long result would fill the pipe.
        let stdout = process.read_stdout();
        let code = process.wait_for_exit();
        Self { code, stdout: stdout.join().unwrap(), stderr: process.log() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            has_own_clock: false,
            keeps_timers: false,
            environment: Vec::new(),
        }
    }

    /// Its qshields take their time from libfaketime, so that no test waits a limit out.
    pub fn with_own_clock() -> Self {
        let sandbox = Self { has_own_clock: true, ..Self::new() };
        sandbox.set_clock("+0");
        sandbox
    }

    /// Its qshields start from this date, by libfaketime. Their timers run as usual.
    pub fn at_date(date: &str) -> Self {
        let sandbox = Self { keeps_timers: true, ..Self::with_own_clock() };
        let offset =
            date.parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
        sandbox.set_clock(&format!("{:+}", offset.as_secs()));
        sandbox
    }

    /// `+9` is nine seconds ahead, and `+0 x9` nine times as fast. A process that sleeps sees the
    /// change only once it wakes.
    pub fn set_clock(&self, setting: &str) {
        self.write("clock", setting);
    }

    /// The clock gains this much at each reading.
    pub fn step_clock(&self, seconds: f64) {
        // libfaketime counts readings in files that are named after the process. If a killed one
        // with the same ID has left its own behind, it silently gives the real time.
        for name in fs::read_dir("/dev/shm").unwrap().map(|file| file.unwrap().file_name()) {
            let id = name.to_str().and_then(|name| name.strip_prefix("sem.faketime_sem_"));
            if let Some(id) = id.filter(|id| !Path::new("/proc").join(id).exists()) {
                _ = fs::remove_file(format!("/dev/shm/faketime_shm_{id}"));
                _ = fs::remove_file(format!("/dev/shm/sem.faketime_sem_{id}"));
            }
        }
        self.set_clock(&format!("+0 i{seconds}"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let (path, draft) = (self.path(name), self.path("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// Copies in a file or a folder of `tests/stored`.
    pub fn copy_stored(&self, from: &str, to: &str) {
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(from);
        fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        assert!(self.command("cp", "-RT").arg(stored).arg(to).status().unwrap().success());
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        self.read(name).parse().unwrap()
    }

    pub fn mode(&self, name: &str) -> u32 {
        self.path(name).metadata().unwrap().permissions().mode() & 0o777
    }

    /// Any program, with `arguments` split at spaces.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.folder.path())
            .stdin(Stdio::null());
        command.env("QSHIELD_HOME", self.path("home")).envs(self.environment.clone());
        command
    }

    pub fn qshield(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_qshield"), arguments);
        if self.has_own_clock {
            command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
            command.env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
            command.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DISABLE_SHM", "1");
            command.envs(self.keeps_timers.then_some(("FAKETIME_DONT_FAKE_MONOTONIC", "1")));
        }
        command
    }

    /// As on a disk that is full once a file has this many bytes.
    pub fn qshield_with_room(&self, bytes: usize, arguments: &str) -> Command {
        let limit = format!("--ignore-signal=XFSZ prlimit --fsize={bytes}:");
        let mut command = self.command("env", &limit);
        command.arg(env!("CARGO_BIN_EXE_qshield")).args(arguments.split_whitespace());
        command
    }

    pub fn run(&self, arguments: &str) -> Finished {
        Finished::run(self.qshield(arguments))
    }

    /// Runs a command that must succeed, and gives its output.
    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        let finished = self.run(arguments);
        assert_eq!(finished.code, 0, "{arguments}: {finished:?}");
        finished.stdout
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} --format json"))).unwrap()
    }

    /// Runs a command that must fail with this in its message.
    #[track_caller]
    pub fn fails(&self, arguments: &str, code: i32, message: &str) -> Finished {
        let done = self.run(arguments);
        assert!(done.code == code && done.stderr.contains(message), "{arguments}: {done:?}");
        done
    }

    /// For a command that the test will kill.
    pub fn spawn_quietly(&self, arguments: &str) -> Child {
        self.qshield(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    }

    /// Starts a qshield command, and waits until it listens.
    pub fn start(&self, arguments: &str) -> Gateway {
        let gateway = Gateway::spawn(self.qshield(arguments));
        gateway.wait_for("listening on ");
        gateway
    }

    /// `serve` on a free port, with the admin listener on another.
    pub fn serve(&self, flags: &str) -> Gateway {
        self.start(&format!("serve --listen 0 --admin 0 {flags}"))
    }

    /// [`Self::serve`] in front of a service that echoes.
    pub fn serve_echo(&self, flags: &str) -> Gateway {
        self.serve(&format!("--to {} {flags}", backend::echo()))
    }

    /// `connect` on a free port, with the admin listener on another.
    pub fn connect(&self, flags: &str) -> Gateway {
        self.start(&format!("connect --listen 0 --admin 0 {flags}"))
    }
}
