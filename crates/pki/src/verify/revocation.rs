//! The CRLs that a verifier holds, and what they say of a chain.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_base::files;

use crate::x509::{pem, signed};
use crate::{BACKDATE, Certificate, ChainEntry, Crl, Error, IssuerId, Rejection, Serial};

/// About a million entries.
pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;
/// Most CAs drop an entry once its certificate expires, so only the latest are remembered.
const MAX_DROPPED: usize = 100_000;

/// A file of CRLs, and of any certificates that are needed to check them.
#[derive(Clone, Debug)]
pub struct CrlFile {
    pub(super) path: PathBuf,
    pub(crate) crls: Vec<Arc<Crl>>,
    pub(super) certificates: Vec<Certificate>,
}

/// A CRL and the CA that signed it. That CA need not be trusted: the list bears only on chains
/// that pass through its very key.
#[derive(Clone, Debug)]
pub struct SignedCrl {
    pub crl: Arc<Crl>,
    pub(crate) signer: Certificate,
    pub file: PathBuf,
    /// Revocations that earlier CRLs listed and this one doesn't, as after a restore of the CA.
    pub(crate) dropped: Arc<BTreeMap<Serial, SystemTime>>,
}

/// Names a series of CRLs, of which the newest replaces the rest: one CA's, with one scope.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct CrlId {
    pub(crate) issuer: IssuerId,
    pub(crate) scope: Option<[u8; 32]>,
}

#[derive(Clone, Debug)]
pub(crate) struct Revocations {
    by_issuer: HashMap<IssuerId, Vec<SignedCrl>>,
    /// Issuing CAs that are trusted directly, and that their own issuers have revoked.
    revoked_anchors: HashMap<IssuerId, Rejection>,
    grace: Duration,
}

impl CrlFile {
    pub const MAX_BYTES: u64 = MAX_FILE_BYTES;

    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(path, &files::read(path, MAX_FILE_BYTES)?)
    }

    /// `path` is for messages.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let parse = || -> Result<_, String> {
            let crls = pem::decode(bytes, &[pem::CRL], "CRL", Crl::from_der)?;
            let has_certificates =
                pem::labels(bytes).iter().any(|label| pem::CERTIFICATES.contains(&label.as_str()));
            let certificates = has_certificates.then(|| Certificate::parse_all(bytes));
            Ok((crls.into_iter().map(Arc::new).collect(), certificates.transpose()?))
        };
        let (crls, certificates) = parse().map_err(|problem| Error::file(path, problem))?;
        Ok(Self { path: path.to_owned(), crls, certificates: certificates.unwrap_or_default() })
    }

    /// Finds each CRL's signer among `known` and the file's own certificates.
    pub fn verify(&self, known: &[Certificate]) -> Result<Vec<SignedCrl>, Error> {
        let verify = |crl: &Arc<Crl>| {
            let mut problem = "its CA's certificate is missing; add it to this file, or name it in a gateway's `crl_issuer`".to_owned();
            for signer in known.iter().chain(&self.certificates).filter(|one| crl.names_issuer(one))
            {
                match signed::verify(&crl.der, &signer.public_key()) {
                    Ok(()) if signer.may_sign_crls() => {
                        let (crl, signer, file) = (crl.clone(), signer.clone(), self.path.clone());
                        return Ok(SignedCrl { crl, signer, file, dropped: Arc::default() });
                    }
                    Ok(()) => problem = "its CA's key usage doesn't include cRLSign".to_owned(),
                    Err(rejection) => problem = rejection.to_string(),
                }
            }
            Err(Error::file(
                &self.path,
                format_args!("the CRL from \"{}\": {problem}", crl.issuer()),
            ))
        };
        self.crls.iter().map(verify).collect()
    }
}

impl SignedCrl {
    pub fn id(&self) -> CrlId {
        CrlId { issuer: self.signer.issuer_id(), scope: self.crl.scope.digest() }
    }

    /// Also enforces what `earlier` revoked for good and this list leaves out.
    pub fn succeeding(self, earlier: &Self) -> Self {
        let listed = earlier.crl.revoked.iter().map(|(serial, (time, _))| (serial, time));
        let lasting = listed.filter(|(serial, _)| !earlier.crl.on_hold.contains(serial));
        let all = lasting.chain(&*earlier.dropped).chain(&*self.dropped);
        let mut dropped =
            Vec::from_iter(all.filter(|(serial, _)| !self.crl.revoked.contains_key(serial)));
        dropped.sort_by_key(|&(serial, time)| (Reverse(time), serial));
        dropped.dedup();
        let latest = dropped.into_iter().take(MAX_DROPPED);
        let dropped = latest.map(|(serial, time)| (serial.clone(), *time)).collect();
        Self { dropped: Arc::new(dropped), ..self }
    }

