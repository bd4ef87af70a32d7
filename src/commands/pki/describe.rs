//! Certificates and their kin as JSON fields, which the tables are made from too.

use std::time::SystemTime;

use qshield_pki::{Certificate, Crl, Examination, PublicKey, Request, Usage};
use qshield_tls::Policy;
use serde_json::{Value, json};

pub(crate) fn certificate(certificate: &Certificate) -> Value {
    let (claims, (signature, signature_bytes)) = (certificate.claims(), certificate.signature());
    let usages = Usage::BOTH
        .into_iter()
        .filter(|usage| !certificate.is_ca() && certificate.check_usage(*usage).is_ok());
    merge([
        json!({
            "kind": if certificate.is_ca() { "CA certificate" } else { "certificate" },
            "subject": certificate.subject().to_string(),
            "issuer": certificate.issuer().to_string(),
            "serial": certificate.serial().to_string(),
            "names": texts(certificate.subject_names()),
            "tenant": claims.tenant.map(|tenant| tenant.to_string()),
            "roles": texts(claims.roles),
            "usages": texts(usages),
            "not_before": time(certificate.not_before()),
            "not_after": time(certificate.not_after()),
        }),
        key_fields(&certificate.public_key()),
        json!({
            "signature": signature,
            "signature_bytes": signature_bytes,
            "bytes": certificate.der().len(),
        }),
    ])
}

/// What holds for a chain as a whole. A policy's `admits` says nothing of trust.
pub(crate) fn chain(examined: &Examination) -> Value {
    let algorithms = examined.algorithms().ok();
    let weakest = examined.weakest_link();
    let admits =
        |policy: &Policy| algorithms.as_ref().is_some_and(|all| policy.forbidden_in(all).is_none());
    let policies = Policy::built_in().into_iter().filter(admits).map(|one| one.name().to_owned());
    json!({
        "authentication": verdict(weakest.as_ref().map(|(link, _)| link.is_quantum_safe())),
        "weakest_link": weakest.as_ref().map(|(link, _)| link.name()),
        "weakest_link_owner": weakest.as_ref().map(|(_, owner)| owner),
        "weakest_link_category": weakest.as_ref().map(|(link, _)| link.category()),
        "policies": texts(policies),
    })
}

pub(crate) fn key(kind: &str, key: &PublicKey) -> Value {
    merge([json!({ "kind": kind }), key_fields(key)])
}

pub(crate) fn request(request: &Request) -> Value {
    merge([
        json!({
            "kind": "request",
            "subject": request.subject.to_string(),
            "names": request.names,
            "also_asks_for": request.extras,
        }),
        key_fields(&request.key),
        json!({ "signature": request.signature_algorithm, "signature_bytes": request.signature_len }),
    ])
}

pub(crate) fn crl(crl: &Crl) -> Value {
    json!({
        "kind": "CRL",
        "issuer": crl.issuer().to_string(),
        "number": crl.number.as_ref().map(ToString::to_string),
        "this_update": time(crl.this_update),
        "next_update": time(crl.next_update),
        "signature": crl.signature_algorithm,
        "signature_bytes": crl.signature_len,
        "revoked": texts(crl.revoked.keys()),
    })
}

fn key_fields(key: &PublicKey) -> Value {
    json!({
        "algorithm": key.to_string(),
        "key_status": verdict(key.algorithm().ok().map(|known| known.is_quantum_safe())),
        "public_key_bytes": key.bytes().len(),
        "public_key_sha256": key.fingerprint(),
    })
}

fn verdict(is_quantum_safe: Option<bool>) -> &'static str {
    match is_quantum_safe {
        Some(true) => "quantum-safe",
        Some(false) => "classical",
        None => "unknown",
    }
}

pub(crate) fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub(crate) fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

/// Joins objects into one.
pub(crate) fn merge(objects: impl IntoIterator<Item = Value>) -> Value {
    let fields = |object: Value| match object {
        Value::Object(fields) => fields,
        _ => serde_json::Map::new(),
    };
    Value::Object(objects.into_iter().flat_map(fields).collect())
}
