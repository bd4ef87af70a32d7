//! Requests about orders, their authorizations and their challenges.

use std::time::{Instant, SystemTime};

use hyper::StatusCode;
use hyper::header::{LINK, LOCATION};
use qshield_base::distinct;
use qshield_pki::{Request, SubjectName};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;

use super::jws::Jws;
use super::order_book::{self, Authorization, Issuing, Order, Validation};
use super::problem::{Problem, Result};
use super::state::{Caller, Reply, State, date, new_id};
use super::validator::Challenge;
use crate::protocol::{ChallengeKind, decode, encode};

const MAX_NAMES: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewOrder {
    identifiers: Vec<Identifier>,
    replaces: Option<String>,
    not_before: Option<String>,
    not_after: Option<String>,
}

#[derive(Deserialize)]
struct Identifier {
    r#type: String,
    value: String,
}

#[derive(Deserialize)]
struct Finalize {
    csr: String,
}

/// Names one authorization.
pub(super) struct Place {
    pub(super) account: String,
    pub(super) order: String,
    pub(super) index: usize,
}

impl State {
    pub(super) fn new_order(&self, request: &Jws, caller: &Caller) -> Result<Reply> {
        let NewOrder { identifiers, replaces, not_before, not_after } = request.payload()?;
        if not_before.or(not_after).is_some_and(|time| !time.is_empty()) {
            return Err(Problem::malformed(
                "this CA sets the lifetime; leave out notBefore and notAfter",
            ));
        } else if !(1..=MAX_NAMES).contains(&identifiers.len()) {
            return Err(Problem::malformed(format_args!(
                "an order takes 1 to {MAX_NAMES} identifiers"
            )));
        }
        let names = distinct(identifiers.iter().map(Identifier::name).collect::<Result<Vec<_>>>()?);
        names.iter().try_for_each(|name| self.check_permitted(name, caller))?;
        if let Some(id) = &replaces {
            self.check_replaces(id, &names, caller)?;
        }
        let authorize = |name| {
            let token = encode(qshield_pki::random::<32>().map_err(Problem::internal)?);
            Ok(Authorization { name, token, validation: Validation::Pending })
        };
        let (id, now) = (new_id()?, SystemTime::now());
        let order = Order {
            account: caller.id.clone(),
            key_digest: caller.account.key_digest.clone(),
            expires: now + order_book::LIFETIME,
            authorizations: names.into_iter().map(authorize).collect::<Result<_>>()?,
            replaces,
            certificate: Issuing::NotAsked,
        };
        let reply = self.describe_order(&id, &order).status(StatusCode::CREATED);
        self.orders.lock().add(id, order, now, Instant::now()).map(|()| reply)
    }

    fn check_replaces(&self, id: &str, names: &[SubjectName], caller: &Caller) -> Result<()> {
        let old = self.issued_as(id)?;
        if old.issuance.account != caller.id {
            Err(Problem::unauthorized("another account ordered the certificate in `replaces`"))
        } else if !old.names().iter().any(|name| names.contains(name)) {
            Err(Problem::malformed("the certificate in `replaces` has none of the order's names"))
        } else {
            Ok(())
        }
    }

    fn check_permitted(&self, name: &SubjectName, caller: &Caller) -> Result<()> {
        let of_key = &caller.key.allow;
        let whose = if !self.rules.allow.iter().any(|one| one.covers(name)) {
            "this CA".to_owned()
        } else if !(of_key.is_empty() || of_key.iter().any(|one| one.covers(name))) {
            format!("the binding key {}", caller.account.key_name)
        } else {
            return Ok(());
        };
        Err(Problem::new(
            "rejectedIdentifier",
            format_args!("{name} isn't among the names that {whose} permits"),
        ))
    }

    pub(super) fn order(&self, id: &str, caller: &Caller) -> Result<Reply> {
        self.with_order(id, &caller.id, |order| Ok(self.describe_order(id, order)))
    }

