//! A pod's annotations. Only the numbers and names that are parsed here go any further.

use std::collections::BTreeSet;
use std::num::NonZeroU16;

use qshield_base::text::sanitize;
use qshield_fleet::mesh::SIDECAR_PORTS;
use serde_json::Value;

use crate::names::{ALLOW, CLEARTEXT_PORTS, MESH_LABEL, PREFIX, is_name};

const MAX_ITEMS: usize = 100;

pub(super) struct Annotations {
    pub(super) cleartext_ports: BTreeSet<NonZeroU16>,
    /// SPIFFE IDs, which may end in `/*`.
    pub(super) allow: BTreeSet<String>,
}

pub(super) fn parse(all: &Value, trust_domain: &str) -> Result<Annotations, String> {
    // A mistyped `allow` would admit everyone.
    let keys = all.as_object().into_iter().flat_map(|all| all.keys());
    let is_unknown = |key: &&String| {
        key.starts_with(PREFIX) && ![ALLOW, CLEARTEXT_PORTS].contains(&key.as_str())
    };
    if let Some(key) = keys.into_iter().find(is_unknown) {
        return Err(format!(
            "there is no annotation {}; there are {ALLOW} and {CLEARTEXT_PORTS}, and {MESH_LABEL} is a label",
            sanitize(key, 100)
        ));
    }
    let cleartext_ports =
        items(all, CLEARTEXT_PORTS, "a port of this pod, such as 8080", |text| {
            text.parse().ok().filter(|port: &NonZeroU16| !SIDECAR_PORTS.contains(&port.get()))
        })?;
    let namespaces = format!("spiffe://{trust_domain}/ns/");
    let expected = format!("NAMESPACE/ACCOUNT, NAMESPACE/* or {namespaces}NAMESPACE/sa/ACCOUNT");
    let allow = items(all, ALLOW, &expected, |text| {
        let (namespace, account) = match text.strip_prefix(&namespaces) {
            Some(path) => path.split_once("/sa/")?,
            None => text.split_once('/')?,
        };
        let is_sound = is_name(namespace) && (account == "*" || is_name(account));
        is_sound.then(|| format!("{namespaces}{namespace}/sa/{account}"))
    })?;
    let allow = allow.unwrap_or_else(|| [format!("{namespaces}*")].into());
    if allow.is_empty() {
        return Err(format!(
            "{ALLOW} is empty; name the callers, or remove it to admit every meshed pod"
        ));
    }
    Ok(Annotations { cleartext_ports: cleartext_ports.unwrap_or_default(), allow })
}

fn items<T: Ord>(
    all: &Value,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<BTreeSet<T>>, String> {
    let Some(text) = all[key].as_str() else { return Ok(None) };
    let words = text.split(|letter: char| letter.is_whitespace() || ",;[]\"".contains(letter));
    let read = |word| {
        parse(word).ok_or_else(|| format!("{key}: {:?} isn't {expected}", sanitize(word, 100)))
    };
    let items: BTreeSet<T> =
        words.filter(|word| !word.is_empty()).map(read).collect::<Result<_, _>>()?;
    if items.len() > MAX_ITEMS {
        return Err(format!("{key} has over the limit of {MAX_ITEMS} entries"));
    }
    Ok(Some(items))
}
