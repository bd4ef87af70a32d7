//! Installed crypto libraries, from package databases and packages' own metadata.

use std::path::Path;

use super::lock_files::Packages;
use crate::files::detection::{Detection, Detections};
use crate::files::platform::bytes_of;
use crate::pattern::{Pattern, group};

/// An ecosystem, the paths of its files, and an entry with the groups `name` and `version`.
static DATABASES: [(&str, Pattern, Pattern); 4] = [
    (
        "deb",
        Pattern::new(r"var/lib/dpkg/status(?:\.d/[^/]+)?\z"),
        // Distroless images have no Status line.
        Pattern::new(
            r"(?m)^Package: (?<name>\S+)\n(?:(?:Status: \w+ ok installed|[^S\n].*|S[^t].*)\n)*?Version: (?:\d+:)?(?<version>\S+)",
        ),
    ),
    (
        "apk",
        Pattern::new(r"lib/apk/db/installed\z"),
        Pattern::new(r"(?m)^P:(?<name>\S+)\nV:(?<version>\S+)"),
    ),
    (
        "pypi",
        Pattern::new(r"\.(?:dist-info/METADATA|egg-info/PKG-INFO)\z"),
        Pattern::new(r"\A(?:.+\r?\n){0,3}Name: (?<name>\S+)\r?\nVersion: (?<version>\S+)"),
    ),
    (
        "npm",
        Pattern::new(r"node_modules/(?:@[^/]+/)?[^/]+/package\.json\z"),
        Pattern::new(
            r#"\A\{[^{]*?"name":\s*"(?<name>[^"\n]+)"[^{]*?"version":\s*"(?<version>[^"\n]+)""#,
        ),
    ),
];
static JAR: Pattern = Pattern::new(r"(?:\A|/)(?<name>[\w.-]+?)-(?<version>\d[\w.-]*)\.jar\z");

pub(in crate::files) fn read(
    path: &Path,
    text: &[u8],
    packages: &Packages,
    found: &mut Detections,
) {
    let path = &bytes_of(path);
    for (ecosystem, _, entry) in DATABASES.iter().filter(|(_, file, _)| file.is_match(path)) {
        found.extend(entry.captures_iter(text).filter_map(|one| {
            let detection =
                packages.judge(ecosystem, group(&one, "name"), group(&one, "version"))?;
            Some(detection.at(one.name("name")?.start()))
        }));
    }
}

/// By its file's name, which Maven and Gradle make from the artifact and its version.
pub(in crate::files) fn jar(path: &Path, packages: &Packages) -> Option<Detection> {
    let path = bytes_of(path);
    let found = JAR.captures(&path)?;
    packages.judge("maven", packages.maven_name(group(&found, "name"))?, group(&found, "version"))
}
