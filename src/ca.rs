use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use qshield_pki::ca::{Ca, KeySource, Plan, Record, RootKey, Status};
use qshield_pki::{
    Certificate, Claims, Label, Reason, Request, Serial, Subject, SubjectName, Usage,
};
use serde_json::{Value, json};

use crate::output::{Output, plain, printable};
use crate::{describe, passphrase};

const YEAR: Duration = Duration::from_hours(8766);

#[derive(Subcommand)]
pub(crate) enum CaCommand {
    /// Make a root and an issuing CA; peers trust DIR/root.crt
    Init(Init),
    /// Make a key and a certificate for a server or a client
    Issue(Issue),
    /// Sign a request (CSR), taking its key and at most its names
    Sign(Sign),
    /// Revoke certificates, and publish DIR/crl.pem
    Revoke(Revoke),
    /// Publish DIR/crl.pem afresh; run it daily
    Crl(Publish),
    /// List all that the CA has issued
    List(Common),
    /// Start a new issuing CA; what the old ones signed stays good
    Roll(Roll),
}

#[derive(Args)]
pub(crate) struct Common {
    /// The CA's folder
    #[arg(long, value_name = "DIR")]
    dir: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(crate) struct Init {
    #[command(flatten)]
    common: Common,
    /// The root's algorithm
    #[arg(long, value_name = "A", default_value = "SLH-DSA-SHA2-128s", value_parser = signature)]
    root_algorithm: &'static Algorithm,
    /// The issuing CA's algorithm
    #[arg(long, value_name = "A", default_value = "ML-DSA-65", value_parser = signature)]
    algorithm: &'static Algorithm,
    /// The start of the CAs' names [default: qshield and a random tag]
    #[arg(long, value_name = "TEXT", value_parser = ca_name)]
    name: Option<String>,
    /// The root's lifetime
    #[arg(long, value_name = "TIME", default_value = "20y", value_parser = lifetime)]
    root_valid: Duration,
    /// The issuing CA's lifetime
    #[arg(long, value_name = "TIME", default_value = "3y", value_parser = lifetime)]
    valid: Duration,
    /// Encrypt the root's key with the first line of this file
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// Encrypt the root's key with a passphrase typed at the terminal
    #[arg(long, conflicts_with = "passphrase_file")]
    ask_passphrase: bool,
}

#[derive(Args)]
pub(crate) struct Issue {
    /// A DNS name, an IP address or a URI such as spiffe://example/api; repeat it for more
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',')]
    name: Vec<SubjectName>,
    /// The new key's algorithm [default: the issuing CA's]
    #[arg(long, value_name = "A", value_parser = signature)]
    algorithm: Option<&'static Algorithm>,
    #[command(flatten)]
    grant: Grant,
}

#[derive(Args)]
pub(crate) struct Sign {
    /// The request, PEM or DER
    #[arg(value_name = "CSR")]
    request: PathBuf,
    /// The names to certify, in place of those that the request asks for
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    name: Vec<SubjectName>,
    #[command(flatten)]
    grant: Grant,
}

#[derive(Args)]
struct Grant {
    #[command(flatten)]
    common: Common,
    /// Writes the chain to PREFIX.crt, and a new key to PREFIX.key
    #[arg(long, value_name = "PREFIX")]
    out: PathBuf,
    /// The tenant that its holder belongs to
    #[arg(long, value_name = "NAME")]
    tenant: Option<Label>,
    /// A role that its holder has; repeat it for more
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    role: Vec<Label>,
    /// The end of a connection that it is for
    #[arg(long, value_name = "server|client|both", value_delimiter = ',', default_value = "both", value_parser = usages)]
    usage: Vec<&'static [Usage]>,
    /// Its lifetime
    #[arg(long, value_name = "TIME", default_value = "90d", value_parser = lifetime)]
    valid: Duration,
}

#[derive(Args)]
pub(crate) struct Revoke {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    which: Which,
    /// Such as key-compromise, superseded or privilege-withdrawn
    #[arg(long)]
    reason: Option<Reason>,
    #[command(flatten)]
    root: RootKeyFlags,
}

#[derive(Args)]
#[group(required = true)]
struct Which {
    /// The certificate with this serial number; an issuing CA's takes the root's key
    #[arg(long, value_name = "HEX")]
    serial: Vec<Serial>,
    /// The first certificate in this file
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// Every certificate with this name
    #[arg(long, value_name = "NAME")]
    name: Vec<SubjectName>,
}

