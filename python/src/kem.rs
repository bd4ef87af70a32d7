use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use qshield_crypto as library;

use crate::detached;
use crate::keys::{self, Encoded};

/// A private key that decapsulates secrets and opens messages.
#[pyclass(frozen, module = "qshield")]
pub(crate) struct KemKey(pub(crate) library::KemKey);

/// A public key that encapsulates secrets and seals messages.
#[pyclass(eq, frozen, module = "qshield")]
#[derive(PartialEq)]
pub(crate) struct KemPublicKey(pub(crate) library::KemPublicKey);

/// 32 secret bytes that both ends hold. It compares in constant time and never prints them.
#[pyclass(eq, frozen, module = "qshield")]
#[derive(PartialEq)]
pub(crate) struct SharedSecret(library::SharedSecret);

#[pymethods]
impl KemKey {
    /// Makes a key: X-Wing, a hybrid of ML-KEM-768 and X25519, unless another algorithm is named.
    #[staticmethod]
    #[pyo3(signature = (algorithm=None))]
    fn generate(py: Python<'_>, algorithm: Option<&str>) -> PyResult<Self> {
        let named =
            algorithm.map(|name| keys::named(name, library::KemKey::algorithms())).transpose()?;
        detached(py, || named.map_or_else(library::KemKey::generate, library::KemKey::generate_for))
            .map(Self)
    }

    /// The names that `generate` takes.
    #[staticmethod]
    fn algorithms() -> Vec<&'static str> {
        library::KemKey::algorithms().map(library::Algorithm::name).collect()
    }

    /// Reads a key in PEM, DER, JWK or age's form.
    #[staticmethod]
    #[pyo3(signature = (data, *, passphrase=None))]
    fn load(py: Python<'_>, data: Encoded, passphrase: Option<&str>) -> PyResult<Self> {
        keys::load(py, &data, passphrase).map(Self)
    }

    /// Writes the key as "pem", "der", "jwk" or "age".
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
    fn public_key(&self) -> KemPublicKey {
        KemPublicKey(self.0.public_key().clone())
    }

    /// Recovers a ciphertext's secret. A changed ciphertext usually gives another secret, and no error.
    fn decapsulate(&self, py: Python<'_>, ciphertext: PyBackedBytes) -> PyResult<SharedSecret> {
        detached(py, || self.0.decapsulate(&ciphertext.to_vec().into())).map(SharedSecret)
    }

    /// Decrypts what the public key sealed under the same context.
    #[pyo3(signature = (sealed, *, context=None, aad=None), text_signature = "($self, sealed, *, context=b'', aad=b'')")]
    fn open(
        &self,
        py: Python<'_>,
        sealed: PyBackedBytes,
        context: Option<&[u8]>,
        aad: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        detached(py, || {
            self.0.open_with_aad(&sealed, context.unwrap_or_default(), aad.unwrap_or_default())
        })
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pymethods]
impl KemPublicKey {
    /// Reads a key in PEM, DER, JWK or age's form. Of a private key it takes the public half.
    #[staticmethod]
    fn load(py: Python<'_>, data: Encoded) -> PyResult<Self> {
        keys::load(py, &data, None).map(Self)
    }

    /// Reads a bare key, as `bytes(key)` gives it.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, algorithm: &str, data: PyBackedBytes) -> PyResult<Self> {
        let algorithm = keys::named(algorithm, library::KemKey::algorithms())?;
        detached(py, || library::KemPublicKey::from_bytes(algorithm, &data)).map(Self)
    }

    /// Writes the key as "pem", "der", "jwk" or "age".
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

    /// Gives a ciphertext to send, and the fresh secret that the private key recovers from it.
    fn encapsulate<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyBytes>, SharedSecret)> {
        let (ciphertext, secret) = detached(py, || self.0.encapsulate())?;
        Ok((PyBytes::new(py, ciphertext.as_bytes()), SharedSecret(secret)))
    }

    /// Encrypts a message with HPKE. The opener must give the same context and associated data.
    #[pyo3(signature = (message, *, context=None, aad=None), text_signature = "($self, message, *, context=b'', aad=b'')")]
    fn seal(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        context: Option<&[u8]>,
        aad: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        detached(py, || {
            self.0.seal_with_aad(&message, context.unwrap_or_default(), aad.unwrap_or_default())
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

#[pymethods]
impl SharedSecret {
    /// The secret itself, to key a cipher or a key derivation with. Python can't wipe this copy.
    fn __bytes__(&self) -> &[u8] {
        self.0.expose()
    }

    fn __len__(&self) -> usize {
        self.0.expose().len()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
