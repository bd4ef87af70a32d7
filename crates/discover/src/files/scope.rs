//! Whose a file is, which decides how much of it is read.

use std::path::Path;

use qshield_findings::{Kind, Status};

use super::detection::Detection;
use super::has_ending;
use super::platform::bytes_of;
use crate::pattern::Pattern;

/// Where package managers put other people's code, with its test certificates and CA bundles.
const DEPENDENCY_FOLDERS: [&str; 4] =
    ["node_modules", "site-packages", "vendor", "bower_components"];
const SETTINGS_ENDINGS: &str = "cf cfg cnf conf security service";

/// One library's folder, in the layouts of npm, Python, Go, Cargo and hand-copied code; or the standard
/// library of Python, Go or Java.
static LIBRARY_FOLDER: Pattern = Pattern::new(concat!(
    r"(?:\A|/)(?:node_modules/(?:@[^/]+/)?|(?:vendor|pkg/mod)/[^/]+\.[a-z]{2,3}/[^/]+/|\.cargo/registry/src/[^/]+/",
    r"|(?:lib(?:64)?/python[\d.]+t?/)?(?:site|dist)-packages/|(?:_?vendor(?:ed)?|bower_components|(?i:third[_-]?party|3rdparty))/)[^/]+",
    r"|(?:\A|/)(?:lib(?:64)?/python[\d.]+t?|usr/local/go|lib/src\.zip)\b",
));
static LIBRARY_JAR: Pattern =
    Pattern::new(r"(?:\A|/)(?:libs?|jars|java|\.m2/.*|\.gradle/.*)/[^/]+\.jar\b");
static SYSTEM_FOLDER: Pattern = Pattern::new(
    r"\A(?:(?:usr/)?(?:s?bin|lib(?:32|64|exec)?)|usr/(?:local/)?(?:share|include)|var/(?:cache|log|lib/(?:apt|dpkg|rpm|ucf)))/",
);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    Own,
    /// By git. That is mostly build output, but also `.env` files.
    Ignored,
    /// The operating system's files in an image.
    System,
    /// Another project's code in an archive.
    Dependency,
    /// An ignored dependency, or an old version of a file.
    PrivateKeysOnly,
}

impl Scope {
    pub(super) fn of_ignored(path: &Path) -> Self {
        match path.iter().any(|part| DEPENDENCY_FOLDERS.iter().any(|one| part == *one)) {
            true => Self::PrivateKeysOnly,
            false => Self::Ignored,
        }
    }

    /// For an entry of an archive that has this scope.
    pub(super) fn of_entry(self, name: &Path, is_in_layer: bool) -> Self {
        let name = &bytes_of(name);
        match self {
            Self::Own | Self::System if LIBRARY_FOLDER.is_match(name) => Self::Dependency,
            Self::Own if is_in_layer && SYSTEM_FOLDER.is_match(name) => Self::System,
            same => same,
        }
    }

    /// Java classes and package databases too.
    pub(super) fn reads_programs(self) -> bool {
        matches!(self, Self::Own | Self::System | Self::Dependency)
    }

    pub(super) fn reads_settings(self, name: &Path) -> bool {
        match self {
            Self::Own | Self::Ignored => true,
            // Those in /usr/share are examples.
            Self::System => has_ending(name, SETTINGS_ENDINGS) && !name.starts_with("usr/share"),
            Self::Dependency | Self::PrivateKeysOnly => false,
        }
    }

    pub(super) fn reports(self, found: &Detection) -> bool {
        let (kind, is_known) = (found.kind, found.info.status != Status::Unknown);
        match self {
            Self::Own | Self::Ignored => true,
            _ if kind == Kind::PrivateKey => true,
            Self::System if matches!(kind, Kind::Certificate | Kind::Setting) => {
                // Manuals have examples of certificates.
                is_known || kind == Kind::Setting
            }
            Self::System | Self::Dependency => matches!(kind, Kind::Dependency | Kind::Program),
            Self::PrivateKeysOnly => false,
        }
    }
}

/// The length of the start of `path` that names another project's folder or jar.
pub(super) fn library_in(path: &str) -> Option<usize> {
    let found = [&LIBRARY_FOLDER, &LIBRARY_JAR].map(|one| Some(one.find(path.as_bytes())?.end()));
    found.into_iter().flatten().min()
}
