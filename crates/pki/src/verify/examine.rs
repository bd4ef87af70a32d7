//! Explaining a chain link by link, for people.
//!
//! A handshake needs only a verdict on a leaf. This also takes a CA's own certificate or a KEM's,
//! checks the root's signature, and goes on past the first problem.

use std::time::{Duration, SystemTime};

use qshield_crypto::Algorithm;

use crate::{Certificate, ChainEntry, ChainSummary, Rejection, SignedCrl, TrustStore, Usage};

/// A leaf, the six intermediates that a handshake allows, and a root.
const MAX_PATH: usize = 8;
/// Bounds the signatures checked for one link.
const MAX_CANDIDATES: usize = 16;

/// What a chain is held to.
pub struct Expectations {
    /// Absent to check it only against itself.
    pub roots: Option<Vec<Certificate>>,
    pub crls: Vec<SignedCrl>,
    pub usage: Option<Usage>,
    pub at: SystemTime,
}

#[derive(Debug, Default)]
pub struct Examination {
    /// From the leaf as far as issuers were found.
    pub path: Vec<Certificate>,
    /// The certificates that were given and aren't on the path.
    pub others: Vec<Certificate>,
    pub problems: Vec<String>,
    pub notes: Vec<String>,
}

impl Examination {
    /// The leaf is the first of `given` that issued none of the others.
    pub fn of(mut given: Vec<Certificate>, expected: &Expectations) -> Self {
        let issues =
            |one: &Certificate| given.iter().any(|other| other != one && other.names_issuer(one));
        let Some(leaf) = given.iter().position(|one| !issues(one)).or(given.first().map(|_| 0))
        else {
            return Self::default();
        };
        let first = given[0].clone();
        let mut found = Self { path: vec![given.remove(leaf)], others: given, ..Self::default() };
        let is_anchored = found.climb(expected);
        for index in 0..found.path.len() {
            found.check_link(index, expected, is_anchored);
        }
        // TLS and other tools would take it for the leaf.
        if expected.roots.is_some() && !found.path.contains(&first) {
            found.fault(
                &first,
                &Rejection::invalid("it comes first in the file, and isn't part of the chain"),
            );
        }
        if let Some(roots) = expected.roots.clone().filter(|_| is_anchored) {
            found.check_as_a_gateway(TrustStore::of("", roots), expected);
        }
        found
    }

    /// Every key's algorithm from the leaf up, and that of an issuer who is only named.
    pub fn algorithms(&self) -> Result<Vec<&'static Algorithm>, Rejection> {
        let beyond = self.path.last().filter(|top| !top.is_self_issued());
        let keys = self.path.iter().map(Certificate::key_algorithm);
        keys.chain(beyond.map(Certificate::signature_algorithm)).collect()
    }

    /// The first algorithm in the lowest security category, and whose key it is.
    pub fn weakest_link(&self) -> Option<(&'static Algorithm, String)> {
        let owners = self
            .path
            .iter()
            .map(Certificate::subject)
            .chain(self.path.last().map(Certificate::issuer));
        let links = self.algorithms().ok()?.into_iter().zip(owners.map(ToString::to_string));
        links.min_by_key(|(algorithm, _)| algorithm.category())
    }

    /// Adds issuers to the path, and says whether it ends at a trusted certificate.
    fn climb(&mut self, expected: &Expectations) -> bool {
        let roots = expected.roots.as_deref().unwrap_or_default();
        while let Some(top) = self.path.last().cloned() {
            if roots.contains(&top) && (self.path.len() > 1 || top.is_self_issued()) {
                return true;
            }
            let issuer = roots
                .iter()
                .chain(&self.others)
                .filter(|one| top.names_issuer(one) && !self.path.contains(one))
                .take(MAX_CANDIDATES)
                .min_by_key(|one| {
                    (top.check_signature(one).is_err(), one.check_dates(expected.at).is_err())
                });
            let Some(issuer) = issuer.cloned().filter(|_| self.path.len() < MAX_PATH) else {
                if issuer.is_some() {
                    self.fault(&top, &Rejection::TooLong);
                } else if expected.roots.is_some() {
                    self.fault(&top, &Rejection::UnknownIssuer(top.issuer().to_string()));
                } else if !top.is_self_issued() {
                    self.notes.push(format!(
                        "\"{}\" isn't in the file, so its signature wasn't checked; use `cert verify`",
                        top.issuer()
                    ));
                }
                break;
            };
            self.others.retain(|other| *other != issuer);
            self.path.push(issuer);
        }
        false
    }

    fn check_link(&mut self, index: usize, expected: &Expectations, is_anchored: bool) {
        let certificate = self.path[index].clone();
        let is_anchor = is_anchored && index > 0 && index + 1 == self.path.len();
        let signer =
            self.path.get(index + 1).or(certificate.is_self_issued().then_some(&certificate));
        match signer.map(|signer| certificate.check_signature(signer)) {
            // Old roots sign themselves with SHA-1, and trust in them doesn't rest on that.
            Some(Err(why @ Rejection::Unsupported(_))) if is_anchor => {
                self.notes.push(format!("the root's own signature wasn't checked: {why}"));
            }
            Some(Err(why)) => self.fault(&certificate, &why),
            _ => {}
        }
        if let Err(why) = certificate.check_dates(expected.at) {
            self.fault(&certificate, &why);
        }
        if let Some(Err(why)) =
            expected.usage.filter(|_| index == 0).map(|usage| certificate.check_usage(usage))
        {
            self.fault(&certificate, &why);
        }
        if index > 0 && !(certificate.may_issue(index - 1) && (is_anchor || certificate.is_ca())) {
            self.fault(
                &certificate,
                &Rejection::invalid("it isn't a CA that may issue this chain"),
            );
        }
        if let Err(why) = certificate.check_critical_extensions()
            && !is_anchor
        {
            self.problems.push(why.to_string());
        }
    }

    /// Adds constraints and revocation, by the code that a handshake runs.
    fn check_as_a_gateway(&mut self, mut trust: TrustStore, expected: &Expectations) {
        let leaf = self.path[0].clone();
        if leaf.is_ca() || !leaf.is_version_3() {
            if let Err(why) = trust.check_constraints(&Vec::from_iter(&self.path), expected.usage) {
                self.fault(&leaf, &why);
            }
            let unfit = "TLS takes neither a CA's certificate nor version 1 as a leaf";
            match expected.usage {
                _ if self.path.len() == 1 => {}
                Some(_) => self.fault(&leaf, &Rejection::invalid(unfit)),
                None => self.notes.push(unfit.to_owned()),
            }
        } else if self.problems.is_empty() {
            let above: Vec<_> = self.path[1..].iter().map(|one| one.der().clone()).collect();
            if let Err(why) =
                trust.verify(leaf.der(), &above, expected.usage, &|_| true, expected.at)
            {
                self.fault(&leaf, &why);
            }
        }
        if !expected.crls.is_empty() {
            trust = trust.with_crls(expected.crls.clone(), Duration::ZERO);
            let links = ChainEntry::along(&self.path.iter().collect::<Vec<_>>());
            let chain_summary =
                ChainSummary { algorithms: Vec::new(), links, not_after: expected.at };
            self.problems.extend(
                trust.check_standing(&chain_summary, expected.at).err().map(|why| why.to_string()),
            );
        }
    }

    fn fault(&mut self, certificate: &Certificate, why: &Rejection) {
        self.problems.push(format!("\"{}\": {why}", certificate.subject()));
    }
}
