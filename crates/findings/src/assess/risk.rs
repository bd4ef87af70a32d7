//! How much a finding matters.

use std::fmt;
use std::str::FromStr;

use super::profiles::Profile;
use crate::finding::{
    FileFinding, Finding, Found, Kind, NetworkFinding, Outcome, Risk, Status, Use,
};

const SECONDS_A_YEAR: f64 = 365.25 * 86_400.0;
const READABLE_TODAY: &str = "anyone on the path can read it today";
const FORGED_LATER: &str =
    "its signatures could be forged, but only once there is a quantum computer";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Years(pub(crate) f64);

/// The terms of Mosca's inequality. Each is its default where not given.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct RiskTimeline {
    pub data_lifetime: Option<Years>,
    pub migration_time: Option<Years>,
    pub years_to_quantum: Option<Years>,
}

/// What `--fail-on` looks for: this or worse.
#[derive(Clone, Copy)]
pub enum Threshold {
    Risk(Risk),
    Status(Status),
    Profile(&'static Profile),
}

impl RiskTimeline {
    pub fn or(self, other: Self) -> Self {
        Self {
            data_lifetime: self.data_lifetime.or(other.data_lifetime),
            migration_time: self.migration_time.or(other.migration_time),
            years_to_quantum: self.years_to_quantum.or(other.years_to_quantum),
        }
    }

    /// The defaults are assumptions to replace, and not a forecast.
    fn terms(self) -> [Years; 3] {
        let terms =
            [(self.data_lifetime, 5.0), (self.migration_time, 3.0), (self.years_to_quantum, 10.0)];
        terms.map(|(given, default)| given.unwrap_or(Years(default)))
    }

    pub(crate) fn rank(self, finding: &mut Finding) {
        let [lifetime, migration, quantum] = self.terms();
        let mut reasons = Vec::new();
        let (is_exposed, (risk, reason)) = match &finding.found {
            Found::Network(one) => {
                let kinds = Vec::from_iter(one.sensitive.iter().map(String::as_str)).join(", ");
                reasons.extend((!kinds.is_empty()).then(|| format!("seen in the clear: {kinds}")));
                (one.status >= Status::Classical || one.accepts_cleartext(), network_risk(one))
            }
            Found::File(one) => {
                (one.status >= Status::Classical && one.may_guard_secrets(), file_risk(one))
            }
        };
        if is_exposed && lifetime.0 + migration.0 > quantum.0 {
            reasons.push(format!(
                "its data must stay secret for {lifetime} and migrating takes {migration}, but a quantum computer is {quantum} away"
            ));
        }
        let mut risk = if reasons.is_empty() { risk } else { Risk::Critical };
        if let Some(problem) = problem_today(finding) {
            risk = risk.max(Risk::Moderate);
            reasons.push(problem);
        }
        reasons.push(reason.to_owned());
        finding.risk = risk;
        (finding.risk_reasons, finding.data_lifetime_years) = (reasons, Some(lifetime.0));
    }
}

/// What makes it moderate at the least, whatever its algorithm.
fn problem_today(finding: &Finding) -> Option<String> {
    match &finding.found {
        Found::Network(one) => Some(format!("it is weak today: {}", one.weakness()?)),
        Found::File(key) if key.kind != Kind::PrivateKey => None,
        Found::File(key) => match (&key.removed_in, key.origin()) {
            (Some(later), Some(origin)) => {
                Some(format!("{later} removed it, but anyone can still read it in {origin}"))
            }
            _ => (key.is_ca_key && key.status == Status::Classical).then(|| {
                "it is a CA's private key, so every certificate under that CA rests on it"
                    .to_owned()
            }),
        },
    }
}

fn network_risk(finding: &NetworkFinding) -> (Risk, &str) {
    match (finding.status, finding.authentication) {
        (Status::Cleartext, _) => (Risk::Moderate, READABLE_TODAY),
        _ if finding.accepts_cleartext() => {
            (Risk::Moderate, "it also takes cleartext, which anyone on the path can read today")
        }
        (Status::Classical, _) => {
            (Risk::Moderate, "a recording of it can be read once there is a quantum computer")
        }
        (Status::Unknown, _) => {
            (Risk::Unknown, finding.reason.as_deref().unwrap_or("its key exchange wasn't seen"))
        }
        (_, Status::Classical) => (Risk::Low, FORGED_LATER),
        (_, Status::Unknown) => (Risk::Low, "its authentication wasn't seen"),
        _ if finding.accepts_classical() => {
            (Risk::Low, "older clients still get a classical key exchange")
        }
        _ => (Risk::None, "its key exchange and its authentication are quantum-safe"),
    }
}

fn file_risk(file: &FileFinding) -> (Risk, &str) {
    let is_draft = file.replacement.is_some();
    match (file.status, file.purpose) {
        (Status::Unknown, _) => {
            (Risk::Unknown, file.reason.as_deref().unwrap_or("it couldn't be read"))
        }
        (Status::Cleartext, _) => (Risk::Moderate, READABLE_TODAY),
        (Status::QuantumSafe, _) if is_draft => {
            (Risk::Low, "it is quantum-safe, but not the standard")
        }
        (Status::QuantumSafe, _) if file.kind == Kind::Program => {
            (Risk::None, "it can do a post-quantum key exchange")
        }
        (Status::QuantumSafe, _) => (Risk::None, "it is quantum-safe"),
        _ if file.kind == Kind::Mechanism => {
            (Risk::Low, "the token offers it, and may never be asked to")
        }
        _ if file.weak => (Risk::Moderate, "it is weak today, with no quantum computer"),
        (_, Use::Library) => (Risk::Low, "this release has no post-quantum algorithm to move to"),
        (_, Use::Signature) => (Risk::Low, FORGED_LATER),
        (_, Use::Hash | Use::Cipher) => (Risk::Low, "it is outdated, but not broken in this use"),
        (_, Use::PublicKey) => {
            (Risk::Moderate, "whatever it encrypts can be read once there is a quantum computer")
        }
        _ => (Risk::Moderate, "what it protects can be read once there is a quantum computer"),
    }
}

impl Threshold {
    pub fn is_reached_by(self, finding: &Finding) -> bool {
        match self {
            Self::Risk(risk) => finding.risk >= risk,
            Self::Status(status) => {
                finding.status() >= status
                    || finding.network().is_some_and(NetworkFinding::accepts_cleartext)
            }
            Self::Profile(profile) => profile.check(finding).outcome == Outcome::Fails,
        }
    }

