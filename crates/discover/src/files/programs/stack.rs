//! What each TLS library offers by default, and the least change that gets it to offer X25519MLKEM768.

use qshield_findings::Status;

use super::marks::Marks;
use crate::files::packages::lock_files::{Packages, Release};

pub(super) const HYBRID: &str = "X25519MLKEM768";
pub(super) const NEW_NODE: &str = "Node.js 22.20, 24.5 or later";
const BY_DEFAULT: &str =
    "it offers X25519MLKEM768 by default; its code or settings can still pin other groups";
const NO_HYBRID: &str = "it has no post-quantum key exchange";
const GO_TURNED_OFF: &str = "it has X25519MLKEM768, but GODEBUG's tlsmlkem=0 turns that off";

/// A TLS library, and what a program gets from it.
#[derive(Clone, PartialEq)]
pub(super) struct Stack {
    /// With its version, if the file shows that.
    pub(super) name: String,
    pub(super) status: Status,
    pub(super) why: String,
    pub(super) change: Option<String>,
}

impl Stack {
    /// The library whose code is in the file. Of several, it is the worst.
    pub(super) fn in_file(marks: &Marks, file_name: &str, packages: &Packages) -> Option<Self> {
        let all = [
            go(marks, packages),
            openssl(marks, file_name),
            rustls(marks),
            other(marks, file_name),
        ];
        let why = "it names over 4,096 libraries and modules, so not all of them were read";
        let cut_short = marks.is_full().then(|| Self::unknown("compiled code", why));
        cut_short.into_iter().chain(all.into_iter().flatten()).max_by_key(|stack| stack.status)
    }

    /// For a shared library that the scan didn't find.
    pub(super) fn by_name(library: &str) -> Option<Self> {
        if ["libssl.so.0", "libssl.so.1"].iter().any(|old| library.starts_with(old)) {
            return Some(Self::classical(
                library,
                NO_HYBRID,
                "a build against OpenSSL 3.5 or later",
            ));
        }
        let why = "it depends on that library's release; scan the folder that has it too";
        ["libssl.so", "libgnutls.so", "libssl3.so", "libmbedtls.so", "libwolfssl.so"]
            .iter()
            .any(|known| library.starts_with(known))
            .then(|| Self::unknown(library, why))
    }

    pub(super) fn java(version: &str) -> Self {
        let name = format!("Java {version}");
        match is_at_least(version, "27") {
            true => Self::safe(&name),
            false => Self::classical(
                &name,
                "Java 27 is the first release with X25519MLKEM768, unless an update brought it back to this one",
                "Java 27 or later",
            ),
        }
    }

    pub(super) fn with_gos_hybrid_off(&self) -> Option<Self> {
        (self.name.starts_with("Go ") && self.status == Status::Unknown).then(|| {
            Self::classical(&self.name, GO_TURNED_OFF, "an image without tlsmlkem=0 in GODEBUG")
        })
    }

    /// The library's own names of groups then hide any that the program sets.
    pub(super) fn built_into_a_program(self) -> Self {
        let why = "it has X25519MLKEM768 built in, but doesn't show whether it sets its own groups; probe it with `scan hosts`";
        if self.status == Status::QuantumSafe { Self::unknown(&self.name, why) } else { self }
    }

    pub(super) fn unknown(name: &str, why: &str) -> Self {
        Self { name: name.to_owned(), status: Status::Unknown, why: why.to_owned(), change: None }
    }

    fn safe(name: &str) -> Self {
        Self { status: Status::QuantumSafe, ..Self::unknown(name, BY_DEFAULT) }
    }

    fn classical(name: &str, why: &str, change: &str) -> Self {
        Self {
            status: Status::Classical,
            change: Some(change.to_owned()),
            ..Self::unknown(name, why)
        }
    }
}

fn go(marks: &Marks, packages: &Packages) -> Option<Stack> {
    const REBUILD: &str = "a build with Go 1.24 or later, and `go 1.24` in go.mod";
    // A program may carry another, so the oldest counts.
    let full = marks.after("Go ").min_by_key(|one| go_release(one).map(|one| one.numbers))?;
    if !marks.has("crypto/tls.") {
        return None;
    } else if full.is_empty() {
        return Some(Stack::classical("Go before 1.18", NO_HYBRID, REBUILD));
    }
    let Some(Release { text: version, .. }) = go_release(full) else {
        return Some(Stack::unknown("Go", "its build information names no release"));
    };
    let name = format!("Go {version}");
    let is_set = |setting: &str| {
        marks.after("build\tDefaultGODEBUG=").any(|all| all.split(',').any(|one| one == setting))
    };
    let modules = marks.after("mod\t").chain(marks.after("dep\t"));
    let pinning = modules.filter_map(|line| line.split_once('\t')).find_map(|(module, version)| {
        Some((module, packages.first_with(HYBRID, "go", module, version)?))
    });
    Some(if !is_at_least(&version, "1.24") {
        Stack::classical(&name, "Go 1.24 is the first release with X25519MLKEM768", REBUILD)
    } else if let Some((module, first)) = pinning {
        let why = format!("this release of {module} sets a list of groups with no hybrid");
        Stack::classical(&name, &why, &format!("{module} {first} or later"))
    } else if is_set("tlsmlkem=0") {
        let series = Vec::from_iter(version.split('.').take(2)).join(".");
        let change = format!(
            "GODEBUG=tlsmlkem=1, or a build with `go {series}` and no tlsmlkem=0 in go.mod"
        );
        Stack::classical(&name, GO_TURNED_OFF, &change)
    } else if is_set("fips140=on") || (full.contains("X:") && full.contains("crypto")) {
        Stack::unknown(&name, "it is a FIPS build, and some of those leave X25519MLKEM768 out")
    } else {
        // A list of groups compiles to bare numbers, in data or in code, so no search can rule one out.
        let why = "it offers X25519MLKEM768 unless its code sets CurvePreferences, which a compiled program doesn't show; scan its source, or probe it with `scan hosts`";
        Stack::unknown(&name, why)
    })
}

