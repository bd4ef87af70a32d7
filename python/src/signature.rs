use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use qshield_crypto as library;

use crate::keys::{self, Encoded};
use crate::{detached, errors};

/// A private key that signs.
#[pyclass(frozen, module = "qshield")]
pub(crate) struct SigningKey(pub(crate) library::SigningKey);

/// A public key that verifies signatures.
#[pyclass(eq, frozen, module = "qshield")]
#[derive(PartialEq)]
pub(crate) struct VerifyingKey(pub(crate) library::VerifyingKey);

#[pymethods]
impl SigningKey {
    /// Makes a key: a composite of ML-DSA-65 and Ed25519, unless another algorithm is named.
    #[staticmethod]
    #[pyo3(signature = (algorithm=None))]
    fn generate(py: Python<'_>, algorithm: Option<&str>) -> PyResult<Self> {
        let named = algorithm
            .map(|name| keys::named(name, library::SigningKey::algorithms()))
            .transpose()?;
        detached(py, || {
            named.map_or_else(library::SigningKey::generate, library::SigningKey::generate_for)
        })
        .map(Self)
    }

    /// The names that `generate` takes.
    #[staticmethod]
    fn algorithms() -> Vec<&'static str> {
        library::SigningKey::algorithms().map(library::Algorithm::name).collect()
    }

    /// Reads a key in PEM, DER or JWK.
    #[staticmethod]
    #[pyo3(signature = (data, *, passphrase=None))]
    fn load(py: Python<'_>, data: Encoded, passphrase: Option<&str>) -> PyResult<Self> {
        keys::load(py, &data, passphrase).map(Self)
    }

    /// Writes the key as "pem", "der" or "jwk".
    #[pyo3(signature = (encoding="pem", *, passphrase=None))]
    fn export<'py>(
        &self,
        py: Python<'py>,
        encoding: &str,
        passphrase: Option<&str>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        keys::export(py, self.0.clone().into(), encoding, passphrase)
    }

    #[getter]
    fn algorithm(&self) -> &'static str {
        self.0.algorithm().name()
    }

    /// The half to hand out.
    #[getter]
    fn public_key(&self) -> VerifyingKey {
        VerifyingKey(self.0.public_key().clone())
    }

    /// Signs a message. The context, of up to 255 bytes, says what the signature is for.
    #[pyo3(signature = (message, *, context=None), text_signature = "($self, message, *, context=b'')")]
    fn sign(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        detached(py, || self.0.sign_with_context(&message, context.unwrap_or_default()))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pymethods]
impl VerifyingKey {
    /// Reads a key in PEM, DER or JWK. Of a private key it takes the public half.
    #[staticmethod]
    fn load(py: Python<'_>, data: Encoded) -> PyResult<Self> {
        keys::load(py, &data, None).map(Self)
    }

    /// Reads a bare key, as `bytes(key)` gives it.
    #[staticmethod]
    fn from_bytes(algorithm: &str, data: PyBackedBytes) -> PyResult<Self> {
        let offered = library::SigningKey::algorithms().chain([&library::algorithm::RSA]);
        library::VerifyingKey::from_bytes(keys::named(algorithm, offered)?, &data)
            .map(Self)
            .map_err(errors::raise)
    }

    /// Writes the key as "pem", "der" or "jwk".
    #[pyo3(signature = (encoding="pem"))]
    fn export<'py>(&self, py: Python<'py>, encoding: &str) -> PyResult<Bound<'py, PyBytes>> {
        keys::export(py, self.0.clone().into(), encoding, None)
    }

    #[getter]
    fn algorithm(&self) -> &'static str {
        self.0.algorithm().name()
    }

    /// The name that a keyring knows the key by.
    #[getter]
    fn id(&self) -> String {
        self.0.id().to_string()
    }

    /// Raises InvalidSignature unless this key signed this message under this context.
    #[pyo3(signature = (message, signature, *, context=None), text_signature = "($self, message, signature, *, context=b'')")]
    fn verify(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        signature: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<()> {
        detached(py, || {
            Ok(self.0.verify_with_context(&message, context.unwrap_or_default(), &signature)?)
        })
    }

    fn __bytes__(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn __hash__(&self) -> u64 {
        keys::hash(self.0.id())
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
