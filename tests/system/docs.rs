//! The guides that work on one machine, run as written.

use std::net::TcpStream;
use std::path::Path;

use crate::support::{Gateway, Sandbox, eventually, in_own_network};

/// Runs each `sh` block. A `text` block quotes the last command's output, and only then may it fail.
fn run_guide(page: &str) {
    let sandbox = Sandbox::new();
    let folder = Path::new(env!("CARGO_BIN_EXE_qshield")).parent().unwrap();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let shell = |line: &str| {
        let mut command = sandbox.command("bash", "-c");
        command.arg(format!("exec {line}")).env("PATH", &path).env("no_proxy", "*");
        command
    };
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(page)).unwrap();
    let (mut running, mut printed, mut failure) = (Vec::new(), String::new(), None);
    for block in page.replace("\\\n", "").split("```").skip(1).step_by(2) {
        let (language, text) = block.split_once('\n').unwrap();
        if language == "text" {
            assert!(printed.contains(text.trim()), "{text} isn't in {printed}");
            failure = None;
        }
        for line in text.lines().filter(|_| language == "sh") {
            assert_eq!(failure, None);
            let Some(line) = line.strip_suffix(" &") else {
                let done = shell(line).output().unwrap();
                printed = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
                failure = (!done.status.success()).then(|| format!("{line}: {printed}"));
                continue;
            };
            let process = Gateway::spawn(shell(line));
            if line.starts_with("qshield") {
                process.wait_for("listening on ");
            } else {
                let port: u16 = line.rsplit(' ').next().unwrap().parse().unwrap();
                eventually("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
            }
            running.push(process);
        }
    }
    assert!(failure.is_none() && !running.is_empty(), "{failure:?}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_command_works_and_prints_what_the_guide_quotes() {
    in_own_network("", || {
        run_guide("docs/getting-started/first-migration.md");
        for page in [
            "protect-a-service",
            "mtls",
            "run-a-ca",
            "canary-rollout",
            "run-replicas",
            "rotate-fleet-keys",
        ] {
            run_guide(&format!("docs/how-to/{page}.md"));
        }
    });
}
