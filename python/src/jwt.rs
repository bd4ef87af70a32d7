//! JSON Web Tokens. Claims cross as JSON text, so Python's own module decides what they may hold.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use qshield_crypto::jwt::{self, Claims, Verifier};
use serde_json::{Map, Value};

use crate::detached;
use crate::errors::{self, Refused};
use crate::keys::{self, Encoded};
use crate::signature::SigningKey;

/// The public keys that an issuer's tokens may be signed with.
#[pyclass(frozen, module = "qshield")]
pub(crate) struct KeySet(jwt::KeySet);

#[pymethods]
impl KeySet {
    /// Takes the ML-DSA keys among these.
    #[new]
    fn new(keys: &Bound<'_, PyAny>) -> PyResult<Self> {
        jwt::KeySet::new(keys::one_or_many(keys)?).map(Self).map_err(errors::raise)
    }

    /// Reads a JWK set (JWKS), or keys in any other encoding.
    #[staticmethod]
    fn load(py: Python<'_>, data: Encoded) -> PyResult<Self> {
        detached(py, || jwt::KeySet::import(data.bytes())).map(Self)
    }

    /// The JWK set to publish. It holds no private key.
    fn to_jwks(&self) -> PyResult<String> {
        self.0.to_jwks().map_err(errors::raise)
    }
}

/// Makes a JSON Web Token with an ML-DSA key. It sets `iss`, `aud`, `iat` and `exp` itself.
#[pyfunction]
#[pyo3(signature = (key, *, issuer, audience, lifetime=Duration::from_mins(15), claims=None))]
pub(crate) fn sign_token(
    py: Python<'_>,
    key: &SigningKey,
    issuer: &str,
    audience: &str,
    lifetime: Duration,
    claims: Option<&Bound<'_, PyDict>>,
) -> PyResult<String> {
    let mut all = Claims::new(issuer, audience, lifetime);
    if let Some(claims) = claims {
        let strict = [("allow_nan", false)].into_py_dict(py)?;
        let text: String =
            py.import("json")?.call_method("dumps", (claims,), Some(&strict))?.extract()?;
        let others: Map<String, Value> = serde_json::from_str(&text)
            .map_err(|error| Refused::new_err(format!("the claims can't be used: {error}")))?;
        all = others.into_iter().fold(all, |all, (name, value)| all.with(name, value));
    }
    detached(py, || all.sign(&key.0))
}

/// Gives a token's claims if its signature, issuer, audience and expiry are all good.
#[pyfunction]
#[pyo3(signature = (token, keys, *, issuer, audience, leeway=Duration::ZERO))]
pub(crate) fn verify_token<'py>(
    py: Python<'py>,
    token: &str,
    keys: &Bound<'_, PyAny>,
    issuer: &str,
    audience: &str,
    leeway: Duration,
) -> PyResult<Bound<'py, PyAny>> {
    let keys = match keys.cast::<KeySet>() {
        Ok(set) => set.get().0.clone(),
        Err(_) => KeySet::new(keys)?.0,
    };
    let verifier = Verifier::new(keys, issuer, audience).with_leeway(leeway);
    let claims = detached(py, || Ok(Value::Object(verifier.verify(token)?).to_string()))?;
    py.import("json")?.call_method1("loads", (claims,))
}
