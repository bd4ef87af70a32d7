//! Name constraints (RFC 5280, 4.2.1.10). A name that can't be compared with a constraint of its
//! own kind is refused.

use std::fmt;
use std::mem::discriminant;
use std::net::IpAddr;

use unicode_normalization::UnicodeNormalization;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::asn1::{BmpString, ObjectIdentifier};
use x509_cert::der::oid::db::rfc3280::EMAIL_ADDRESS;
use x509_cert::der::{Tag, Tagged};
use x509_cert::ext::pkix::constraints::name::GeneralSubtree;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{NameConstraints, SubjectAltName};

use crate::{Certificate, Rejection, SubjectName};

/// Names times constraints, over one path.
const MAX_COMPARISONS: usize = 250_000;
/// RFC 9598's e-mail address outside ASCII, which e-mail constraints cover too.
const UTF8_MAILBOX: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.8.9");

/// A name or a constraint, ready to compare.
enum Name {
    Dns(String),
    Email(String),
    Uri(String),
    Ip(Vec<u8>),
    /// As it is shown, and each part's attributes.
    Directory(String, Vec<Vec<(ObjectIdentifier, Vec<u8>)>>),
    /// A kind that has no rule.
    Other(String),
}

/// `path` runs from the leaf to the trusted certificate.
pub(super) fn check(path: &[&Certificate]) -> Result<(), Rejection> {
    let mut comparisons = 0;
    for (level, ca) in path.iter().enumerate().skip(1) {
        let Some(constraints) = ca.checked_extension::<NameConstraints>()? else { continue };
        let permitted = subtrees(ca, constraints.permitted_subtrees)?;
        let excluded = subtrees(ca, constraints.excluded_subtrees)?;
        for (index, certificate) in path[..level].iter().enumerate() {
            // A CA's certificate for its own next key is exempt.
            if index > 0 && certificate.subject() == certificate.issuer() {
                continue;
            }
            let mut names = names_of(certificate)?;
            // As in OpenSSL, a leaf's common name counts if it is its only host name.
            if index == 0 && !names.iter().any(|name| matches!(name, Name::Dns(_))) {
                let host =
                    certificate.common_name().filter(|name| name.contains('.') && is_host(name));
                names.extend(host.map(|name| Name::Dns(name.to_ascii_lowercase())));
            }
            comparisons += names.len() * (permitted.len() + excluded.len());
            if comparisons > MAX_COMPARISONS {
                return Err(Rejection::Invalid(format!(
                    "the name constraints of \"{}\" take over {MAX_COMPARISONS} comparisons; reissue \"{}\" with fewer names",
                    ca.subject(),
                    certificate.subject()
                )));
            }
            for name in names {
                name.check(&permitted, &excluded).map_err(|problem| {
                    Rejection::Invalid(format!(
                        "\"{}\" has {name}, and the name constraints of \"{}\" {problem}; reissue it \
                         without that name, or from another CA",
                        certificate.subject(),
                        ca.subject()
                    ))
                })?;
            }
        }
    }
    Ok(())
}

fn subtrees(ca: &Certificate, list: Option<Vec<GeneralSubtree>>) -> Result<Vec<Name>, Rejection> {
    let read = |subtree: &GeneralSubtree| match subtree {
        GeneralSubtree { base, minimum: 0, maximum: None } => Ok(Name::of(base)),
        _ => Err(Rejection::Invalid(format!(
            "a name constraint of \"{}\" has a minimum or a maximum, which RFC 5280 forbids; reissue that CA without it",
            ca.subject()
        ))),
    };
    list.iter().flatten().map(read).collect()
}

fn names_of(certificate: &Certificate) -> Result<Vec<Name>, Rejection> {
    let subject = certificate.subject();
    let alternative = certificate.checked_extension::<SubjectAltName>()?.unwrap_or_default().0;
    let addresses = subject.iter().filter(|attribute| attribute.oid == EMAIL_ADDRESS);
    let addresses =
        addresses.map(|one| Name::Email(String::from_utf8_lossy(one.value.value()).into()));
    let own = (!subject.is_empty()).then(|| Name::directory(subject));
    Ok(alternative.iter().map(Name::of).chain(addresses).chain(own).collect())
}

