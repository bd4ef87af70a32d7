#[cfg(target_os = "linux")]
mod acme;
mod flags;
mod hierarchy;

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};
use flags::{Common, Grant, Issue, Publish, Renew, Revoke, Sign};
use qshield_base::text::printable;
use qshield_pki::ca::{Ca, KeySource, Record, Status};
use qshield_pki::{
    Certificate, Claims, PassphraseSource, PublicKey, Reason, Request, Signer, Subject, SubjectName,
};
use serde_json::{Value, json};

use super::describe;
use crate::support::output::plain;
use crate::support::passphrase;

pub(crate) use flags::CaCommand;

impl CaCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::Init(init) => init.execute(),
            Self::Issue(issue) => issue.execute(),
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
            Self::Roll(roll) => roll.execute(),
            Self::Renew(renew) => renew.execute(),
            Self::Import(import) => import.execute(),
            #[cfg(target_os = "linux")]
            Self::Acme(command) => command.execute(),
        }
    }
}

impl Issue {
    fn execute(self) -> Result<()> {
        let Self { name, algorithm, key, grant } = self;
        let ca = grant.common.open()?;
        let key = match key {
            None => KeySource::Generate(algorithm),
            Some(uri) => {
                let algorithm = algorithm
                    .map_or_else(|| anyhow::Ok(ca.issuing_ca()?.0.public_key().algorithm()?), Ok)?;
                let key = Signer::find_or_generate(&uri, algorithm, &passphrase::source(None))?;
                KeySource::Existing(PublicKey::of(key.public_key())?)
            }
        };
        grant.issue(&ca, name, &key)
    }
}

impl Renew {
    fn execute(self) -> Result<()> {
        let renewed = self.common.open()?.renew(&self.file, self.valid, self.within)?;
        for warning in renewed.iter().flat_map(|issued| &issued.warnings) {
            eprintln!("warning: {warning}");
        }
        let result =
            json!({ "cert": self.file.display().to_string(), "renewed": renewed.is_some() });
        self.common.output.print_fields(describe::merge([
            describe::certificate(&Certificate::load_all(&self.file)?[0]),
            result,
        ]))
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
        let ca = self.grant.common.open()?;
        self.grant.issue(&ca, names, &KeySource::Request(&request))
    }
}

impl Grant {
    fn issue(self, ca: &Ca, names: Vec<SubjectName>, key: &KeySource<'_>) -> Result<()> {
        let subject = Subject {
            names,
            usages: self.usage.concat(),
            claims: Claims { tenant: self.tenant, roles: self.role },
        };
        let issued = ca.issue(key, &subject, self.valid, &self.out)?;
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
        let revoked = ca.revoke(&Vec::from_iter(serials), self.reason, &self.root.into())?;
        eprintln!("Gateways enforce this once they have the new {}.", ca.crl_path().display());
        self.common.print_records(&revoked)
    }
}

impl Common {
    fn passphrase(&self) -> PassphraseSource {
        passphrase::source(self.issuing_passphrase_file.as_deref())
    }

    fn open(&self) -> Result<Ca> {
        let ca = Ca::open(&self.dir, SystemTime::now)?.with_passphrase(self.passphrase());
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

fn record(Record { certificate, status }: &Record) -> Value {
    let (time, reason) = match *status {
        Status::Revoked(time, reason) => (Some(describe::time(time)), reason.map(Reason::name)),
        _ => (None, None),
    };
    let details = json!({ "status": status.name(), "revoked_at": time, "reason": reason });
    describe::merge([describe::certificate(certificate), details])
}
