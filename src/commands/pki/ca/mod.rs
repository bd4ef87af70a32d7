mod flags;

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};
use flags::{Common, Grant, Init, Issue, Publish, Revoke, Roll, RootKeyFlags, Sign};
use qshield_base::text::printable;
use qshield_pki::ca::{Ca, KeySource, Plan, Record, RootKey, Status};
use qshield_pki::{Certificate, Claims, Reason, Request, Subject, SubjectName};
use serde_json::{Value, json};

use super::describe;
use crate::support::output::plain;
use crate::support::passphrase;

pub(crate) use flags::CaCommand;

const ROOT_KEY: &str = "the root's key";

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
        let passphrase =
            passphrase::for_new(ROOT_KEY, self.passphrase_file.as_deref(), self.ask_passphrase);
        let passphrase = passphrase.map_err(|problem| anyhow!(problem))?;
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
        if let Some(date) = ca.last_crl_if_ahead() {
            eprintln!(
                "warning: {} is dated {}, in the future; check the clock, and once it is right run `qshield ca crl`",
                ca.crl_path().display(),
                describe::time(date)
            );
        }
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
        let passphrase = || passphrase::read(self.passphrase_file.as_deref(), ROOT_KEY);
        use_key(&RootKey { path: self.root_key.as_deref(), passphrase: &passphrase })
    }
}

fn record(Record { certificate, status }: &Record) -> Value {
    let (time, reason) = match *status {
        Status::Revoked(time, reason) => (Some(describe::time(time)), reason.map(Reason::name)),
        _ => (None, None),
    };
    let details = json!({ "status": status.name(), "revoked_at": time, "reason": reason });
    describe::merge([describe::certificate(certificate), details])
}
