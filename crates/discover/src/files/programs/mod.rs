//! Whether a compiled program or a runtime can do post-quantum TLS. Nothing here runs one.

mod group_numbers;
mod links;
mod marks;
mod stack;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use marks::Marks;
use qshield_findings::{Kind, Status, Use};
use stack::{HYBRID, Stack};

use super::Rules;
use super::detection::{AlgorithmInfo, Detection};
use super::platform::text_of;
use super::reader::Entry;
use super::scope::Scope;
use crate::pattern::{Pattern, group};

pub(super) use links::judge;

const MAX_NEEDS: usize = 256;

static PYTHON_MODULE: Pattern = Pattern::new(r"\A_ssl\.cpython-3(?<minor>\d+)");
static JAVA_VERSION: Pattern = Pattern::new(r#"(?m)^JAVA_VERSION="(?<version>\d[\w.+-]{0,40})""#);

/// An executable or a shared library.
#[derive(Clone)]
pub(super) struct Program {
    pub(super) path: PathBuf,
    pub(super) layer: Option<String>,
    name: String,
    size: u64,
    scope: Scope,
    /// The TLS library whose code it contains.
    stack: Option<Stack>,
    /// The shared libraries that it links or loads.
    needs: Vec<String>,
    /// Such as `Python 3.11`.
    runtime: Option<String>,
    openssl: Option<String>,
    may_pin_groups: bool,
}

pub(super) fn is_one(head: &[u8]) -> bool {
    head.contains(&0)
        && (infer::app::is_elf(head) || infer::app::is_exe(head) || infer::app::is_mach(head))
}

/// From the `release` file at the top of a JDK or JRE.
pub(super) fn java_runtime(name: &Path, text: &[u8]) -> Option<Detection> {
    let found = name.ends_with("release").then(|| JAVA_VERSION.captures(text))??;
    let stack = Stack::java(group(&found, "version"));
    Some(detection(&stack, &stack.name).at(found.get_match().start()))
}

impl Program {
    pub(super) fn read(entry: Entry<'_>, stream: &mut dyn Read, rules: &Rules) -> io::Result<Self> {
        let marks = Marks::read(stream)?;
        let name = text_of(entry.name.file_name().unwrap_or_default().as_ref());
        let python = PYTHON_MODULE.captures(name.as_bytes());
        let python = python.map(|found| format!("Python 3.{}", group(&found, "minor")));
        let node = marks.after("nodejs.org/download/release/v").next();
        let runtime = python.or(node.map(|version| format!("Node.js {version}")));
        // A runtime leaves the groups to its scripts, which are scanned as source.
        let has_own_code = runtime.is_none() && !name.starts_with("libssl");
        let stack = Stack::in_file(&marks, &name, &rules.packages);
        let needs = marks.after("lib").map(|rest| format!("lib{rest}"));
        Ok(Self {
            path: PathBuf::new(),
            layer: None,
            size: entry.size,
            scope: entry.scope,
            stack: if has_own_code { stack.map(Stack::built_into_a_program) } else { stack },
            needs: needs.filter(|other| !name.starts_with(other)).take(MAX_NEEDS).collect(),
            runtime,
            openssl: stack::openssl_name(&marks),
            may_pin_groups: marks.may_pin_groups(),
            name,
        })
    }

    /// For an image whose environment has `GODEBUG=tlsmlkem=0`.
    pub(super) fn turn_off_gos_hybrid(&mut self) {
        self.stack = self.stack.take().map(|own| own.with_gos_hybrid_off().unwrap_or(own));
    }

    fn is_shared_library(&self) -> bool {
        self.name.ends_with(".so") || self.name.contains(".so.")
    }
}

fn detection(stack: &Stack, evidence: &str) -> Detection {
    let info = AlgorithmInfo {
        name: (stack.status == Status::QuantumSafe).then(|| HYBRID.to_owned()),
        status: stack.status,
        purpose: Use::KeyExchange,
        replacement: stack.change.clone(),
        ..AlgorithmInfo::UNKNOWN
    };
    Detection::new(Kind::Program, info, evidence).with_note(&stack.why)
}
