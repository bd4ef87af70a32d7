//! `qshield scan files`.

mod archives;
mod ci;
mod lock_files;
mod programs;
mod resources;
mod settings;
mod source;
mod walk;

use serde_json::Value;

use crate::support::Sandbox;

const USES_RSA: &str = "import rsa\n\ndef make():\n    return rsa.newkeys(2048)\n";

impl Sandbox {
    #[track_caller]
    fn findings_in(&self, arguments: &str) -> Vec<Value> {
        let mut scan = self.json(&format!("scan files {arguments}"));
        serde_json::from_value(scan["findings"].take()).unwrap()
    }

    #[track_caller]
    fn paths_in(&self, arguments: &str) -> Vec<String> {
        let mut paths =
            Vec::from_iter(self.findings_in(arguments).iter().map(|one| text(one, "path")));
        paths.sort();
        paths
    }
}

fn text(finding: &Value, field: &str) -> String {
    finding[field].as_str().unwrap_or("-").to_owned()
}

/// Each line of a file ends with ` => ` and what must be found on it, if anything must. The files are
/// scanned without that, as they are and as Windows saves them.
#[track_caller]
fn assert_marked(files: &[(&str, &str)], flags: &str, describe: fn(&Value) -> String) {
    for (start, line_end) in [("", "\n"), ("\u{feff}", "\r\n")] {
        let (sandbox, mut expected) = (Sandbox::new(), Vec::new());
        for (name, marked) in files {
            let mut bare = start.to_owned();
            for (index, line) in marked.lines().enumerate() {
                let (line, marks) = line.split_once(" => ").unwrap_or((line, ""));
                expected.extend(
                    marks.split_terminator(", ").map(|mark| format!("{name}:{} {mark}", index + 1)),
                );
                bare += &format!("{line}{line_end}");
            }
            sandbox.write(name, bare);
        }
        let place =
            |one: &Value| format!("{}:{} {}", text(one, "path"), one["line"], describe(one));
        let found = Vec::from_iter(sandbox.findings_in(flags).iter().map(place));
        let lacking = |all: &[String], other: &[String]| {
            Vec::from_iter(all.iter().filter(|one| !other.contains(one)).cloned())
        };
        let (missed, wrong) = (lacking(&expected, &found), lacking(&found, &expected));
        assert!(
            missed.is_empty() && wrong.is_empty(),
            "missed {missed:#?}, and wrongly found {wrong:#?}"
        );
        assert_eq!(found.len(), expected.len());
    }
}