fn go_release(version: &str) -> Option<Release> {
    Release::parse(version.split_once("go")?.1)
}

/// A program that only links OpenSSL has its version too, from the headers, but not its file names.
fn openssl(marks: &Marks, file_name: &str) -> Option<Stack> {
    const REBUILD: &str = "a build with OpenSSL 3.5 or later";
    if marks.has("ssl/ssl_lib.cc") {
        let why = "it has X25519MLKEM768, but each program chooses whether to offer it";
        return Some(match marks.has(HYBRID) {
            true => Stack::unknown("BoringSSL or AWS-LC", why),
            false => Stack::classical("BoringSSL or AWS-LC", NO_HYBRID, "a build with a newer one"),
        });
    } else if !marks.has("ssl/ssl_lib.c") {
        return None;
    }
    let name = openssl_name(marks).unwrap_or("OpenSSL".to_owned());
    // This is how its default list of groups begins.
    Some(if marks.has("?*X25519MLKEM768") {
        Stack::safe(&name)
    } else {
        let is_replaceable = file_name.starts_with("libssl.so.3");
        let change = if is_replaceable { "OpenSSL 3.5 or later, with no rebuild" } else { REBUILD };
        Stack::classical(&name, "OpenSSL 3.5 is the first release with X25519MLKEM768", change)
    })
}

pub(super) fn openssl_name(marks: &Marks) -> Option<String> {
    Some(format!("OpenSSL {}", marks.after("OpenSSL ").next()?.split(' ').next()?))
}

/// Its source's paths, which panic messages hold, have its version.
fn rustls(marks: &Marks) -> Option<Stack> {
    const REBUILD: &str = "rustls 0.23.27 or later, with aws-lc-rs and prefer-post-quantum";
    let version = marks.after("/rustls-").next()?.trim_end_matches('/');
    let name = format!("rustls {version}");
    Some(if !is_at_least(version, "0.23.22") {
        Stack::classical(&name, "rustls 0.23.22 is the first release with X25519MLKEM768", REBUILD)
    } else if marks.has("/ring-0.") && !marks.has("aws") {
        Stack::classical(&name, "its provider is ring, which has no ML-KEM", REBUILD)
    } else {
        let why = "it can have X25519MLKEM768, but the program doesn't show whether it prefers it";
        Stack::unknown(&name, why)
    })
}

fn other(marks: &Marks, file_name: &str) -> Option<Stack> {
    const OPTIONAL: &str = "it may have X25519MLKEM768, but doesn't show whether that is on";
    // Node.js has Mbed TLS for another purpose, and uses OpenSSL.
    let has_own = |mark: &str, library: &str| {
        let others = [library, "libssl.so", "libgnutls.so", "ssl/ssl_lib.c"];
        file_name.starts_with(library)
            || marks.has(mark) && !others.iter().any(|one| marks.has(one))
    };
    let nss = marks.after("Version: NSS ").next().filter(|_| file_name == "libssl3.so");
    Some(if let Some(version) = marks.after("Enabled GnuTLS ").next() {
        let name = format!("GnuTLS {version}");
        match marks.has("X25519-MLKEM768") {
            true => Stack::unknown(&name, "it has X25519MLKEM768, if its priority string adds it"),
            false => Stack::classical(&name, NO_HYBRID, "GnuTLS 3.8.9 or later, with ML-KEM"),
        }
    } else if let Some(version) = nss {
        let name = format!("NSS {version}");
        match is_at_least(version, "3.105") {
            true => Stack::unknown(&name, OPTIONAL),
            false => Stack::classical(&name, NO_HYBRID, "NSS 3.105 or later"),
        }
    } else if has_own("mbedtls_ssl_", "libmbedtls.so") {
        Stack::unknown("Mbed TLS", "no release of it is known to have X25519MLKEM768")
    } else if has_own("wolfSSL_", "libwolfssl.so") {
        Stack::unknown("wolfSSL", OPTIONAL)
    } else {
        return None;
    })
}

fn is_at_least(version: &str, least: &str) -> bool {
    let numbers = |text| Release::parse(text).map(|release| release.numbers);
    numbers(version) >= numbers(least)
}