    pub(super) fn authorization(&self, request: &Jws, place: &Place) -> Result<Reply> {
        let deactivates =
            !request.is_empty() && request.payload::<Value>()?["status"] == "deactivated";
        let expires = self.with_order(&place.order, &place.account, |order| Ok(order.expires))?;
        self.with_authorization(place, |authorization| {
            if deactivates && !matches!(authorization.validation, Validation::Invalid(..)) {
                authorization.validation = Validation::Deactivated;
            }
            // Once one has ended, only that is listed.
            let kinds = match authorization.validation {
                Validation::Valid(kind, _) | Validation::Invalid(kind, _) => vec![kind],
                _ => ChallengeKind::ALL.to_vec(),
            };
            Ok(Reply::json(&json!({
                "identifier": identifier(&authorization.name),
                "status": authorization.validation.status(),
                "expires": date(expires),
                "challenges": Vec::from_iter(kinds.into_iter().map(|kind| self.describe_challenge(place, kind, authorization))),
            })))
        })
    }

    /// Gives the challenge to check, unless its authorization has had its one attempt.
    pub(super) fn start_challenge(
        &self,
        place: &Place,
        kind: ChallengeKind,
        caller: &Caller,
    ) -> Result<Option<Challenge>> {
        self.with_authorization(place, |Authorization { name, token, validation }| {
            Ok((*validation == Validation::Pending).then(|| {
                *validation = Validation::Running(kind);
                Challenge {
                    kind,
                    name: name.clone(),
                    token: token.clone(),
                    thumbprint: caller.account.jwk.thumbprint(),
                }
            }))
        })
    }

    pub(super) async fn run_challenge(
        &self,
        place: &Place,
        challenge: &Challenge,
    ) -> Result<Reply> {
        let (kind, name) = (challenge.kind, &challenge.name);
        let problem = self.rules.validator.check(challenge).await.err();
        self.metrics.validated(problem.as_ref().map(|problem| problem.kind));
        if let Some(problem) = &problem {
            info!("{kind} failed for {name}, of the account {}: {}", place.account, problem.detail);
        }
        self.with_authorization(place, |authorization| {
            if authorization.validation == Validation::Running(kind) {
                authorization.validation = match problem {
                    Some(problem) => Validation::Invalid(kind, Box::new(problem)),
                    None => Validation::Valid(kind, SystemTime::now()),
                };
            }
            Ok(())
        })?;
        self.challenge(place, kind)
    }

    pub(super) fn challenge(&self, place: &Place, kind: ChallengeKind) -> Result<Reply> {
        let body =
            self.with_authorization(place, |one| Ok(self.describe_challenge(place, kind, one)))?;
        let up = self.authorization_url(&place.order, place.index);
        Ok(Reply::json(&body).header(LINK, format_args!("<{up}>;rel=\"up\"")))
    }

    pub(super) fn finalize(&self, request: &Jws, id: &str, caller: &Caller) -> Result<Reply> {
        let ready_names = |order: &mut Order| match order.status() {
            "ready" => Ok(Vec::from_iter(order.authorizations.iter().map(|one| one.name.clone()))),
            status => Err(Problem::new("orderNotReady", format_args!("the order is {status}"))),
        };
        let names = self.with_order(id, &caller.id, ready_names)?;
        let signing_request = signing_request(request, &names)?;
        self.with_order(id, &caller.id, |order| {
            ready_names(order).map(|_| order.certificate = Issuing::Running)
        })?;
        let issued = self.issue(&signing_request, names, id, caller);
        self.with_order(id, &caller.id, |order| {
            order.certificate = issued.clone().map_or(Issuing::NotAsked, Issuing::Done);
            issued.map(|_| self.describe_order(id, order))
        })
    }

    fn with_order<T>(
        &self,
        id: &str,
        account: &str,
        work: impl FnOnce(&mut Order) -> Result<T>,
    ) -> Result<T> {
        work(self.orders.lock().get(id, account, SystemTime::now())?)
    }

    fn with_authorization<T>(
        &self,
        place: &Place,
        work: impl FnOnce(&mut Authorization) -> Result<T>,
    ) -> Result<T> {
        self.with_order(&place.order, &place.account, |order| {
            work(
                order
                    .authorizations
                    .get_mut(place.index)
                    .ok_or_else(|| Problem::not_found("authorization"))?,
            )
        })
    }