    /// The same list, in force in place of the one in `file`.
    pub fn standing_for(self, file: PathBuf) -> Self {
        Self { file, ..self }
    }

    /// `other` must have the same [`id`](Self::id).
    pub fn is_older_than(&self, other: &Self, now: SystemTime) -> bool {
        self.gives_way_to(other, now)
            || (self.crl.is_older_than(&other.crl) && !other.gives_way_to(self, now))
    }

    pub fn is_from_the_future(&self, now: SystemTime) -> bool {
        self.crl.this_update > now + BACKDATE
    }

    /// A list that was numbered by a fast clock would outrank all that follow it, and one that was
    /// dated by a slow clock is stale from the start. The clock at fault may be ours, so either is
    /// replaced only where no revocation is lost.
    fn gives_way_to(&self, other: &Self, now: SystemTime) -> bool {
        let is_backdated =
            self.crl.this_update + BACKDATE < other.crl.this_update && now > self.crl.next_update;
        (self.is_from_the_future(now) || is_backdated)
            && !other.is_from_the_future(now)
            && now <= other.crl.next_update
            && self.crl.revoked.keys().all(|serial| other.crl.revoked.contains_key(serial))
    }

    fn check(&self, serial: &Serial) -> Result<(), Rejection> {
        let listed = self.crl.revoked.get(serial).map(|(time, _)| time);
        listed
            .or(self.dropped.get(serial))
            .map_or(Ok(()), |time| Err(Rejection::Revoked(serial.clone(), *time)))
    }
}

impl Revocations {
    pub(crate) fn new(crls: Vec<SignedCrl>, anchors: &[Certificate], grace: Duration) -> Self {
        let mut newest: HashMap<CrlId, SignedCrl> = HashMap::new();
        for crl in crls {
            if newest.get(&crl.id()).is_none_or(|held| !crl.crl.is_older_than(&held.crl)) {
                newest.insert(crl.id(), crl);
            }
        }
        let mut by_issuer: HashMap<IssuerId, Vec<SignedCrl>> = HashMap::new();
        for (id, crl) in newest {
            by_issuer.entry(id.issuer).or_default().push(crl);
        }
        let revocation_of = |anchor: &Certificate| {
            let mut above =
                by_issuer.values().flatten().filter(|crl| anchor.names_issuer(&crl.signer));
            Some((anchor.issuer_id(), above.find_map(|crl| crl.check(&anchor.serial()).err())?))
        };
        let revoked_anchors = anchors.iter().filter_map(revocation_of).collect();
        Self { by_issuer, revoked_anchors, grace }
    }

    pub(crate) fn covers(&self, issuer: &Certificate) -> bool {
        self.by_issuer.contains_key(&issuer.issuer_id())
    }

    /// A revocation is reported before any lack of a fresh CRL, which is the lesser news.
    pub(crate) fn check(&self, links: &[ChainEntry], now: SystemTime) -> Result<(), Rejection> {
        let mut unknown = None;
        for link in links {
            if let Some(revoked) = self.revoked_anchors.get(&link.issuer) {
                return Err(revoked.clone());
            }
            let Some(serial) = &link.serial else { continue };
            let Some(crls) = self.by_issuer.get(&link.issuer) else {
                unknown = Some(Rejection::NoCrl(serial.clone()));
                continue;
            };
            // A CA's serials are unique, so an entry in any partition counts.
            crls.iter().try_for_each(|signed| signed.check(serial))?;
            let in_scope =
                crls.iter().map(|signed| &signed.crl).filter(|crl| crl.scope.covers(link));
            match in_scope.max_by_key(|crl| crl.next_update) {
                None => unknown = Some(Rejection::NoCrlInScope(serial.clone())),
                Some(crl) if now > crl.next_update + self.grace => {
                    unknown = Some(Rejection::StaleCrl(crl.issuer().to_string(), crl.next_update));
                }
                Some(_) => {}
            }
        }
        unknown.map_or(Ok(()), Err)
    }
}
