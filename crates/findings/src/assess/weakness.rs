//! What can be broken today, with no quantum computer.

use crate::finding::NetworkFinding;

pub const LEAST_MODULUS_BITS: usize = 2048;
const OLD_VERSIONS: [&str; 7] =
    ["SSLv2", "SSLv3", "TLSv1.0", "TLSv1.1", "DTLSv1.0", "SSH-1.5", "SSH-1.3"];
/// Parts of cipher suites' names, in any program's spelling.
const OLD_CIPHERS: [&str; 6] = ["RC4", "ARCFOUR", "EXPORT", "EXP-", "DES", "_ANON_"];

impl NetworkFinding {
    /// What it uses, or else accepts, that is weak.
    pub fn weakness(&self) -> Option<String> {
        let leaf = self.chain.first().and_then(|leaf| leaf.key_bits);
        let small_key =
            leaf.filter(|bits| *bits < LEAST_MODULUS_BITS).map(|bits| format!("a {bits}-bit key"));
        let used = weak_among(
            self.version.as_slice(),
            self.key_exchange.as_slice(),
            self.cipher.as_slice(),
        );
        let accepted = || {
            let all = self.supported.as_ref()?;
            Some(format!(
                "it accepts {}",
                weak_among(&all.versions, &all.key_exchanges, &all.ciphers)?
            ))
        };
        used.or(small_key).map(|what| format!("it uses {what}")).or_else(accepted)
    }
}

fn weak_among(versions: &[String], exchanges: &[String], ciphers: &[String]) -> Option<String> {
    let is_old = |name: &&String| OLD_CIPHERS.iter().any(|part| name.to_uppercase().contains(part));
    let version = OLD_VERSIONS.iter().find_map(|old| versions.iter().find(|one| one == old));
    let exchange = exchanges.iter().find(|name| is_small_group(name));
    let all = version.into_iter().chain(exchange).chain(ciphers.iter().find(is_old));
    all.cloned().reduce(|all, one| format!("{all} and {one}"))
}

fn is_small_group(name: &str) -> bool {
    let digits = name.strip_prefix("dhe").or(name.strip_prefix("modp"));
    let bits = digits.and_then(|digits| digits.split('s').next()?.parse::<usize>().ok());
    bits.is_some_and(|bits| bits < LEAST_MODULUS_BITS)
        || ["ecp192", "diffie-hellman-group1-sha1", "rsa1024-sha1"].contains(&name)
}
