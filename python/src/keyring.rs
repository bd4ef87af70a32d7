use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use qshield_crypto::keyring::{self as library, Entry};
use qshield_crypto::{Error, KemKey, KeyId, SigningKey};

use crate::keys::{self, Encoded};
use crate::signature::VerifyingKey;
use crate::{detached, errors};

/// Keys that take over from one another. The primary one seals or signs, and the others only open
/// or verify. A ring that has a file saves each change there at once.
#[pyclass(frozen, module = "qshield")]
pub(crate) struct Keyring {
    /// Held only to swap or copy the pointer, so that a thread with the GIL may wait for it.
    present: Mutex<Arc<library::Keyring>>,
    changing: Mutex<()>,
    file: Option<PathBuf>,
}

/// A key in a keyring.
#[pyclass(frozen, get_all, module = "qshield")]
pub(crate) struct KeyringEntry {
    id: String,
    algorithm: &'static str,
    state: String,
    is_primary: bool,
    added: SystemTime,
    key: Py<PyAny>,
}

#[pymethods]
impl Keyring {
    /// Starts a ring in memory, with this key as the primary one.
    #[new]
    fn new(key: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::of(library::Keyring::new(keys::from_python(key)?), None))
    }

    /// Starts a ring in a new file, which only its owner can read.
    #[staticmethod]
    #[pyo3(signature = (path, key, *, passphrase=None))]
    fn create(
        py: Python<'_>,
        path: PathBuf,
        key: &Bound<'_, PyAny>,
        passphrase: Option<&str>,
    ) -> PyResult<Self> {
        let mut ring = library::Keyring::new(keys::from_python(key)?);
        ring.set_passphrase(passphrase);
        detached(py, || ring.create(&path))?;
        Ok(Self::of(ring, Some(std::path::absolute(path)?)))
    }

    /// Reads a ring's file. Changes by other processes show at the next change or `reload`.
    #[staticmethod]
    #[pyo3(signature = (path, *, passphrase=None))]
    fn from_file(py: Python<'_>, path: PathBuf, passphrase: Option<&str>) -> PyResult<Self> {
        let ring = detached(py, || library::Keyring::load_with_passphrase(&path, passphrase))?;
        Ok(Self::of(ring, Some(std::path::absolute(path)?)))
    }

    /// Reads what `export` wrote.
    #[staticmethod]
    #[pyo3(signature = (data, *, passphrase=None))]
    fn load(py: Python<'_>, data: Encoded, passphrase: Option<&str>) -> PyResult<Self> {
        detached(py, || library::Keyring::import_with_passphrase(data.bytes(), passphrase))
            .map(|ring| Self::of(ring, None))
    }

    /// The id of the key that a sealed message or a signature names. Nothing is verified.
    #[staticmethod]
    fn key_named_in(data: PyBackedBytes) -> Option<String> {
        library::Keyring::key_named_in(&data).map(|id| id.to_string())
    }

    /// The ring as JSON. Its private keys are unencrypted unless it has a passphrase.
    fn export<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &detached(py, || self.ring().export())?))
    }

    /// Reads the ring's file again, if it has one.
    fn reload(&self, py: Python<'_>) -> PyResult<()> {
        let Some(path) = &self.file else { return Ok(()) };
        self.replace(py, |ring| library::Keyring::load_with_passphrase(path, ring.passphrase()))
    }

    /// A copy without the private keys, for those who only seal or verify.
    fn public(&self) -> Self {
        Self::of(self.ring().to_public(), None)
    }

    /// Every key, oldest first.
    #[getter]
    fn entries(&self, py: Python<'_>) -> PyResult<Vec<KeyringEntry>> {
        let ring = self.ring();
        ring.entries().iter().map(|entry| KeyringEntry::of(py, entry, &ring)).collect()
    }

    /// The key that seals or signs.
    #[getter]
    fn primary(&self, py: Python<'_>) -> PyResult<KeyringEntry> {
        let ring = self.ring();
        KeyringEntry::of(py, ring.primary(), &ring)
    }

    /// The keys that aren't retired, newest first.
    #[getter]
    fn active_keys(&self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        self.ring().active_keys().map(|key| keys::to_python(py, key.clone())).collect()
    }

    /// Makes a new primary key and gives its id. The algorithm stays, unless it is classical.
    #[pyo3(signature = (algorithm=None))]
    fn rotate(&self, py: Python<'_>, algorithm: Option<&str>) -> PyResult<String> {
        let offered = KemKey::algorithms().chain(SigningKey::algorithms());
        let (named, mut id) =
            (algorithm.map(|name| keys::named(name, offered)).transpose()?, String::new());
        self.change(py, |ring| {
            id = match named {
                Some(algorithm) => ring.rotate_to(algorithm),
                None => ring.rotate(),
            }?
            .to_string();
            Ok(())
        })?;
        Ok(id)
    }

    /// Adds a key that only opens or verifies, and gives its id.
    fn add(&self, py: Python<'_>, key: &Bound<'_, PyAny>) -> PyResult<String> {
        let key = keys::from_python(key)?;
        let id = key.id().to_string();
        self.change(py, |ring| ring.add(key).map(drop)).map(|()| id)
    }

    /// Makes a key the primary one.
    fn promote(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        self.change(py, |ring| ring.promote(id.parse::<KeyId>()?))
    }

    /// Stops a key from opening or verifying. It stays in the ring.
    fn retire(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        self.change(py, |ring| ring.retire(id.parse()?))
    }

    /// Undoes `retire`.
    fn reinstate(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        self.change(py, |ring| ring.reinstate(id.parse()?))
    }

    /// Destroys a retired key. What it sealed can never be opened again.
    fn remove(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        self.change(py, |ring| ring.remove(id.parse()?))
    }

    /// Encrypts a message to the primary key, and labels it with that key and its algorithm.
    #[pyo3(signature = (message, *, context=None), text_signature = "($self, message, *, context=b'')")]
    fn seal(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        detached(py, || self.ring().seal(&message, context.unwrap_or_default()))
    }

    /// Decrypts what the ring sealed, or what one of its keys sealed before it joined.
    #[pyo3(signature = (sealed, *, context=None), text_signature = "($self, sealed, *, context=b'')")]
    fn open(
        &self,
        py: Python<'_>,
        sealed: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        detached(py, || self.ring().open(&sealed, context.unwrap_or_default()))
    }

    /// Signs with the primary key, and labels the signature with that key and its algorithm.
    #[pyo3(signature = (message, *, context=None), text_signature = "($self, message, *, context=b'')")]
    fn sign(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<Vec<u8>> {
        let ring = self.ring();
        detached(py, || ring.sign(&message, context.unwrap_or_default()))
    }

    /// Gives the key that signed, or raises InvalidSignature.
    #[pyo3(signature = (message, signature, *, context=None), text_signature = "($self, message, signature, *, context=b'')")]
    fn verify(
        &self,
        py: Python<'_>,
        message: PyBackedBytes,
        signature: PyBackedBytes,
        context: Option<&[u8]>,
    ) -> PyResult<VerifyingKey> {
        let verified = detached(py, || {
            Ok(self.ring().verify(&message, context.unwrap_or_default(), &signature))
        })?;
        verified.map(VerifyingKey).map_err(errors::raise_unverified)
    }

    fn __repr__(&self) -> String {
        let ring = self.ring();
        format!("Keyring({} keys, primary {})", ring.entries().len(), ring.primary().id())
    }
}

