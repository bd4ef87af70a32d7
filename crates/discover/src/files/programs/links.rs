//! Following each program's shared libraries to the one that does its TLS.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use qshield_findings::{FileFinding, Status};

use super::Program;
use super::stack::{NEW_NODE, Stack};
use crate::files::scope::Scope;
use crate::files::unread;

const MAX_STEPS: usize = 4;
/// Files with one library's name, and libraries that one program's search visits.
const MAX_COPIES: usize = 64;
const MAX_VISITED: usize = 512;
/// Over all programs.
const MAX_LOOKUPS: usize = 5_000_000;
const USERS_NAMED: usize = 12;

struct Linker<'a> {
    all: &'a [Program],
    /// `libssl.so.3.1` is under `libssl.so`, `libssl.so.3` and its own name.
    by_name: HashMap<&'a str, Vec<usize>>,
    lookups: Cell<usize>,
}

/// How a program gets its TLS.
struct Route<'a> {
    stack: Stack,
    /// The file that has the library's code, if the scan found it.
    library: Option<usize>,
    runtime: Option<&'a str>,
    /// The program, and the libraries between it and that one.
    through: Vec<usize>,
}

/// A library's finding also stands for the system's programs that only inherit its verdict.
pub(in crate::files) fn judge(all: &[Program]) -> Vec<(PathBuf, FileFinding)> {
    let linker = Linker::new(all);
    let routes = Vec::from_iter((0..all.len()).map(|index| linker.route(index)));
    let between = routes.iter().flatten().flat_map(|route| route.through.iter().skip(1));
    let between: HashSet<usize> = between.copied().collect();
    let (mut users, mut own) = (BTreeMap::<usize, BTreeSet<&str>>::new(), Vec::new());
    for (index, (program, route)) in all.iter().zip(&routes).enumerate() {
        let library = route.as_ref().and_then(|route| {
            let library = route.library.filter(|library| *library != index)?;
            let inherits = linker.stack_of(library).as_ref() == Some(&route.stack);
            (inherits && route.runtime.is_none()).then_some(library)
        });
        match (library, program.scope) {
            _ if between.contains(&index) && program.is_shared_library() => {}
            (Some(_), Scope::System) if program.is_shared_library() => {}
            (Some(library), Scope::System) => {
                _ = users.entry(library).or_default().insert(&program.name)
            }
            _ => own.push(index),
        }
    }
    let finding = |index: usize| {
        let program = &all[index];
        let detection = match &routes[index] {
            Some(route) => {
                let users = users.get(&index).map(used_by).unwrap_or_default();
                let runtime = route.runtime.map(|name| format!("{name} with ")).unwrap_or_default();
                super::detection(&route.stack, &format!("{runtime}{}{users}", route.stack.name))
            }
            None if program.scope == Scope::Own => {
                let reason =
                    "it has no TLS library that qshield knows, and its other code isn't read";
                unread::sized("compiled code", program.size, reason)
            }
            None => return None,
        };
        let layer = program.layer.clone();
        Some((program.path.clone(), FileFinding { layer, ..detection.into_finding(None) }))
    };
    own.into_iter().filter_map(finding).collect()
}

fn used_by(users: &BTreeSet<&str>) -> String {
    let named = Vec::from_iter(users.iter().copied().take(USERS_NAMED)).join(", ");
    match users.len().saturating_sub(USERS_NAMED) {
        0 => format!(", used by {named}"),
        more => format!(", used by {named} and {more} more"),
    }
}

impl<'a> Linker<'a> {
    fn new(all: &'a [Program]) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for (index, one) in all.iter().enumerate().filter(|(_, one)| one.is_shared_library()) {
            let ends = one.name.match_indices('.').map(|(at, _)| at).chain([one.name.len()]);
            for name in ends.map(|end| &one.name[..end]).filter(|name| name.contains(".so")) {
                let copies = by_name.entry(name).or_default();
                copies.extend((copies.len() < MAX_COPIES).then_some(index));
            }
        }
        Self { all, by_name, lookups: Cell::new(0) }
    }

    /// The nearest TLS library. Of several that are as near, it is the worst.
    fn route(&self, start: usize) -> Option<Route<'a>> {
        if let Some(stack) = self.stack_of(start) {
            return Some(self.finish(stack, Some(start), vec![start]));
        }
        let (mut paths, mut seen) = (vec![vec![start]], HashSet::from([start]));
        for _ in 0..MAX_STEPS {
            let (mut routes, mut longer) = (Vec::new(), Vec::new());
            for path in paths {
                let user = &self.all[*path.last()?];
                if self.lookups.get() > MAX_LOOKUPS && !user.needs.is_empty() {
                    let why =
                        "its libraries weren't followed, after 5,000,000 lookups; scan in parts";
                    return Some(self.finish(Stack::unknown("shared libraries", why), None, path));
                }
                for name in &user.needs {
                    let copies = self.find(name, user);
                    let missing = Stack::by_name(name).filter(|_| copies.is_empty());
                    routes.extend(missing.map(|stack| self.finish(stack, None, path.clone())));
                    for copy in copies {
                        if let Some(stack) = self.stack_of(copy) {
                            routes.push(self.finish(stack, Some(copy), path.clone()));
                        } else if seen.len() < MAX_VISITED && seen.insert(copy) {
                            longer.push([&path[..], &[copy]].concat());
                        }
                    }
                }
            }
            if let Some(worst) = routes.into_iter().max_by_key(|route| route.stack.status) {
                return Some(worst);
            }
            paths = longer;
        }
        None
    }

    fn finish(&self, mut stack: Stack, library: Option<usize>, through: Vec<usize>) -> Route<'a> {
        let runtime = through.iter().find_map(|index| self.all[*index].runtime.as_deref());
        let caller = through.last().filter(|last| library != Some(**last));
        // PostgreSQL and HAProxy, for two, set their own default in place of OpenSSL's.
        let may_pin = caller.is_some_and(|caller| self.all[*caller].may_pin_groups);
        if stack.status == Status::QuantumSafe && may_pin && runtime.is_none() {
            let why = "its library has X25519MLKEM768, but it may set its own groups; probe it with `scan hosts`";
            stack = Stack::unknown(&stack.name, why);
        }
        if caller.is_none() && runtime.is_some_and(|name| name.starts_with("Node.js")) {
            stack.change = stack.change.map(|_| NEW_NODE.to_owned());
        }
        Route { stack, library, runtime, through }
    }

    /// OpenSSL's version is in libcrypto.
    fn stack_of(&self, index: usize) -> Option<Stack> {
        let file = &self.all[index];
        let mut stack = file.stack.clone()?;
        if stack.name == "OpenSSL" {
            let crypto = file.needs.iter().filter(|name| name.starts_with("libcrypto"));
            let mut copies = crypto.flat_map(|name| self.find(name, file));
            let name = copies.find_map(|copy| self.all[copy].openssl.clone());
            stack.name = name.unwrap_or(stack.name);
        }
        Some(stack)
    }

    /// The copies that share the most folders with their user, as in one conda environment or wheel.
    fn find(&self, name: &str, user: &Program) -> Vec<usize> {
        let shared = |copy: &usize| {
            self.all[*copy].path.iter().zip(&user.path).take_while(|(a, b)| a == b).count()
        };
        let copies = self.by_name.get(name).into_iter().flatten().copied();
        self.lookups.update(|count| count + 1 + self.by_name.get(name).map_or(0, Vec::len));
        let most = copies.clone().map(|copy| shared(&copy)).max();
        copies.filter(|copy| Some(shared(copy)) == most).collect()
    }
}