#[derive(Args)]
pub(crate) struct Publish {
    #[command(flatten)]
    common: Common,
    /// Time until the CRLs are stale [default: as last time, at first 7d]
    #[arg(long, value_name = "TIME", value_parser = lifetime)]
    valid: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Roll {
    #[command(flatten)]
    common: Common,
    /// The new issuing CA's algorithm [default: the last one's]
    #[arg(long, value_name = "A", value_parser = signature)]
    algorithm: Option<&'static Algorithm>,
    /// Its lifetime
    #[arg(long, value_name = "TIME", default_value = "3y", value_parser = lifetime)]
    valid: Duration,
    #[command(flatten)]
    root: RootKeyFlags,
}

#[derive(Args)]
struct RootKeyFlags {
    /// The root's key [default: DIR/root.key]
    #[arg(long, value_name = "FILE")]
    root_key: Option<PathBuf>,
    /// Its passphrase, on the first line of this file [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl CaCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::Init(init) => init.execute(),
            Self::Issue(Issue { name, algorithm, grant }) => {
                grant.issue(name, &KeySource::Generate(algorithm))
            }
            Self::Sign(sign) => sign.execute(),
            Self::Revoke(revoke) => revoke.execute(),
            Self::Crl(Publish { common, valid }) => {
                let ca = common.open()?;
                let crls: Vec<_> =
                    ca.publish_crls(valid)?.iter().map(|crl| describe::crl(crl)).collect();
                common.output.print_fields(
                    json!({ "crls": crls, "crl": ca.crl_path().display().to_string() }),
                )
            }
            Self::List(common) => common.print_records(&common.open()?.records()?),
            Self::Roll(Roll { common, algorithm, valid, root }) => {
                let ca = common.open()?;
                root.with(|key| ca.roll(algorithm, valid, key))?;
                eprintln!(
                    "Give gateways the new {} before you issue again.",
                    ca.crl_path().display()
                );
                common.print_hierarchy(&ca)
            }
        }
    }
}

impl Init {
    fn execute(self) -> Result<()> {
        let Self { common, root_algorithm, algorithm, name, root_valid, valid, .. } = self;
        let passphrase = match (self.passphrase_file, self.ask_passphrase) {
            (Some(file), _) => Some(passphrase::read(Some(&file))),
            (None, ask) => ask.then(passphrase::choose),
        };
        let passphrase = passphrase.transpose().map_err(|problem| anyhow!(problem))?;
        let plan = Plan {
            name,
            root_algorithm,
            root_lifetime: root_valid,
            algorithm,
            lifetime: valid,
            passphrase,
        };
        let ca = Ca::init(&common.dir, &plan, SystemTime::now())?;
        eprintln!(
            "Move {} ({}) offline. Only rolling or revoking an issuing CA needs it.",
            ca.root_key_path().display(),
            if plan.passphrase.is_some() { "encrypted" } else { "not encrypted" }
        );
        common.print_hierarchy(&ca)
    }
}

impl Sign {
    fn execute(self) -> Result<()> {
        let (request, file) = (Request::load(&self.request)?, self.request.display());
        let requested =
            || request.names.iter().map(|name| name.parse()).collect::<Result<Vec<_>, String>>();
        let names = if self.name.is_empty() { requested() } else { Ok(self.name) };
        let names = names.map_err(|problem| anyhow!("{file}: {problem}; give `--name`"))?;
        ensure!(!names.is_empty(), "{file}: it asks for no name; give `--name`");
        if !request.extras.is_empty() {
            eprintln!(
                "warning: {file}: ignored what else it asks for: {}",
                printable(&request.extras.join(", "))
            );
        }
        self.grant.issue(names, &KeySource::Request(&request))
    }
}

impl Grant {
    fn issue(self, names: Vec<SubjectName>, key: &KeySource<'_>) -> Result<()> {
        let subject = Subject {
            names,
            usages: self.usage.concat(),
            claims: Claims { tenant: self.tenant, roles: self.role },
        };
        let issued = self.common.open()?.issue(key, &subject, self.valid, &self.out)?;
        for warning in &issued.warnings {
            eprintln!("warning: {warning}");
        }
        let files = json!({
            "cert": issued.chain_path.display().to_string(),
            "key": issued.key_path.map(|path| path.display().to_string()),
        });
        self.common
            .output
            .print_fields(describe::merge([describe::certificate(&issued.certificate), files]))
    }
}