    fn authorization_url(&self, order: &str, index: usize) -> String {
        self.url(format_args!("order/{order}/authorization/{index}"))
    }

    fn describe_order(&self, id: &str, order: &Order) -> Reply {
        let (url, all) = (self.url(format_args!("order/{id}")), &order.authorizations);
        let mut body = json!({
            "status": order.status(),
            "expires": date(order.expires),
            "identifiers": Vec::from_iter(all.iter().map(|one| identifier(&one.name))),
            "authorizations": Vec::from_iter((0..all.len()).map(|index| self.authorization_url(id, index))),
            "finalize": format!("{url}/finalize"),
        });
        if let Issuing::Done(serial) = &order.certificate {
            body["certificate"] = self.url(format_args!("certificate/{serial}")).into();
        }
        if let Some(replaces) = &order.replaces {
            body["replaces"] = replaces.as_str().into();
        }
        Reply::json(&body).header(LOCATION, url)
    }

    fn describe_challenge(
        &self,
        place: &Place,
        kind: ChallengeKind,
        authorization: &Authorization,
    ) -> Value {
        let mut body = match &authorization.validation {
            Validation::Running(which) if *which == kind => json!({ "status": "processing" }),
            Validation::Valid(which, at) if *which == kind => {
                json!({ "status": "valid", "validated": date(*at) })
            }
            Validation::Invalid(which, why) if *which == kind => {
                json!({ "status": "invalid", "error": why.to_json() })
            }
            _ => json!({ "status": "pending" }),
        };
        body["type"] = kind.to_string().into();
        body["url"] =
            format!("{}/{kind}", self.authorization_url(&place.order, place.index)).into();
        body["token"] = authorization.token.as_str().into();
        body
    }
}

impl Identifier {
    fn name(&self) -> Result<SubjectName> {
        let value = &self.value;
        let rejected =
            |why: &str| Err(Problem::new("rejectedIdentifier", format_args!("{value:?} {why}")));
        match (&*self.r#type, value.parse()) {
            ("dns", _) if value.contains('*') => {
                rejected("is a wildcard, which needs dns-01, and this CA has none")
            }
            ("dns", _) if value.split('.').any(is_bad_punycode) => {
                rejected("has an xn-- label that isn't valid Punycode")
            }
            ("dns", Ok(name @ SubjectName::Dns(_))) | ("ip", Ok(name @ SubjectName::Ip(_))) => {
                Ok(name)
            }
            ("dns", _) => rejected("isn't a DNS name"),
            ("ip", _) => rejected("isn't an IP address"),
            _ => {
                Err(Problem::new("unsupportedIdentifier", "an identifier's type must be dns or ip"))
            }
        }
    }
}

fn is_bad_punycode(label: &str) -> bool {
    label.to_ascii_lowercase().starts_with("xn--") && url::Host::parse(label).is_err()
}

fn identifier(name: &SubjectName) -> Value {
    let kind = if matches!(name, SubjectName::Ip(_)) { "ip" } else { "dns" };
    json!({ "type": kind, "value": name.to_string() })
}

/// Only its key is used. The certificate's names come from the order.
fn signing_request(request: &Jws, names: &[SubjectName]) -> Result<Request> {
    let bad = |why: &str| Problem::new("badCSR", why);
    let der =
        decode(&request.payload::<Finalize>()?.csr).ok_or_else(|| bad("it isn't in base64url"))?;
    let parsed = Request::parse(&der).map_err(|why| bad(&why))?;
    let asked = parsed
        .names
        .iter()
        .map(|name| name.parse())
        .collect::<std::result::Result<Vec<SubjectName>, _>>();
    // One of the order's names may be in the common name alone.
    let common_name =
        parsed.subject.common_name().ok().flatten().and_then(|name| name.value().parse().ok());
    let is_same = |asked: Vec<_>| {
        asked.iter().all(|one| names.contains(one))
            && names.iter().all(|one| asked.contains(one) || common_name.as_ref() == Some(one))
    };
    if !asked.is_ok_and(is_same) {
        return Err(bad("its names aren't those of the order"));
    } else if request.is_signed_by(parsed.key.bytes()) {
        return Err(bad("it has the account's own key; make another"));
    }
    Ok(parsed)
}