impl Name {
    fn of(name: &GeneralName) -> Self {
        match name {
            GeneralName::DnsName(name) => Self::Dns(name.as_str().to_ascii_lowercase()),
            GeneralName::Rfc822Name(address) => Self::Email(address.to_string()),
            GeneralName::UniformResourceIdentifier(uri) => Self::Uri(uri.to_string()),
            GeneralName::IpAddress(octets) => Self::Ip(octets.as_bytes().to_vec()),
            GeneralName::DirectoryName(name) => Self::directory(name),
            GeneralName::OtherName(other) if other.type_id == UTF8_MAILBOX => {
                Self::Email("(outside ASCII)".to_owned())
            }
            GeneralName::OtherName(other) => {
                Self::Other(format!("an otherName of type {}", other.type_id))
            }
            GeneralName::EdiPartyName(_) => Self::Other("an EDI party name".to_owned()),
            GeneralName::RegisteredId(_) => Self::Other("a registered ID".to_owned()),
        }
    }

    fn directory(name: &x509_cert::name::Name) -> Self {
        let parts = name.iter_rdn().map(|part| {
            let mut attributes = Vec::from_iter(part.iter().map(|one| (one.oid, folded(one))));
            attributes.sort();
            attributes
        });
        Self::Directory(name.to_string(), parts.collect())
    }

    /// The error finishes a sentence about the constraints.
    fn check(&self, permitted: &[Self], excluded: &[Self]) -> Result<(), String> {
        let is_same_kind = |base: &&Self| match (self, base) {
            (Self::Other(ours), Self::Other(theirs)) => ours == theirs,
            _ => discriminant(self) == discriminant(*base),
        };
        let unclear = "can't be checked against it";
        for base in excluded.iter().filter(is_same_kind) {
            if self.is_within(base).ok_or(unclear)? || self.may_stand_for(base) {
                return Err(format!("exclude {base}"));
            }
        }
        let permitted = Vec::from_iter(permitted.iter().filter(is_same_kind));
        for base in &permitted {
            if self.is_within(base).ok_or(unclear)? {
                return Ok(());
            }
        }
        match permitted[..] {
            [] => Ok(()),
            [only] => Err(format!("permit only {only}")),
            [first, ..] => Err(format!("permit only {first} and {} more", permitted.len() - 1)),
        }
    }

    /// Absent if either is malformed, or of a kind that has no rule.
    fn is_within(&self, base: &Self) -> Option<bool> {
        match (self, base) {
            (Self::Dns(name), Self::Dns(base)) => {
                is_host(name.strip_prefix("*.").unwrap_or(name)).then_some(())?;
                let is_below = name.strip_suffix(base).is_some_and(|rest| rest.ends_with('.'));
                Some(host_is_within(name, base)? || is_below)
            }
            (Self::Email(address), Self::Email(base)) => {
                // Quoting would give one mailbox several spellings.
                let (user, host) =
                    address.split_once('@').filter(|_| !address.contains(['"', '\\']))?;
                let (base_user, base_host) = base.split_once('@').unwrap_or(("", base));
                is_host(host).then_some(())?;
                Some(host_is_within(host, base_host)? && ["", user].contains(&base_user))
            }
            (Self::Uri(uri), Self::Uri(base)) => host_is_within(host_of(uri)?, base),
            (Self::Ip(ip), Self::Ip(base)) => {
                ([4, 16].contains(&ip.len()) && [8, 32].contains(&base.len())).then_some(())?;
                let (network, mask) = base.split_at(base.len() / 2);
                let mut bytes = ip.iter().zip(network).zip(mask);
                Some(
                    ip.len() == mask.len() && bytes.all(|((ip, net), mask)| (ip ^ net) & mask == 0),
                )
            }
            (Self::Directory(_, parts), Self::Directory(_, base)) => Some(parts.starts_with(base)),
            _ => None,
        }
    }

    /// Whether this is a wildcard that could match the very name `base`.
    fn may_stand_for(&self, base: &Self) -> bool {
        let (Self::Dns(name), Self::Dns(base)) = (self, base) else { return false };
        base.split_once('.').is_some_and(|(_, parent)| name.strip_prefix("*.") == Some(parent))
    }
}

/// `base` is one host, or with a leading dot all that are below it, or if empty any.
fn host_is_within(host: &str, base: &str) -> Option<bool> {
    let (host, base) = (host.to_ascii_lowercase(), base.to_ascii_lowercase());
    match base.strip_prefix('.') {
        _ if base.is_empty() => Some(true),
        Some(parent) => is_host(parent).then(|| host.ends_with(&base)),
        None => is_host(&base).then(|| host == base),
    }
}

