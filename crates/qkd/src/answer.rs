//! Checks what a key manager answered. A parser's own errors may quote a key, so none is passed on.

use base64ct::{Base64, Base64Unpadded, Encoding};
use hyper::StatusCode;
use qshield_base::text::sanitize;
use serde_json::Value;
use zeroize::Zeroizing;

use crate::wire::{KeyContainer, NamedKey};
use crate::{KEY_BITS, Key, KeyId, SaeId, Status};

const MAX_QUOTED_CHARACTERS: usize = 300;
/// A 256-bit key takes 43 characters of base64.
const KEY_LIKE_RUN: usize = 40;
const CHECK_URL: &str = "check that the URL is that of its ETSI GS QKD 014 interface";

#[derive(Clone, Copy)]
pub(crate) enum Call<'a> {
    Status,
    Draw,
    Redeem(&'a KeyId),
}

pub(crate) fn status(body: &[u8]) -> Result<Status, String> {
    let mut status: Status = serde_json::from_slice(body)
        .map_err(|_| format!("its answer isn't a status as the standard has it; {CHECK_URL}"))?;
    let Status { source_kme_id, target_kme_id, master_sae_id, slave_sae_id, .. } = &mut status;
    for name in [source_kme_id, target_kme_id, master_sae_id, slave_sae_id].into_iter().flatten() {
        *name = one_line(name);
    }
    Ok(status)
}

pub(crate) fn has_no_key(body: &[u8]) -> bool {
    serde_json::from_slice(body).is_ok_and(|KeyContainer { keys }| keys.is_empty())
}

/// The one key in a container.
pub(crate) fn key(body: &[u8], call: Call<'_>) -> Result<(KeyId, Key), String> {
    let fault = |what: &str| format!("it sent {what}; report that to whoever runs it");
    let KeyContainer { keys } = serde_json::from_slice(body)
        .map_err(|_| format!("its answer isn't a key container; {CHECK_URL}"))?;
    let NamedKey { id, key } = match keys.as_slice() {
        [only] => only,
        [] => return Err("it sent no key; check its stock with `qshield qkd status`".to_owned()),
        several => return Err(fault(&format!("{} keys for a request of one", several.len()))),
    };
    if matches!(call, Call::Redeem(wanted) if !wanted.is(id)) {
        return Err(fault("a key with another ID than the one asked for"));
    }
    let id = id.parse().map_err(|rule| fault(&format!("a malformed key ID ({rule})")))?;

    let mut buffer = Zeroizing::new(vec![0; key.len()]);
    let decoded = if key.ends_with('=') {
        Base64::decode(key.as_bytes(), &mut buffer)
    } else {
        Base64Unpadded::decode(key.as_bytes(), &mut buffer)
    };
    let bytes = decoded.map_err(|_| fault("a key that isn't base64"))?;
    let mut key = Key::default();
    if bytes.len() != key.len() {
        let bits = bytes.len() * 8;
        return Err(format!("it sent a key of {bits} bits; set it to give keys of {KEY_BITS}"));
    }
    key.copy_from_slice(bytes);
    Ok((id, key))
}

/// Explains any answer but 200.
pub(crate) fn refusal(code: StatusCode, body: &[u8], call: Call<'_>, peer: &SaeId) -> String {
    let next_step = match (code.as_u16(), call) {
        (400, Call::Status) => format!("check that it knows the peer as {peer}"),
        (400, Call::Draw) => {
            format!("check that it knows the peer as {peer}, and has {KEY_BITS}-bit keys in stock")
        }
        (400, Call::Redeem(_)) => format!(
            "check that {peer} drew the key at this key manager's partner, and that it is unused; \
             if keys reach this site late, raise handshake_timeout at both ends"
        ),
        (401 | 403, Call::Redeem(_)) => {
            format!("check that {peer} drew the key for the SAE that our certificate names")
        }
        (401 | 403, _) => format!("have our certificate registered there, as an SAE beside {peer}"),
        (500.., Call::Draw) => {
            "it may be out of keys; check its stock with `qshield qkd status`".to_owned()
        }
        (500.., _) => "look at its own log, and try again".to_owned(),
        _ => format!("{CHECK_URL}, and that it knows the peer as {peer}"),
    };
    match one_line(&without_keys(&message(body))) {
        said if said.is_empty() => format!("it answered {code}; {next_step}"),
        said => format!("it answered {code} ({said}); {next_step}"),
    }
}

