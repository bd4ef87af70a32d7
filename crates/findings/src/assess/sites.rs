//! The sites file: each endpoint's tenant, and how long its data must stay secret.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ipnet::IpNet;
use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};
use qshield_pki::Label;
use regex::bytes::RegexBuilder;

use super::profiles::Profile;
use super::risk::{RiskTimeline, Years};
use crate::finding::{Finding, Found, is_host_name};

#[derive(Clone, Default)]
pub struct Sites {
    pub timeline: RiskTimeline,
    pub patterns: Vec<SensitivePattern>,
    sites: Vec<SiteConfig>,
    /// Where relative paths start, in the file and in findings.
    working_folder: PathBuf,
}

#[derive(Clone)]
struct SiteConfig {
    networks: Vec<IpNet>,
    /// A leading `*.` stands for any number of labels.
    names: Vec<String>,
    /// Files and folders.
    paths: Vec<PathBuf>,
    tenant: Option<String>,
    data_lifetime: Option<Years>,
}

/// Something of the user's to look for in cleartext.
#[derive(Clone)]
pub struct SensitivePattern {
    pub kind: String,
    pub regex: regex::bytes::Regex,
}

impl Sites {
    pub fn read(path: &Path) -> Result<Self, FileError> {
        toml_file::read(path, |mut root| {
            let timeline = RiskTimeline {
                data_lifetime: root.one("data_lifetime", str::parse)?,
                migration_time: root.one("migration_time", str::parse)?,
                years_to_quantum: root.one("years_to_quantum", str::parse)?,
            };
            let patterns = root.list("patterns", str::parse)?.unwrap_or_default();
            let tables = root.tables("site")?;
            root.finish()?;
            Ok(Self {
                timeline,
                patterns,
                working_folder: std::env::current_dir().unwrap_or_default(),
                sites: tables.into_iter().map(site).collect::<Result<_, _>>()?,
            })
        })
    }

    /// Gives a finding its tenant, its risk, its verdicts and its advice.
    pub fn assess(&self, finding: &mut Finding) {
        let (network, path) = (finding.network(), finding.file().map(|file| Path::new(&file.path)));
        let address = network.and_then(|one| one.server.parse::<SocketAddr>().ok());
        let address = address.map(|server| server.ip().to_canonical());
        let names = finding.name().into_iter().chain(network.and_then(|one| one.name.as_deref()));
        let names: Vec<String> =
            names.map(|name| name.trim_end_matches('.').to_ascii_lowercase()).collect();
        let mut fitting: Vec<_> = self
            .sites
            .iter()
            .filter_map(|site| Some((site.fit(address, &names, path, &self.working_folder)?, site)))
            .collect();
        fitting.sort_by_key(|(fit, _)| std::cmp::Reverse(*fit));
        let tenant = fitting.iter().find_map(|(_, site)| site.tenant.clone());
        let data_lifetime = fitting.iter().find_map(|(_, site)| site.data_lifetime);
        finding.tenant = tenant.or(finding.tenant.take());
        RiskTimeline { data_lifetime, ..RiskTimeline::default() }.or(self.timeline).rank(finding);
        finding.derive_verdicts();
    }

    pub fn tenants(&self) -> impl Iterator<Item = &String> {
        self.sites.iter().filter_map(|site| site.tenant.as_ref())
    }
}

impl Finding {
    /// Sets its verdicts and its advice, and leaves its risk.
    pub fn derive_verdicts(&mut self) {
        self.profiles = Profile::ALL
            .iter()
            .map(|profile| (profile.id.to_owned(), profile.check(self)))
            .collect();
        self.advice = match &mut self.found {
            Found::Network(network) => network.advise(),
            Found::File(file) => Vec::from_iter(file.advice()),
        };
    }
}

impl SiteConfig {
    /// Higher is closer: the longest path, an exact name, the longest wildcard, the smallest network.
    fn fit(
        &self,
        address: Option<IpAddr>,
        names: &[String],
        path: Option<&Path>,
        working_folder: &Path,
    ) -> Option<(u8, usize)> {
        let networks =
            self.networks.iter().filter(|network| address.is_some_and(|ip| network.contains(&ip)));
        let by_name = self.names.iter().filter_map(|pattern| match pattern.strip_prefix('*') {
            Some(suffix) => {
                names.iter().any(|name| name.ends_with(suffix)).then_some((1, suffix.len()))
            }
            None => names.contains(pattern).then_some((2, 0)),
        });
        let whole = path.map(|path| working_folder.join(path));
        let folders = self.paths.iter().map(|own| working_folder.join(own));
        let folders =
            folders.filter(|own| whole.as_ref().is_some_and(|path| path.starts_with(own)));
        let by_path = folders.map(|own| (3, own.iter().count()));
        networks.map(|network| (0, network.prefix_len().into())).chain(by_name).chain(by_path).max()
    }
}

fn site(mut table: Table<'_>) -> Result<SiteConfig, FileError> {
    let site = SiteConfig {
        networks: table.list("networks", qshield_base::network::parse)?.unwrap_or_default(),
        names: table.list("names", name)?.unwrap_or_default(),
        paths: table.list("paths", path)?.unwrap_or_default(),
        tenant: table.one("tenant", str::parse::<Label>)?.map(|tenant| tenant.to_string()),
        data_lifetime: table.one("data_lifetime", str::parse)?,
    };
    table.finish()?;
    if site.networks.is_empty() && site.names.is_empty() && site.paths.is_empty() {
        return Err(table.error("give `networks`, `names` or `paths`, to say what is this site's"));
    }
    Ok(site)
}

fn path(text: &str) -> Result<PathBuf, String> {
    match text.is_empty() || text.contains('*') {
        true => Err(format!("{text:?} isn't a file or a folder, such as services/billing")),
        false => Ok(Path::new(text).iter().filter(|part| *part != ".").collect()),
    }
}

fn name(text: &str) -> Result<String, String> {
    let is_name = is_host_name(text.strip_prefix("*.").unwrap_or(text));
    let name = is_name.then(|| text.trim_end_matches('.').to_ascii_lowercase());
    name.ok_or_else(|| format!("{text:?} isn't a host name, such as db.example or *.example"))
}

impl FromStr for SensitivePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text
            .split_once('=')
            .and_then(|(kind, regex)| Some((kind.trim().parse::<Label>().ok()?, regex)));
        let (kind, regex) = parts.ok_or(
            r"write KIND=REGEX, such as patient-id=MRN\d{8}; the kind is what gets reported",
        )?;
        let regex =
            RegexBuilder::new(regex).unicode(false).build().map_err(|error| error.to_string())?;
        if regex.is_match(b"") {
            return Err(format!("the pattern for {kind} matches everything"));
        }
        Ok(Self { kind: kind.to_string(), regex })
    }
}
