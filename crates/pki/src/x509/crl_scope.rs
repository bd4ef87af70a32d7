//! Which of a CA's certificates a CRL speaks for (RFC 5280, 5.2.5 and 6.3.3).

use x509_cert::der::asn1::Any;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::{DistributionPointName, GeneralName};
use x509_cert::ext::pkix::{CrlDistributionPoints, IssuerAltName, IssuingDistributionPoint};
use x509_cert::name::Name;

use crate::{Certificate, ChainEntry, Fingerprint};

/// SHA-256 of one name of a CRL distribution point.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct DistributionPoint(pub [u8; 32]);

/// The default is all of them.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub(crate) struct CrlScope {
    /// Sorted. If there are any, it covers only the certificates that name one.
    points: Vec<DistributionPoint>,
    only_leaves: bool,
    only_cas: bool,
}

impl CrlScope {
    /// The extension holds whether or not it is marked critical.
    pub(crate) fn of(extensions: &[Extension], issuer: &Name) -> Result<Self, String> {
        let mut found =
            extensions.iter().filter(|one| one.extn_id == IssuingDistributionPoint::OID);
        let Some(extension) = found.next() else { return Ok(Self::default()) };
        let damaged = "its issuing distribution point is damaged; get the CRL again from its CA";
        let point = IssuingDistributionPoint::from_der(extension.extn_value.as_bytes());
        let point = point.ok().filter(|_| found.next().is_none()).ok_or(damaged)?;
        let unsupported = [
            (point.indirect_crl, "it is an indirect CRL"),
            (point.only_some_reasons.is_some(), "it lists only some reasons for revocation"),
            (point.only_contains_attribute_certs, "it lists only attribute certificates"),
        ];
        if let Some((_, why)) = unsupported.iter().find(|(holds, _)| *holds) {
            return Err(format!("{why}; give a complete CRL from the certificates' own CA"));
        }
        let mut points = match &point.distribution_point {
            Some(name) => {
                points_in(name, issuer).ok().filter(|all| !all.is_empty()).ok_or(damaged)?
            }
            None => Vec::new(),
        };
        points.sort();
        // Every certificate counts as naming its issuer as a distribution point.
        let own_name = DistributionPoint::of(&GeneralName::DirectoryName(issuer.clone()));
        if own_name.is_ok_and(|own| points.contains(&own)) {
            points.clear();
        }
        Ok(Self {
            points,
            only_leaves: point.only_contains_user_certs,
            only_cas: point.only_contains_ca_certs,
        })
    }

    pub(crate) fn covers(&self, link: &ChainEntry) -> bool {
        let is_other_kind = if link.is_ca { self.only_leaves } else { self.only_cas };
        let is_named = |point| link.distribution_points.contains(point);
        !is_other_kind && (self.points.is_empty() || self.points.iter().any(is_named))
    }

    /// Absent for a CRL that covers everything.
    pub(crate) fn digest(&self) -> Option<[u8; 32]> {
        let kinds = [self.only_leaves, self.only_cas].map(u8::from);
        let points = self.points.iter().map(|point| &point.0[..]);
        (*self != Self::default()).then(|| Fingerprint::of_parts(points.chain([&kinds[..]])).0)
    }
}

impl DistributionPoint {
    /// The names by which a partitioned CRL can cover this certificate. A point that is for some
    /// reasons only, or for another issuer's CRL, can't show that it isn't revoked.
    pub(crate) fn named_by(certificate: &Certificate) -> Vec<Self> {
        let listed = certificate.extension::<CrlDistributionPoints>().unwrap_or_default().0;
        let complete =
            listed.iter().filter(|point| point.reasons.is_none() && point.crl_issuer.is_none());
        let named = complete.filter_map(|point| {
            points_in(point.distribution_point.as_ref()?, certificate.issuer()).ok()
        });
        let issuer_names = certificate.extension::<IssuerAltName>().unwrap_or_default().0;
        named.flatten().chain(issuer_names.iter().filter_map(|name| Self::of(name).ok())).collect()
    }

    fn of(name: &GeneralName) -> der::Result<Self> {
        Ok(Self(Fingerprint::of(&name.to_der()?).0))
    }
}

fn points_in(name: &DistributionPointName, issuer: &Name) -> der::Result<Vec<DistributionPoint>> {
    match name {
        DistributionPointName::FullName(names) => names.iter().map(DistributionPoint::of).collect(),
        DistributionPointName::NameRelativeToCRLIssuer(last) => {
            let mut parts = Vec::<Any>::from_der(&issuer.to_der()?)?;
            parts.push(Any::encode_from(last)?);
            let whole = GeneralName::DirectoryName(Name::from_der(&parts.to_der()?)?);
            Ok(vec![DistributionPoint::of(&whole)?])
        }
    }
}
