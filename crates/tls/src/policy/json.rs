//! A policy as a control plane sends and stores it: spelt out, with no base to extend.

use qshield_base::{distinct, toml_file};
use qshield_crypto::Algorithm;
use qshield_crypto::algorithm::Purpose;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::file::{secondary, session_age, suite, usable};
use crate::{Policy, Version};

const MAX_NAME_BYTES: usize = 255;

/// The fields that `policy show` prints.
#[derive(Deserialize, Serialize)]
struct Fields {
    name: String,
    key_exchange: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    secondary_key_exchange: Option<String>,
    signatures: Vec<String>,
    cipher_suites: Vec<String>,
    min_version: String,
    drain: String,
    max_session_age: String,
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = |all: &[&Algorithm]| all.iter().map(|one| one.name().to_owned()).collect();
        let fields = Fields {
            name: self.name.clone(),
            key_exchange: names(&self.key_exchange),
            secondary_key_exchange: self.secondary_key_exchange.map(ToString::to_string),
            signatures: names(&self.signatures),
            cipher_suites: self.cipher_suites.iter().map(|one| one.name().to_owned()).collect(),
            min_version: self.min_version.to_string(),
            drain: humantime::format_duration(self.drain).to_string(),
            max_session_age: humantime::format_duration(self.max_session_age).to_string(),
        };
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Fields::deserialize(deserializer)?.check().map_err(de::Error::custom)
    }
}

impl Fields {
    fn check(self) -> Result<Policy, String> {
        // TLS 1.2's suites follow from the others.
        let suites = self.cipher_suites.iter().filter(|name| !name.starts_with("TLS_ECDHE_"));
        let policy = Policy {
            summary: String::new(),
            key_exchange: some("key_exchange", &self.key_exchange, |name| {
                usable(name, Purpose::KeyExchange)
            })?,
            secondary_key_exchange: self
                .secondary_key_exchange
                .as_deref()
                .map(secondary)
                .transpose()?,
            signatures: some("signatures", &self.signatures, |name| {
                usable(name, Purpose::Signature)
            })?,
            cipher_suites: some("cipher_suites", suites, suite)?,
            min_version: self.min_version.parse()?,
            drain: toml_file::duration(&self.drain)?,
            max_session_age: session_age(&self.max_session_age)?,
            name: self.name,
        };
        let is_quantum_safe = policy.enforces_quantum_safe_key_exchange()
            || policy.enforces_quantum_safe_authentication();
        let built_in = Policy::named(&policy.name).ok();
        if !(1..=MAX_NAME_BYTES).contains(&policy.name.len())
            || policy.name.contains(char::is_control)
        {
            Err(format!("a policy's name is 1 to {MAX_NAME_BYTES} bytes on one line"))
        } else if policy
            .secondary_key_exchange
            .is_some_and(|one| !policy.key_exchange.contains(&one))
        {
            Err("`secondary_key_exchange` must be in `key_exchange` too".to_owned())
        } else if is_quantum_safe && policy.min_version == Version::Tls12 {
            Err("TLS 1.2 needs a classical key exchange and signature".to_owned())
        } else if let Some(built_in) = built_in {
            // History and evidence go by names.
            let is_same = built_in == Policy { summary: built_in.summary.clone(), ..policy };
            let problem =
                format!("{} is a built-in policy's name; give yours another", built_in.name);
            is_same.then_some(built_in).ok_or(problem)
        } else {
            Ok(policy)
        }
    }
}

fn some<'a, T: PartialEq>(
    key: &str,
    names: impl IntoIterator<Item = &'a String>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Vec<T>, String> {
    let all = names.into_iter().map(|name| parse(name)).collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() { Err(format!("`{key}` is empty")) } else { Ok(distinct(all)) }
}