impl Keyring {
    fn of(ring: library::Keyring, file: Option<PathBuf>) -> Self {
        Self { present: Mutex::new(Arc::new(ring)), changing: Mutex::new(()), file }
    }

    fn ring(&self) -> Arc<library::Keyring> {
        self.present.lock().clone()
    }

    fn change(
        &self,
        py: Python<'_>,
        step: impl Send + FnOnce(&mut library::Keyring) -> Result<(), Error>,
    ) -> PyResult<()> {
        self.replace(py, |mut ring| match &self.file {
            Some(path) => library::Keyring::update_with_passphrase(path, ring.passphrase(), step),
            None => step(&mut ring).map(|()| ring),
        })
    }

    fn replace(
        &self,
        py: Python<'_>,
        next: impl Send + FnOnce(library::Keyring) -> Result<library::Keyring, Error>,
    ) -> PyResult<()> {
        detached(py, || {
            let _turn = self.changing.lock();
            let ring = Arc::new(next(Arc::unwrap_or_clone(self.ring()))?);
            *self.present.lock() = ring;
            Ok(())
        })
    }
}

#[pymethods]
impl KeyringEntry {
    fn __repr__(&self) -> String {
        format!("KeyringEntry({}, {}, {})", self.id, self.algorithm, self.state)
    }
}

impl KeyringEntry {
    fn of(py: Python<'_>, entry: &Entry, ring: &library::Keyring) -> PyResult<Self> {
        Ok(Self {
            id: entry.id().to_string(),
            algorithm: entry.key().algorithm().name(),
            state: entry.state().to_string(),
            is_primary: entry.id() == ring.primary().id(),
            added: entry.added(),
            key: keys::to_python(py, entry.key().clone())?,
        })
    }
}
