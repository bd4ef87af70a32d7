//! Crypto libraries that are pinned to a release with nothing post-quantum in it.

use std::collections::HashMap;
use std::path::Path;

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;
use qshield_findings::{Kind, Use};

use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::files::rules::short_text;
use crate::pattern::{Pattern, group};

const ECOSYSTEMS: [&str; 8] = ["pypi", "npm", "cargo", "go", "maven", "conan", "deb", "apk"];

// Programs write most of these files, each in one layout, so a pattern is enough and gives the line.
static TOML: Pattern =
    Pattern::new(r#"(?m)^name = "(?<name>[^"\n]+)"\s+version = "(?<version>[^"\n]+)""#);
static JSON: Pattern = Pattern::new(
    r#""(?:[^"\n]*node_modules/)?(?<name>[^"\n]+)":\s*\{[^{}]*?"version":\s*"=*(?<version>[^"\n]+)""#,
);
static YARN: Pattern =
    Pattern::new(r#"(?m)^"?(?<name>@?[^@\s"]+)@[^\n]*:\s+version:? "?(?<version>[^"\s]+)"#);
static PNPM: Pattern = Pattern::new(
    r#"(?m)^  ['"]?/?(?<name>@?[^@\s'"]+)[@/](?<version>\d[^:('"\s]*)[^\n]*:\s+resolution:"#,
);
static REQUIREMENTS: Pattern = Pattern::new(
    r"(?m)^[ \t]*(?<name>[\w.-]+)(?:\[[^\]\n]*\])?[ \t]*(?:===?[ \t]*(?<version>\d[\w.+]*)|~=|[^;#\n]*<|(?<unbounded>))",
);
static GO: Pattern = Pattern::new(
    r"(?m)^exclude[ \t]*\([^)]*|(?:^(?:require)?|=>)[ \t]*(?<name>go|[\w.-]+/\S+)[ \t]+v?(?<version>\d\S*)[ \t]*(?://.*)?$",
);
static GRADLE: Pattern =
    Pattern::new(r"(?m)^(?<owner>[\w.-]+):(?<name>[\w.-]+):(?<version>[^=\s]+)");
/// People write this one, with a dependency's parts in any order.
static MAVEN: Pattern = Pattern::new(concat!(
    r"(?s:<!--.*?(?:-->|\z))|<dependency>(?:\s*(?:",
    r"<groupId>\s*(?<owner>[\w.-]+)\s*</groupId>|<artifactId>\s*(?<name>[\w.-]+)\s*</artifactId>|<version>\s*(?<version>[^<\s]+)\s*</version>|",
    r"<(?:scope|type|classifier|optional)>[^<]*</\w+>|<!--(?:[^-]|-[^-])*-->))+",
));
static CONAN: Pattern = Pattern::new(r#""(?<name>[\w.+-]+)/(?<version>\d[\w.]*)[#@%"]"#);
static PROPERTY: Pattern =
    Pattern::new(r"(?s:<!--.*?(?:-->|\z))|<(?<name>[\w.-]+)>(?<value>\d[\w.-]*)</");

/// By ecosystem and name.
#[derive(Default)]
pub(in crate::files) struct Packages(HashMap<(&'static str, String), Package>);

#[derive(Clone)]
enum Package {
    Since { release: Release, offers: String },
    Never { through: Release, replacement: Option<String> },
}

#[derive(Clone)]
pub(in crate::files) struct Release {
    pub(in crate::files) text: String,
    /// With no zeros at the end, so that 1.24 is 1.24.0.
    pub(in crate::files) numbers: Vec<u64>,
}

impl Packages {
    pub(in crate::files) fn add(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let ecosystem = table.one("ecosystem", |text| {
            let known = ECOSYSTEMS.into_iter().find(|one| one.eq_ignore_ascii_case(text.trim()));
            known.ok_or_else(|| format!("{text:?} isn't one of {}", ECOSYSTEMS.join(", ")))
        })?;
        let names = table.list("names", short_text)?;
        let release = |text: &str| Release::parse(text).ok_or("write a release such as \"2.1.0\"");
        let (since, through) = (table.one("since", release)?, table.one("through", release)?);
        let offers = table.one("offers", short_text)?;
        let replacement = table.one("replacement", short_text)?;
        table.finish()?;
        let package = match (since, offers, through, replacement) {
            (Some(release), Some(offers), None, None) => Package::Since { release, offers },
            (None, None, Some(through), replacement) => Package::Never { through, replacement },
            _ => {
                let problem =
                    "give `since` and `offers`, or else `through` and perhaps `replacement`";
                return Err(table.error(problem));
            }
        };
        let (Some(ecosystem), Some(names)) = (ecosystem, names) else {
            return Err(table.error("a package needs `ecosystem` and `names`"));
        };
        self.0.extend(names.iter().map(|name| ((ecosystem, folded(name)), package.clone())));
        Ok(())
    }

    /// Nothing for a package that has no rule, or is new enough.
    pub(in crate::files) fn judge(
        &self,
        ecosystem: &'static str,
        name: &str,
        version: &str,
    ) -> Option<Detection> {
        classify(name, version, self.0.get(&(ecosystem, folded(name)))?)
    }

    /// The package's first release with `algorithm`, if `version` is older.
    pub(in crate::files) fn first_with(
        &self,
        algorithm: &str,
        ecosystem: &'static str,
        name: &str,
        version: &str,
    ) -> Option<&str> {
        let Package::Since { release, offers } = self.0.get(&(ecosystem, folded(name)))? else {
            return None;
        };
        let is_older = Release::parse(version)?.numbers < release.numbers;
        (is_older && offers == algorithm).then_some(&release.text)
    }

    /// With its group.
    pub(in crate::files) fn maven_name(&self, artifact: &str) -> Option<&str> {
        let ending = format!(":{}", folded(artifact));
        self.0.keys().map(|(_, name)| name.as_str()).filter(|name| name.ends_with(&ending)).min()
    }
}

impl Release {
    pub(in crate::files) fn parse(text: &str) -> Option<Self> {
        // What follows a release may be a URL with a password in it.
        let is_foreign = |letter: char| !letter.is_ascii_alphanumeric() && !".+-".contains(letter);
        let text = text.trim().trim_start_matches('v').split(is_foreign).next()?;
        let dotted = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.').next()?;
        let mut numbers: Vec<u64> = dotted.split('.').map_while(|part| part.parse().ok()).collect();
        numbers.first()?;
        while numbers.pop_if(|last| *last == 0).is_some() {}
        Some(Self { text: text.to_owned(), numbers })
    }
}

/// Whether it is a lock file, which only its name can say.
pub(in crate::files) fn read(
    path: &Path,
    text: &[u8],
    packages: &Packages,
    found: &mut Detections,
) -> bool {
    let Some((ecosystem, pattern)) = format_of(path) else { return false };
    let properties: HashMap<_, _> = (ecosystem == "maven")
        .then(|| PROPERTY.captures_iter(text))
        .into_iter()
        .flatten()
        .map(|one| (format!("${{{}}}", group(&one, "name")), group(&one, "value")))
        .collect();
    for entry in pattern.captures_iter(text) {
        let name = match group(&entry, "owner") {
            "" => group(&entry, "name").to_owned(),
            owner => format!("{owner}:{}", group(&entry, "name")),
        };
        let (Some(package), Some(start)) =
            (packages.0.get(&(ecosystem, folded(&name))), entry.name("name"))
        else {
            continue;
        };
        if entry.name("unbounded").is_some() && matches!(package, Package::Since { .. }) {
            continue;
        }
        let version = group(&entry, "version");
        let version = properties.get(version).unwrap_or(&version);
        found.extend(classify(&name, version, package).map(|one| one.at(start.start())));
    }
    true
}

pub(in crate::files) fn is_one(path: &Path) -> bool {
    format_of(path).is_some()
}

fn format_of(path: &Path) -> Option<(&'static str, &'static Pattern)> {
    let name = path.file_name()?.to_str()?.to_ascii_lowercase();
    let is_list = name.contains("requirements")
        || name.contains("constraints")
        || path.parent().is_some_and(|folder| folder.ends_with("requirements"));
    Some(match name.as_str() {
        "cargo.lock" => ("cargo", &TOML),
        "poetry.lock" | "uv.lock" | "pdm.lock" | "pylock.toml" => ("pypi", &TOML),
        "pipfile.lock" => ("pypi", &JSON),
        "package-lock.json" | "npm-shrinkwrap.json" => ("npm", &JSON),
        "yarn.lock" => ("npm", &YARN),
        "pnpm-lock.yaml" => ("npm", &PNPM),
        "go.mod" => ("go", &GO),
        "gradle.lockfile" => ("maven", &GRADLE),
        "pom.xml" => ("maven", &MAVEN),
        "conan.lock" => ("conan", &CONAN),
        _ if is_list && name.ends_with(".txt") => ("pypi", &REQUIREMENTS),
        _ => return None,
    })
}

fn classify(name: &str, version: &str, package: &Package) -> Option<Detection> {
    let unknown = |evidence: &str, reason: &str| {
        let info = AlgorithmInfo { purpose: Use::Library, ..AlgorithmInfo::UNKNOWN };
        Some(Detection::new(Kind::Dependency, info, evidence).with_note(reason))
    };
    let Some(pinned) = Release::parse(version) else {
        return unknown(name, "this file doesn't give its release");
    };
    let evidence = format!("{name} {}", pinned.text);
    let (replacement, note) = match package {
        Package::Since { release, .. } if pinned.numbers >= release.numbers => return None,
        Package::Since { release: Release { text, .. }, offers } => (
            Some(format!("{name} {text} or later")),
            format!("{text} is the first release with {offers}"),
        ),
        Package::Never { through: Release { text, numbers }, .. } if pinned.numbers > *numbers => {
            return unknown(
                &evidence,
                &format!("it is newer than {text}, which had nothing post-quantum"),
            );
        }
        Package::Never { through, replacement } => (
            replacement.clone(),
            format!("no release up to {} has anything post-quantum", through.text),
        ),
    };
    let info =
        AlgorithmInfo { name: None, replacement, ..AlgorithmInfo::classical("", Use::Library) };
    Some(Detection::new(Kind::Dependency, info, evidence).with_note(note))
}

/// PyPI and crates.io treat these spellings as one name.
fn folded(name: &str) -> String {
    name.to_ascii_lowercase().replace('_', "-")
}
