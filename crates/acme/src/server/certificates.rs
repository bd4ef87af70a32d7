//! Issuing, fetching and revoking certificates, and saying when to renew them.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::header::RETRY_AFTER;
use qshield_base::files;
use qshield_pki::ca::{KeySource, RootKey};
use qshield_pki::{
    BACKDATE, Certificate, Claims, Contents, CrlFile, Reason, Request, Serial, Subject, SubjectName,
};
use serde::Deserialize;
use serde_json::json;
use tracing::{info, warn};

use super::folder::Issuance;
use super::jws::Jws;
use super::problem::{Problem, Result};
use super::state::{Caller, PublishedCrls, Reply, State, date};
use crate::protocol::{decode, lifetime, part_way, renewal_id};

const SECOND: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_hours(6);

/// A certificate that this server issued.
pub(super) struct Issued {
    pub(super) issuance: Issuance,
    /// Leaf first, and never empty.
    chain: Vec<Certificate>,
}

#[derive(Deserialize)]
struct Revocation {
    certificate: String,
    reason: Option<u8>,
}

impl Issued {
    /// There is at least one.
    pub(super) fn names(&self) -> Vec<SubjectName> {
        self.chain[0].subject_names().to_vec()
    }
}

impl State {
    pub(super) fn issue(
        &self,
        request: &Request,
        names: Vec<SubjectName>,
        order: &str,
        caller: &Caller,
    ) -> Result<Serial> {
        let listed = Vec::from_iter(names.iter().map(ToString::to_string)).join(", ");
        let subject =
            Subject { names, usages: self.rules.usages.clone(), claims: Claims::default() };
        let issue = || -> anyhow::Result<Serial> {
            let out = self.folder.path().join(order);
            let issued = (self.rules.open_ca)()?.issue(
                &KeySource::Request(request),
                &subject,
                self.rules.lifetime,
                &out,
            )?;
            issued.warnings.iter().for_each(|warning| warn!("{warning}"));
            let chain = files::read_text(&issued.chain_path, 1 << 20)?.to_string();
            files::remove(&issued.chain_path)?;
            let serial = issued.certificate.serial();
            self.folder.keep_issuance(&serial, &Issuance { account: caller.id.clone(), chain })?;
            Ok(serial)
        };
        let serial = issue().map_err(Problem::internal)?;
        self.metrics.issued.inc();
        let (key, account, binding) = (&request.key, &caller.id, &caller.account.key_name);
        info!(
            "issued {serial} ({key}) for {listed} to the account {account}, of the binding key {binding}"
        );
        Ok(serial)
    }

    pub(super) fn certificate(&self, serial: &str, caller: &Caller) -> Result<Reply> {
        let Issued { issuance, .. } =
            self.issued(&serial.parse().map_err(|_| Problem::not_found("certificate"))?)?;
        if issuance.account != caller.id {
            return Err(Problem::unauthorized("another account ordered that certificate"));
        }
        Ok(Reply::new("application/pem-certificate-chain", issuance.chain))
    }

    /// For the account that ordered it, one that has proved all its names, or whoever has its key.
    pub(super) fn revoke(&self, request: &Jws, caller: Option<&Caller>) -> Result<Reply> {
        let Revocation { certificate, reason } = request.payload()?;
        let shown = decode(&certificate).and_then(|der| Certificate::from_der(der.into()).ok());
        let shown = shown.ok_or_else(|| Problem::malformed("can't read the certificate"))?;
        let issued = self.issued(&shown.serial())?;
        let is_entitled = match caller {
            Some(caller) if caller.id == issued.issuance.account => true,
            Some(caller) => {
                let (orders, now) = (self.orders.lock(), SystemTime::now());
                issued.names().iter().all(|name| orders.is_authorized(&caller.id, name, now))
            }
            None => request.is_signed_by(shown.public_key().bytes()),
        };
        if shown != issued.chain[0] || !is_entitled {
            return Err(Problem::unauthorized(
                "sign with the account that ordered the certificate, one that has proved all its names, or its key",
            ));
        } else if self.is_revoked(&issued)? {
            return Err(Problem::new("alreadyRevoked", "the certificate is already revoked"));
        }
        let reason = reason.filter(|code| *code != 0).map(reason_for).transpose()?;
        let revoke = || -> anyhow::Result<_> {
            // Only an issuing CA's revocation would need the root's key.
            let no_root = RootKey { location: None, passphrase: Default::default() };
            Ok((self.rules.open_ca)()?.revoke(&[shown.serial()], reason, &no_root)?)
        };
        revoke().map_err(Problem::internal)?;
        info!("revoked {} at its holder's request", shown.serial());
        Ok(Reply::empty())
    }

