//! A certificate's tenant and roles.
//!
//! They live in the subject directory attributes extension, not in the subject, which many CAs
//! copy from a request unread.

use std::fmt;
use std::str::FromStr;

use x509_cert::attr::Attribute;
use x509_cert::der::asn1::{Any, Ia5String, ObjectIdentifier, SetOfVec, Utf8StringRef};
use x509_cert::der::oid::db::rfc4519::ORGANIZATION_NAME;
use x509_cert::der::{self, Decode, Encode, Tag, TagNumber, Tagged};
use x509_cert::ext::pkix::SubjectDirectoryAttributes;
use x509_cert::ext::pkix::name::GeneralName;

/// RFC 5755's role attribute, whose value names the role by a URI.
const ROLE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.72");
const ROLE_NAME: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(1) };
const ROLE_PREFIX: &str = "qshield:role:";

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Claims {
    pub tenant: Option<Label>,
    pub roles: Vec<Label>,
}

/// A tenant's or a role's name, in lower case. It is safe in a header and as a path's segment.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Label(Box<str>);

impl Claims {
    pub(crate) fn encode(&self) -> der::Result<Option<SubjectDirectoryAttributes>> {
        let mut roles = self.roles.clone();
        roles.sort();
        roles.dedup();
        let tenant = self.tenant.iter().map(|name| Any::new(Tag::Utf8String, name.0.as_bytes()));
        let roles = roles.iter().map(|role| {
            let uri = Ia5String::new(&format!("{ROLE_PREFIX}{role}"))?;
            let name = Any::new(ROLE_NAME, GeneralName::UniformResourceIdentifier(uri).to_der()?)?;
            Any::new(Tag::Sequence, name.to_der()?)
        });
        let mut attributes = Vec::new();
        for (oid, values) in [
            (ORGANIZATION_NAME, tenant.collect::<der::Result<Vec<_>>>()?),
            (ROLE, roles.collect::<der::Result<_>>()?),
        ] {
            if !values.is_empty() {
                attributes.push(Attribute { oid, values: SetOfVec::try_from(values)? });
            }
        }
        Ok((!attributes.is_empty()).then_some(SubjectDirectoryAttributes(attributes)))
    }

    /// What isn't exactly as `encode` writes it grants nothing.
    pub(crate) fn decode(attributes: &[Attribute]) -> Self {
        let values = |oid: ObjectIdentifier| {
            attributes.iter().filter(move |one| one.oid == oid).flat_map(|one| one.values.iter())
        };
        let exact = |text: &str| text.parse().ok().filter(|label: &Label| label.as_str() == text);
        let role = |value: &Any| {
            let name = Any::from_der(value.value()).ok().filter(|name| name.tag() == ROLE_NAME)?;
            match GeneralName::from_der(name.value()).ok()? {
                GeneralName::UniformResourceIdentifier(uri) => {
                    exact(uri.as_str().strip_prefix(ROLE_PREFIX)?)
                }
                _ => None,
            }
        };
        let tenant = match values(ORGANIZATION_NAME).collect::<Vec<_>>()[..] {
            [only] => {
                only.decode_as::<Utf8StringRef<'_>>().ok().and_then(|name| exact(name.as_str()))
            }
            _ => None,
        };
        let mut roles: Vec<Label> = values(ROLE).filter_map(role).collect();
        roles.sort();
        Self { tenant, roles }
    }
}

impl Label {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if starts_well && text.len() <= 64 && text.bytes().all(fits) {
            Ok(Self(text.to_ascii_lowercase().into()))
        } else {
            Err(format!(
                "{text:?} isn't a tenant's or a role's name; use up to 64 letters, digits, dots, \
                 hyphens and underscores, a letter or digit first"
            ))
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claims_come_back_sorted_and_two_tenants_are_none() {
        let labels = |text: &str| text.split(' ').map(|one| one.parse().unwrap()).collect();
        let claims = Claims { tenant: "Acme".parse().ok(), roles: labels("viewer admin Viewer") };
        let encoded = claims.encode().unwrap().unwrap().0;
        let expected = Claims { tenant: "acme".parse().ok(), roles: labels("admin viewer") };
        assert_eq!(Claims::decode(&encoded), expected);
        assert_eq!(Claims::decode(&[encoded.clone(), encoded].concat()).tenant, None);
        for bad in ["", "..", "a,b", "a b", "a/b", "é", "a\n"] {
            assert!(bad.parse::<Label>().is_err(), "{bad}");
        }
    }
}