/// The standard's `message` and `details`, or a body of plain text.
fn message(body: &[u8]) -> String {
    let Ok(error) = serde_json::from_slice::<Value>(body) else {
        let text = str::from_utf8(body).unwrap_or_default().trim();
        return if text.starts_with(['<', '{', '[']) { String::new() } else { text.to_owned() };
    };
    let details = error["details"].as_array().into_iter().flatten();
    let details = details.filter_map(Value::as_object).flatten().map(|(name, value)| {
        format!("{name}: {}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    });
    let parts = error["message"].as_str().map(str::to_owned).into_iter().chain(details);
    parts.collect::<Vec<_>>().join(", ")
}

/// A careless key manager might quote a key in its message, which we then would log.
fn without_keys(text: &str) -> String {
    let is_outside = |one: char| !one.is_ascii_alphanumeric() && !"+/".contains(one);
    let masked = text.split_inclusive(is_outside).map(|piece| {
        let (run, end) = piece.split_at(piece.find(is_outside).unwrap_or(piece.len()));
        [if run.len() < KEY_LIKE_RUN { run } else { "[hidden]" }, end]
    });
    masked.flatten().collect()
}

/// Makes a peer's text fit for a log.
pub(crate) fn one_line(text: &str) -> String {
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let ellipsis = if words.chars().count() > MAX_QUOTED_CHARACTERS { "…" } else { "" };
    sanitize(&words, MAX_QUOTED_CHARACTERS) + ellipsis
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    /// 32 bytes of 0xff.
    const KEY: &str = "//////////////////////////////////////////8=";

    fn named(id: &str, key: &str) -> Value {
        json!({ "key_ID": id, "key": key })
    }

    fn refused(code: u16, body: &str) -> String {
        let (code, peer) = (code.try_into().unwrap(), "b".parse().unwrap());
        refusal(code, body.as_bytes(), Call::Draw, &peer)
    }

    #[test]
    fn a_key_is_read_however_key_managers_spell_it() {
        let wanted = "ab-1".parse().unwrap();
        for body in [
            json!({ "keys": [named("ab-1", KEY)] }).to_string(),
            json!({ "keys": [named("ab-1", KEY)] }).to_string().replace('/', "\\/"),
            json!({ "Keys": [named("AB-1", KEY)], "key_container_extension": {} }).to_string(),
            json!({ "keys": [named("ab-1", KEY.trim_end_matches('='))] }).to_string(),
        ] {
            assert_eq!(*key(body.as_bytes(), Call::Redeem(&wanted)).unwrap().1, [0xff; 32]);
        }
    }

    #[test]
    fn a_malformed_container_is_refused_without_quoting_its_key() {
        let wanted = "a".parse().unwrap();
        for (keys, call, expected) in [
            (json!([]), Call::Draw, "no key"),
            (json!([named("a", KEY), named("b", KEY)]), Call::Draw, "2 keys"),
            (json!([named("b", KEY)]), Call::Redeem(&wanted), "another ID"),
            (json!([named(KEY, KEY)]), Call::Draw, "malformed key ID"),
            (json!([named("a", &KEY[4..])]), Call::Draw, "232 bits"),
            (json!([named("a", &format!("////{KEY}"))]), Call::Draw, "280 bits"),
            (json!([named("a", "")]), Call::Draw, "of 0 bits"),
            (json!([named("a", &KEY.replace('8', "!"))]), Call::Draw, "isn't base64"),
            (json!([{ "key": KEY }]), Call::Draw, "isn't a key container"),
            (json!(KEY), Call::Draw, "isn't a key container"),
        ] {
            let problem = key(json!({ "keys": keys }).to_string().as_bytes(), call).unwrap_err();
            assert!(problem.contains(expected) && !problem.contains("////"), "{problem}");
        }
    }

    #[test]
    fn a_refusal_keeps_the_key_managers_words_and_gives_a_next_step() {
        let detailed = r#"{"message":"no\nluck","details":[{"why":"fibre cut"},{"km":12}]}"#;
        for (code, body, expected) in [
            (400, detailed, "Request (no luck, why: fibre cut, km: 12); check that it knows"),
            (401, "", "401 Unauthorized; have our certificate registered"),
            (503, "pool empty\n", "Unavailable (pool empty); it may be out of keys"),
            (503, "<html>", "Unavailable; it may be out of keys"),
            (503, r#"{"message":7,"details":"x"}"#, "Unavailable; it may"),
            (503, &format!(r#"{{"message":"lost {KEY}."}}"#), "(lost [hidden]=.)"),
            (302, "[]", "Found; check that the URL"),
        ] {
            let problem = refused(code, body);
            assert!(problem.contains(expected), "{problem}");
        }
    }

    #[test]
    fn a_status_needs_its_stock_and_sizes() {
        let least =
            br#"{"key_size":256,"stored_key_count":3,"max_key_count":9,"slave_SAE_ID":"a\nb"}"#;
        let read = status(least).unwrap();
        assert_eq!((read.stored_key_count, read.slave_sae_id.as_deref()), (3, Some("a b")));
        assert!(status(br#"{"key_size":256,"stored_key_count":-1,"max_key_count":9}"#).is_err());
        assert!(status(b"{}").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_message_becomes_one_bounded_line(said in r"(\PC|[\x00-\x1f\u{2028}\u{202e}]){0,600}") {
            for body in [json!({ "message": said }).to_string(), said] {
                let problem = refused(503, &body);
                prop_assert!(problem.chars().count() < MAX_QUOTED_CHARACTERS + 150);
                prop_assert!(!problem.contains(char::is_control));
                let reorders_or_breaks = ['\u{2028}', '\u{202e}'];
                prop_assert!(!problem.contains(reorders_or_breaks));
            }
        }
    }
}
