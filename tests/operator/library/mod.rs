//! The commands over the library: keys, files, signatures and tokens.
#![expect(deprecated, reason = "classical files are what there is to refuse and to rewrap")]

mod files;
mod keys;
mod outputs;
mod rewrap;
mod signing;

use std::fs::File;

use crate::support::Sandbox;

impl Sandbox {
    /// Makes NAME.key and NAME.pub.
    fn key_pair(&self, name: &str, algorithm: &str) {
        self.ok(&format!("key generate --algorithm {algorithm} --out {name}.key"));
        self.write(&format!("{name}.pub"), self.ok(&format!("key public {name}.key")));
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = self.path(folder).read_dir().unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Runs commands joined by real pipes, the first reading `input`, and gives the last one's output.
    #[track_caller]
    fn pipeline(&self, input: &str, commands: &[&str]) -> Vec<u8> {
        let script: Vec<_> = commands.iter().map(|command| format!("\"$0\" {command}")).collect();
        let mut shell = self.command("bash", "-o pipefail -c");
        shell.arg(script.join(" | ")).arg(env!("CARGO_BIN_EXE_qshield"));
        let done = shell.stdin(File::open(self.path(input)).unwrap()).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        done.stdout
    }
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn the_manuals_commands_run() {
    let (sandbox, manual) =
        (Sandbox::new(), include_str!("../../../docs/how-to/keys-and-files.md"));
    sandbox.write("data/file", "contents");
    let blocks = manual.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    let script = blocks.collect::<String>().replace("/srv/backups", ".");
    let start = "qshield() { \"$0\" \"$@\"; }; qshield key generate --algorithm X25519 -o old.key";
    let mut shell = sandbox.command("bash", "-e -o pipefail -c");
    let done = shell
        .arg(format!("{start}\n{script}"))
        .arg(env!("CARGO_BIN_EXE_qshield"))
        .output()
        .unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    assert!(String::from_utf8(done.stdout).unwrap().contains("user-42"));
}