fn is_host(text: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    text.split('.').all(|label| !label.is_empty() && label.bytes().all(fits))
}

/// Absent unless it is a DNS name that every parser would find there.
fn host_of(uri: &str) -> Option<&str> {
    let authority = uri.split_once(':')?.1.strip_prefix("//")?.split(['/', '?', '#']).next()?;
    let (host, port) = authority.split_once(':').unwrap_or((authority, ""));
    let is_plain = is_host(host) && port.bytes().all(|byte| byte.is_ascii_digit());
    (is_plain && host.parse::<IpAddr>().is_err()).then_some(host)
}

/// Text compares without regard to its encoding, case and spacing (RFC 5280, 7.1).
fn folded(attribute: &AttributeTypeAndValue) -> Vec<u8> {
    let value = &attribute.value;
    let text = match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::VisibleString => {
            String::from_utf8(value.value().to_vec()).ok()
        }
        Tag::TeletexString => Some(value.value().iter().copied().map(char::from).collect()),
        Tag::BmpString => value.decode_as::<BmpString>().ok().map(|text| text.to_string()),
        _ => None,
    };
    match text.map(|text| String::from_iter(text.nfkc()).to_lowercase()) {
        Some(text) => Vec::from_iter(text.split_whitespace()).join(" ").into_bytes(),
        // No UTF-8 starts with this byte.
        None => [&[0xff], value.value()].concat(),
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ip =
            |bytes| SubjectName::ip(bytes).map_or_else(|| hex::encode(bytes), |ip| ip.to_string());
        match self {
            Self::Dns(name) => write!(f, "DNS:{}", name.escape_debug()),
            Self::Email(address) => write!(f, "email:{}", address.escape_debug()),
            Self::Uri(uri) => write!(f, "URI:{}", uri.escape_debug()),
            Self::Ip(range) if [8, 32].contains(&range.len()) => {
                let (network, mask) = range.split_at(range.len() / 2);
                write!(f, "IP:{}/{}", ip(network), ip(mask))
            }
            Self::Ip(address) => write!(f, "IP:{}", ip(address)),
            Self::Directory(name, _) => write!(f, "the directory name \"{name}\""),
            Self::Other(kind) => f.write_str(kind),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_name_that_could_be_read_as_another_passes_neither_list() {
        let (dns, uri, email) = (Name::Dns, Name::Uri, Name::Email);
        for (kind, name) in [
            (dns as fn(String) -> Name, "vault.example."),
            (dns, "vault..example"),
            (dns, "v*.example"),
            (uri, "spiffe://good.example@vault.example/a"),
            (uri, "spiffe://good.example:x@vault.example/a"),
            (uri, "spiffe://good.example\\.vault.example/a"),
            (uri, "spiffe://%76ault.example/a"),
            (uri, "spiffe://vault.example./a"),
            (uri, "spiffe://10.0.0.1/a"),
            (uri, "urn:x:spiffe://good.example/a"),
            (email, "\"a@good.example\"@vault.example"),
            (email, "a@good.example@vault.example"),
            (email, "good.example"),
        ] {
            let name = kind(name.to_owned());
            assert!(name.check(&[kind(".example".to_owned())], &[]).is_err(), "{name}");
            assert!(name.check(&[], &[kind("vault.example".to_owned())]).is_err(), "{name}");
            assert_eq!(name.check(&[Name::Ip(vec![0; 8])], &[]), Ok(()));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_dns_constraint_goes_by_whole_labels(
            name in prop::collection::vec("a|b|ab", 1..4),
            base in prop::collection::vec("a|b|ab", 1..3),
        ) {
            let check = |name: String, permits: bool| {
                let base = [Name::Dns(base.join("."))];
                let name = Name::Dns(name);
                if permits { name.check(&base, &[]) } else { name.check(&[], &base) }.is_ok()
            };
            prop_assert_eq!(check(name.join("."), true), name.ends_with(&base));
            prop_assert_eq!(check(name.join("."), false), !name.ends_with(&base));
            // A wildcard passes only if every name that it stands for would.
            for permits in [true, false] {
                let under = |label: &str| check(format!("{label}.{}", name.join(".")), permits);
                prop_assert_eq!(under("*"), ["a", "b", "ab", "c"].into_iter().all(under));
            }
        }
    }
}