impl Revoke {
    fn execute(self) -> Result<()> {
        let ca = self.common.open()?;
        let mut serials = BTreeSet::from_iter(self.which.serial);
        for file in &self.which.cert {
            serials.extend(Certificate::load_all(file)?.first().map(Certificate::serial));
        }
        let records = if self.which.name.is_empty() { Vec::new() } else { ca.records()? };
        for name in &self.which.name {
            let all = records.iter().map(|record| &record.certificate);
            let named: Vec<_> = all.filter(|one| one.subject_names().contains(name)).collect();
            ensure!(
                !named.is_empty(),
                "this CA has issued nothing for {name}; see `qshield ca list`"
            );
            serials.extend(named.into_iter().map(Certificate::serial));
        }
        let revoked =
            self.root.with(|key| ca.revoke(&Vec::from_iter(serials), self.reason, key))?;
        eprintln!("Gateways enforce this once they have the new {}.", ca.crl_path().display());
        self.common.print_records(&revoked)
    }
}

impl Common {
    fn open(&self) -> Result<Ca> {
        let ca = Ca::open(&self.dir, SystemTime::now)?;
        if let Err(error) = ca.finish_interrupted() {
            eprintln!("warning: {} is behind the CA's records: {error}", ca.crl_path().display());
        }
        Ok(ca)
    }

    fn print_hierarchy(&self, ca: &Ca) -> Result<()> {
        let (issuing, issuing_path) = ca.issuing_ca()?;
        self.output.print_fields(json!({
            "root": ca.root_path().display().to_string(),
            "root_algorithm": ca.root().public_key().to_string(),
            "root_not_after": describe::time(ca.root().not_after()),
            "issuing_ca": issuing_path.display().to_string(),
            "algorithm": issuing.public_key().to_string(),
            "not_after": describe::time(issuing.not_after()),
            "crl": ca.crl_path().display().to_string(),
        }))
    }

    fn print_records(&self, records: &[Record]) -> Result<()> {
        let described: Vec<Value> = records.iter().map(record).collect();
        let columns = ["serial", "status", "not_after", "algorithm", "tenant", "roles", "names"];
        let rows = described.iter().map(|fields| {
            columns.map(|column| match plain(&fields[column]) {
                none if none.is_empty() && column == "names" => plain(&fields["subject"]),
                none if none.is_empty() => "-".to_owned(),
                text => text,
            })
        });
        let heading = columns.map(str::to_uppercase);
        self.output.print([heading].into_iter().chain(rows), json!({ "certificates": described }))
    }
}

impl RootKeyFlags {
    fn with<T>(&self, use_key: impl FnOnce(&RootKey<'_>) -> T) -> T {
        let passphrase = || passphrase::read(self.passphrase_file.as_deref());
        use_key(&RootKey { path: self.root_key.as_deref(), passphrase: &passphrase })
    }
}

fn record(Record { certificate, status }: &Record) -> Value {
    let (time, reason) = match *status {
        Status::Revoked(time, reason) => (Some(describe::time(time)), reason.map(Reason::name)),
        _ => (None, None),
    };
    let standing = json!({ "status": status.name(), "revoked_at": time, "reason": reason });
    describe::merge([describe::certificate(certificate), standing])
}

fn signature(name: &str) -> Result<&'static Algorithm, String> {
    let choices = algorithm::all().filter(|one| {
        one.purpose() == Purpose::Signature && one.is_implemented() && **one != algorithm::RSA
    });
    // The curve's own name belongs to the key exchange.
    let found = algorithm::by_name(&format!("ECDSA-{name}")).or_else(|| algorithm::by_name(name));
    found.filter(|found| choices.clone().any(|one| one == *found)).ok_or_else(|| {
        format!(
            "unsupported algorithm for a new key; choose from {}",
            describe::texts(choices).join(", ")
        )
    })
}

fn usages(text: &str) -> Result<&'static [Usage], String> {
    Ok(match (!text.eq_ignore_ascii_case("both")).then(|| text.parse()).transpose()? {
        Some(Usage::Server) => &[Usage::Server],
        Some(Usage::Client) => &[Usage::Client],
        None => &Usage::BOTH,
    })
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text).ok();
    let fits = |time: &Duration| (Duration::from_secs(1)..=YEAR * 100).contains(time);
    parsed.filter(fits).ok_or("write a time from 1s to 100y with its unit, such as 12h, 90d or 3y")
}

fn ca_name(text: &str) -> Result<String, &'static str> {
    let fits = (1..=40).contains(&text.chars().count()) && !text.contains(char::is_control);
    fits.then(|| text.to_owned()).ok_or("give 1 to 40 characters on one line")
}
