//! An invite, a join token or a grant: one line with a control plane's addresses, its pinned keys and a secret.

use std::str::FromStr;

use anyhow::Result;
use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_pki::{PublicKey, TrustStore};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::keys::{KeyUpdate, RevisionKey};
use crate::names::MAX_ADDRESSES;
use crate::rules::STANDBY;
use crate::{Address, sha256};

const PREFIX: &str = "qshield1_";
const CHECK_DIGITS: usize = 8;

/// It has no `Debug`, so that it can't reach a log.
#[derive(Clone, Deserialize, Serialize)]
pub struct Token {
    #[serde(rename = "k")]
    pub kind: Kind,
    #[serde(rename = "n")]
    pub name: String,
    #[serde(rename = "a")]
    pub addresses: Vec<Address>,
    /// The SLH-DSA key of the CA behind the control plane's own certificate.
    #[serde(rename = "c", with = "crate::base64")]
    pub control_key: Vec<u8>,
    #[serde(rename = "r", with = "crate::base64")]
    pub revision_key: Vec<u8>,
    /// The fleet's first revision key, once that has been replaced.
    #[serde(rename = "f", default, skip_serializing_if = "Option::is_none")]
    pub first_key: Option<RevisionKey>,
    #[serde(rename = "s")]
    pub secret: Zeroizing<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// For one node.
    Invite,
    /// For many replicas of a service.
    Replicas,
    Grant,
}

impl Token {
    /// Whether some text was meant as a token, even if it is damaged.
    pub fn is_in(text: &str) -> bool {
        text.contains(PREFIX)
    }

    pub fn encode(&self) -> Result<String> {
        let body = Base64UrlUnpadded::encode_string(&serde_json::to_vec(self)?);
        Ok(format!("{PREFIX}{body}{}", &sha256(&body)[..CHECK_DIGITS]))
    }

    /// With the keys that have replaced those in it, if the fleet's root key vouches for them.
    pub fn updated(&self, update: &KeyUpdate) -> Option<Self> {
        let set = update
            .follow(None, &self.revision_key)
            .filter(|set| set.revision_key() != self.revision_key)?;
        Some(Self {
            revision_key: set.revision_key().to_vec(),
            first_key: set.revision_keys.first().cloned(),
            control_key: set.control_key,
            ..self.clone()
        })
    }

    pub fn trust(&self) -> Result<TrustStore> {
        let name = ca_name("control plane", STANDBY, &self.revision_key);
        Ok(TrustStore::pinned("the token", &name, &PublicKey::new(STANDBY, &self.control_key)?)?)
    }
}

/// Trust stores confuse roots that share a name, so each fleet's names end in a hash of its key.
pub fn ca_name(kind: &str, algorithm: &qshield_crypto::Algorithm, revision_key: &[u8]) -> String {
    format!("qshield {kind} CA {algorithm} {}", ca_suffix(revision_key))
}

pub fn ca_suffix(revision_key: &[u8]) -> String {
    sha256(revision_key)[..8].to_owned()
}

impl FromStr for Token {
    type Err = &'static str;

    /// No error quotes the text, which may be a good token with one letter wrong.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut tokens = text.split(PREFIX).skip(1);
        let after = tokens.next().ok_or(
            "there is no token in it; give the line that starts with qshield1_, saved as ASCII or UTF-8",
        )?;
        if tokens.next().is_some() {
            return Err("there are several tokens in it; give one");
        }
        // Mail and terminals fold long lines.
        let letters = after.chars().filter(|letter| !letter.is_whitespace());
        let letters =
            letters.take_while(|letter| letter.is_ascii_alphanumeric() || "-_".contains(*letter));
        let whole = Zeroizing::new(letters.collect::<String>());
        let read = || {
            let (body, check) = whole.split_at(whole.len().checked_sub(CHECK_DIGITS)?);
            let json = Zeroizing::new(Base64UrlUnpadded::decode_vec(body).ok()?);
            let token: Self = serde_json::from_slice(&json).ok()?;
            let is_sound = sha256(body).starts_with(check)
                && (1..=MAX_ADDRESSES).contains(&token.addresses.len());
            is_sound.then_some(token)
        };
        read().ok_or("the token is damaged, cut short or followed by other text; copy it again")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn sample() -> String {
        let token = Token {
            kind: Kind::Invite,
            name: "db".to_owned(),
            addresses: vec!["control.example:7443".parse().unwrap()],
            control_key: vec![1; 32],
            revision_key: vec![2; 32],
            first_key: None,
            secret: "secret".to_owned().into(),
        };
        token.encode().unwrap()
    }

    #[test]
    fn a_token_survives_folding_quotes_and_a_title() {
        let token = sample();
        let (start, end) = token.split_at(70);
        let pasted = format!("\u{feff}Token for db:\r\n\"{start}\r\n  {end}\"\r\n\r\n");
        assert_eq!(pasted.parse::<Token>().unwrap().encode().unwrap(), token);
        assert!(format!("{token}\n{token}").parse::<Token>().err().unwrap().contains("several"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_changed_or_shortened_token_is_refused(at in 0..sample().len(), letter in "\\PC") {
            let mut changed = sample();
            prop_assert!(changed[..at].parse::<Token>().is_err());
            changed.replace_range(at..=at, &letter);
            prop_assert_eq!(changed.parse::<Token>().is_ok(), changed == sample());
        }
    }
}
