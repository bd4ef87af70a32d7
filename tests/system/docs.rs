//! docs/guide.md, run as written.

use std::net::TcpStream;

use crate::support::{Gateway, Sandbox, eventually, in_own_network};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_command_works_and_prints_what_the_guide_quotes() {
    in_own_network("", || {
        let sandbox = Sandbox::new();
        let folder = std::path::Path::new(env!("CARGO_BIN_EXE_qshield")).parent().unwrap();
        let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
        let shell = |line: &str| {
            let mut command = sandbox.command("bash", "-c");
            command.arg(format!("exec {line}")).env("PATH", &path).env("no_proxy", "*");
            command
        };
        let (mut running, mut printed, mut quotes) = (Vec::new(), String::new(), 0);
        for block in include_str!("../../docs/guide.md").split("```").skip(1).step_by(2) {
            let (language, text) = block.split_once('\n').unwrap();
            if language == "text" {
                assert!(printed.contains(text.trim()), "{text} isn't in {printed}");
                quotes += 1;
                continue;
            }
            for line in text.lines() {
                let Some(line) = line.strip_suffix(" &") else {
                    let done = shell(line).output().unwrap();
                    assert!(done.status.success(), "{line}: {done:?}");
                    printed = String::from_utf8(done.stdout).unwrap();
                    continue;
                };
                let process = Gateway::spawn(shell(line));
                match line.starts_with("qshield") {
                    true => drop(process.wait_for("listening on ")),
                    false => {
                        eventually("it serves", || TcpStream::connect("127.0.0.1:8080").is_ok())
                    }
                }
                running.push(process);
            }
        }
        assert!(quotes > 0);
    });
}
