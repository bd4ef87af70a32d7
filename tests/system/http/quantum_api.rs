//! examples/quantum-api: its README, run as written, and its service's own checks.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

use crate::peers::{Process, bin_folder};
use crate::support::{PATIENCE, Sandbox, backend, logged};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/quantum-api");
const END_OF_STEP: &str = "== end of step ==\n";

/// Each `sh` block, with the `text` block after it or else no output.
fn steps(readme: &str) -> Vec<(&str, &str)> {
    let mut steps = Vec::new();
    for block in readme.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", output) => {
                let earlier = std::mem::replace(&mut steps.last_mut().unwrap().1, output);
                assert_eq!(earlier, "", "two outputs for one block");
            }
            (language, _) => panic!("a {language:?} block would go unchecked"),
        }
    }
    steps
}

/// Ends what a failing script leaves in the background.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = kill_process_group(self.0, Signal::KILL);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_readme_prints_what_it_shows() {
    let sandbox = Sandbox::new();
    let readme = std::fs::read_to_string(Path::new(EXAMPLE).join("README.md")).unwrap();
    let steps = steps(&readme);
    assert!(steps.iter().any(|(_, output)| !output.is_empty()));
    let script = steps.iter().map(|(commands, _)| format!("{commands}printf '{END_OF_STEP}'\n"));
    sandbox.write("readme.sh", script.collect::<String>());

    // The gateway can share a port that is bound but not listening, and nothing else can take it.
    let (reserved_port, address) = backend::dead();
    reserved_port.set_reuse_address(true).unwrap();
    let qshield_folder = Path::new(env!("CARGO_BIN_EXE_qshield")).parent().unwrap();
    let usual = std::env::var_os("PATH").unwrap();
    let path =
        [qshield_folder.to_owned(), bin_folder()].into_iter().chain(std::env::split_paths(&usual));
    let mut shell = sandbox.command("bash", "-eu");
    shell.arg(sandbox.path("readme.sh")).current_dir(EXAMPLE).process_group(0).env_clear();
    shell.env("PATH", std::env::join_paths(path).unwrap()).env("PORT", address.port().to_string());
    // So that the keys go with the sandbox, even if the script stops early.
    shell.env("TMPDIR", sandbox.path(""));

    let mut shell = Process::spawn(shell);
    let _group = Group(shell.pid());
    let report = shell.finish();
    report.assert_success();
    let printed: Vec<_> = report.output.split_terminator(END_OF_STEP).collect();
    assert_eq!(printed.len(), steps.len(), "{}", report.output);
    for ((commands, shown), printed) in steps.into_iter().zip(printed) {
        assert_eq!(printed, shown, "after:\n{commands}");
    }
}

/// The service alone, with the test in the gateway's place.
struct JobApi {
    _process: Process,
    sandbox: Sandbox,
}

impl JobApi {
    fn start() -> Self {
        let sandbox = Sandbox::new();
        let mut python = sandbox.command("python3", "");
        python.arg(Path::new(EXAMPLE).join("job_api.py")).arg("socket");
        let mut process = Process::spawn(python);
        process.wait_for("listening on ");
        Self { _process: process, sandbox }
    }

    fn ask(&self, tenant: &str, request: &str, length: usize, body: &str) -> (u16, Value) {
        let mut stream = UnixStream::connect(self.sandbox.path("socket")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let caller = format!("X-Qshield-Identity: submitter\r\nX-Qshield-Tenant: {tenant}");
        let text =
            format!("{request} HTTP/1.0\r\n{caller}\r\nContent-Length: {length}\r\n\r\n{body}");
        stream.write_all(text.as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), serde_json::from_str(body).unwrap())
    }

    fn submit(&self, tenant: &str, circuit: &str) -> (u16, Value) {
        self.ask(tenant, &format!("POST /v1/{tenant}/jobs"), circuit.len(), circuit)
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_service_counts_a_gate_on_a_register_once_for_each_qubit() {
    let circuit = "// a comment; with a semicolon\nOPENQASM 2.0; qreg a[3]; qreg b[3]; creg c[3];\n\
                   h a; cx a, b; cx a[0], b; u3(pi/2, -0.5, (1+2)^2) b[1]; barrier a, b; measure b -> c;";
    let (code, job) = JobApi::start().submit("acme", circuit);
    assert_eq!(code, 201, "{job}");
    logged(&job, json!({"qubits": 6, "gates": {"h": 3, "cx": 6, "u3": 1}, "measurements": 3}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_service_says_what_is_wrong_with_a_circuit() {
    let api = JobApi::start();
    for (statement, cause) in [
        ("h q[0]", "end the last statement"),
        ("h r[0];", "'r[0]' is in no qreg"),
        ("hq[0];", "isn't supported"),
        ("cx q[0];", "0 angles and 2 qubits"),
        ("cx q, q[1];", "different qubits"),
        ("rx(exit()) q[0];", "with numbers, pi"),
        ("creg q[1];", "declared already"),
        ("qreg r[1023];", "at most 1024"),
        ("qreg r[3]; cx q, r;", "registers of one size"),
        ("creg c[1]; measure q -> c;", "as many bits"),
        (&format!("rx({}1) q;", "-".repeat(5000)), "shorten it"),
    ] {
        let (code, answer) = api.submit("acme", &format!("OPENQASM 2.0; qreg q[2]; {statement}"));
        assert!(code == 422 && answer.to_string().contains(cause), "{statement}: {code} {answer}");
    }
    assert_eq!(api.submit("acme", "OPENQASM 3; qubit q;").0, 422);
    assert_eq!(api.ask("acme", "POST /v1/acme/jobs", (64 << 10) + 1, "").0, 413);
    assert_eq!(api.ask("acme", "GET /v1/acme/jobs", 0, "").1, json!({"jobs": []}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_service_keeps_a_bounded_queue_for_each_tenant() {
    let (api, circuit) = (JobApi::start(), "OPENQASM 2.0; qreg q[1];");
    for _ in 0..100 {
        assert_eq!(api.submit("acme", circuit).0, 201);
    }
    assert_eq!(api.submit("acme", circuit).0, 409);
    assert_eq!(api.submit("globex", circuit).0, 201);
    for request in ["GET /v1/globex/jobs/1", "DELETE /v1/globex/jobs/1", "GET /v1/acme/jobs/1"] {
        assert_eq!(api.ask("globex", request, 0, "").0, 404, "{request}");
    }
    assert_eq!(api.ask("acme", "DELETE /v1/acme/jobs/1", 0, "").0, 200);
    assert_eq!(api.submit("acme", circuit).0, 201);
}