    /// RFC 9773. A revoked certificate's window is in the past, so that its holder renews at once.
    pub(super) fn renewal_info(&self, id: &str) -> Result<Reply> {
        let issued = self.issued_as(id)?;
        let span = lifetime(&issued.chain[0], issued.chain[0].not_before() + BACKDATE);
        let (start, end) = match self.is_revoked(&issued)? {
            true => (span.start - BACKDATE * 2, span.start - BACKDATE),
            false => (part_way(&span, 2.0 / 3.0), part_way(&span, 0.75) + SECOND),
        };
        let poll = (span.end.duration_since(span.start).unwrap_or_default() / 10)
            .clamp(SECOND, LONGEST_POLL);
        let window = json!({ "suggestedWindow": { "start": date(start), "end": date(end) } });
        Ok(Reply::json(&window).header(RETRY_AFTER, poll.as_secs()))
    }

    /// By its ID in renewal information.
    pub(super) fn issued_as(&self, id: &str) -> Result<Issued> {
        let serial = id.split_once('.').and_then(|(_, serial)| decode(serial));
        let serial = serial.ok_or_else(|| Problem::malformed("that isn't a certificate's ID"))?;
        let issued = self.issued(&Serial::new(&serial))?;
        let is_same = renewal_id(&issued.chain[0]).is_some_and(|halves| halves.join(".") == id);
        is_same.then_some(issued).ok_or_else(|| Problem::not_found("certificate"))
    }

    /// The CA's `crl.pem`, read again whenever it has been replaced.
    pub(super) fn published_crls(&self) -> Result<Arc<PublishedCrls>> {
        let read = || -> anyhow::Result<_> {
            let mut held = self.crls.lock();
            let file =
                self.crl_path.metadata().map_err(|why| files::unreadable(&self.crl_path, &why))?;
            let stamp: (u64, SystemTime) = (file.ino(), file.modified()?);
            if let Some(same) = held.as_ref().filter(|held| held.stamp == stamp) {
                return Ok(same.clone());
            }
            let bytes = files::read(&self.crl_path, CrlFile::MAX_BYTES)?.to_vec().into();
            let crls = Contents::load(&self.crl_path, &Default::default())?.crls;
            Ok(held.insert(Arc::new(PublishedCrls { stamp, bytes, crls })).clone())
        };
        read().map_err(Problem::internal)
    }

    /// Itself, or with its issuing CA.
    fn is_revoked(&self, issued: &Issued) -> Result<bool> {
        let published = self.published_crls()?;
        let is_listed = |one: &Certificate| {
            published
                .crls
                .iter()
                .any(|crl| crl.issuer() == one.issuer() && crl.revoked.contains_key(&one.serial()))
        };
        Ok(issued.chain.iter().any(is_listed))
    }

    fn issued(&self, serial: &Serial) -> Result<Issued> {
        // A longer one is none of ours, and wouldn't fit in a file's name.
        let found = (serial.as_bytes().len() <= 20).then(|| self.folder.issuance(serial));
        let found = found.transpose().map_err(Problem::internal)?.flatten();
        let issuance = found.ok_or_else(|| Problem::not_found("certificate"))?;
        let chain = Certificate::parse_all(issuance.chain.as_bytes()).map_err(Problem::internal)?;
        Ok(Issued { issuance, chain })
    }
}

fn reason_for(code: u8) -> Result<Reason> {
    let name = match code {
        1 => "key-compromise",
        3 => "affiliation-changed",
        4 => "superseded",
        5 => "cessation-of-operation",
        _ => return Err(Problem::new("badRevocationReason", "the reason must be 0, 1, 3, 4 or 5")),
    };
    name.parse().map_err(Problem::internal)
}