    /// Whether too little was seen to say that the finding passes.
    pub fn is_undecided_for(self, finding: &Finding) -> bool {
        finding.status() == Status::Unknown
            || match self {
                Self::Risk(_) => false,
                Self::Status(_) => {
                    let upgraded = finding.network().filter(|one| one.starttls.is_some());
                    let probed = upgraded.and_then(|one| one.supported.as_ref());
                    probed.is_some_and(|all| all.accepts_cleartext.is_none())
                }
                Self::Profile(profile) => profile.check(finding).outcome == Outcome::Unknown,
            }
    }
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let risks = [Risk::Critical, Risk::Moderate, Risk::Unknown, Risk::Low]
            .map(|one| (one.name(), Self::Risk(one)));
        let statuses =
            [Status::Cleartext, Status::Classical].map(|one| (one.name(), Self::Status(one)));
        let profiles = Profile::ALL.iter().map(|one| (one.id, Self::Profile(one)));
        let all: Vec<_> = risks.into_iter().chain(statuses).chain(profiles).collect();
        let found = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found.map(|(_, threshold)| *threshold).ok_or_else(|| {
            format!(
                "write one of {}",
                all.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl FromStr for Years {
    type Err = String;

    /// A number of years, or a time with its unit.
    fn from_str(text: &str) -> Result<Self, String> {
        let with_unit = || {
            humantime::parse_duration(&text.to_lowercase())
                .ok()
                .map(|time| time.as_secs_f64() / SECONDS_A_YEAR)
        };
        // "6m" is minutes to a parser and months to a person.
        let years = text
            .trim()
            .parse()
            .ok()
            .or_else(with_unit)
            .filter(|_| !text.trim_end().ends_with(['m', 'M']));
        let years = years.filter(|years: &f64| (0.0..=1000.0).contains(years));
        years.map(Self).ok_or_else(|| {
            format!("{text:?} isn't a time up to 1000 years; write 25, 2.5 or \"6 months\"")
        })
    }
}

impl fmt::Display for Years {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let years = (self.0 * 100.0).round() / 100.0;
        write!(f, "{years} {}", if years == 1.0 { "year" } else { "years" })
    }
}
