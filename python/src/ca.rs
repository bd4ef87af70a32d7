//! The CA that `qshield ca` keeps in a folder.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use qshield_crypto::SigningKey;
use qshield_pki::ca::{self, Ca, KeySource, Plan};
use qshield_pki::{Claims, KeyStorage, Subject, Usage};

use crate::errors::{CertificateError, Refused};
use crate::keys;

/// A root and an issuing CA in a folder, which `qshield ca` also reads.
#[pyclass(frozen, module = "qshield")]
pub(crate) struct CertificateAuthority {
    folder: PathBuf,
    /// The file that peers trust.
    #[pyo3(get)]
    root_path: PathBuf,
}

/// The files of a new certificate.
#[pyclass(frozen, get_all, module = "qshield")]
pub(crate) struct IssuedCertificate {
    cert_path: PathBuf,
    key_path: PathBuf,
    serial: String,
    not_after: SystemTime,
}

#[pymethods]
impl CertificateAuthority {
    /// Opens the CA in a folder.
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        let folder = std::path::absolute(folder)?;
        let root_path = detached(py, || Ok(Ca::open(&folder, SystemTime::now)?.root_path()))?;
        Ok(Self { folder, root_path })
    }

    /// Makes a CA in a folder that has none. A passphrase encrypts the root's key.
    #[staticmethod]
    #[pyo3(signature = (folder, *, root_algorithm="SLH-DSA-SHA2-128s", algorithm="ML-DSA-65", passphrase=None))]
    fn create(
        py: Python<'_>,
        folder: PathBuf,
        root_algorithm: &str,
        algorithm: &str,
        passphrase: Option<String>,
    ) -> PyResult<Self> {
        let plan = Plan {
            name: None,
            root_algorithm: keys::named(root_algorithm, SigningKey::algorithms())?,
            root_lifetime: ca::YEAR * 20,
            root_storage: KeyStorage::File(passphrase.map(Into::into)),
            issuer: ca::IssuerPlan {
                algorithm: Some(keys::named(algorithm, SigningKey::algorithms())?),
                lifetime: ca::YEAR * 3,
                key: None,
            },
        };
        detached(py, || Ca::init(&folder, &plan, Default::default(), SystemTime::now()).map(drop))?;
        Self::new(py, folder)
    }

    /// Makes a key and a certificate for these DNS names, IP addresses or URIs, as OUT.key and OUT.crt.
    #[pyo3(signature = (names, out, *, algorithm=None, usage="server", lifetime=Duration::from_hours(90 * 24), tenant=None, roles=Vec::new()))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn issue(
        &self,
        py: Python<'_>,
        names: Vec<String>,
        out: PathBuf,
        algorithm: Option<&str>,
        usage: &str,
        lifetime: Duration,
        tenant: Option<&str>,
        roles: Vec<String>,
    ) -> PyResult<IssuedCertificate> {
        if names.is_empty() || !ca::LIFETIMES.contains(&lifetime) {
            return Err(Refused::new_err(
                "a certificate needs a name, and a lifetime from a second to 100 years",
            ));
        }
        let subject = Subject {
            names: names.iter().map(|name| parse(name)).collect::<PyResult<_>>()?,
            usages: if usage == "both" { Usage::BOTH.into() } else { vec![parse(usage)?] },
            claims: Claims {
                tenant: tenant.map(parse).transpose()?,
                roles: roles.iter().map(|role| parse(role)).collect::<PyResult<_>>()?,
            },
        };
        let key = KeySource::Generate(
            algorithm.map(|name| keys::named(name, SigningKey::algorithms())).transpose()?,
        );
        let issued = detached(py, || {
            let ca = Ca::open(&self.folder, SystemTime::now)?;
            ca.finish_interrupted()?;
            ca.issue(&key, &subject, lifetime, &out)
        })?;
        for warning in issued.warnings {
            PyErr::warn(py, &py.get_type::<PyUserWarning>(), &std::ffi::CString::new(warning)?, 1)?;
        }
        Ok(IssuedCertificate {
            cert_path: issued.chain_path,
            key_path: issued.key_path.unwrap_or_default(),
            serial: issued.certificate.serial().to_string(),
            not_after: issued.certificate.not_after(),
        })
    }
}

fn parse<T: FromStr<Err: Display>>(text: &str) -> PyResult<T> {
    text.parse().map_err(|problem| Refused::new_err(format!("{text:?}: {problem}")))
}

fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> Result<T, qshield_pki::Error>,
) -> PyResult<T> {
    py.detach(work).map_err(|error| CertificateError::new_err(error.to_string()))
}
