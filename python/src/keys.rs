//! What the four kinds of key share: their algorithms' names, and their encodings.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyBytes;
use qshield_crypto::{Algorithm, Encoding, Error, Key, KeyId, algorithm};

use crate::detached;
use crate::errors::{Refused, UnsupportedAlgorithm};
use crate::kem::{KemKey, KemPublicKey};
use crate::signature::{SigningKey, VerifyingKey};

/// Keys are often text, so they may come as either.
#[derive(FromPyObject)]
pub(crate) enum Encoded {
    #[pyo3(annotation = "bytes")]
    Bytes(PyBackedBytes),
    #[pyo3(annotation = "str")]
    Text(PyBackedStr),
}

impl Encoded {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
        }
    }
}

/// Reads every key in a list: PEM blocks, a JWK set, or age's keys one to a line.
#[pyfunction]
#[pyo3(signature = (data, *, passphrase=None))]
pub(crate) fn load_keys(
    py: Python<'_>,
    data: Encoded,
    passphrase: Option<&str>,
) -> PyResult<Vec<Py<PyAny>>> {
    let keys = detached(py, || Key::import_all(data.bytes(), passphrase))?;
    keys.into_iter().map(|key| to_python(py, key)).collect()
}

pub(crate) fn load<K: Send + TryFrom<Key, Error = Error>>(
    py: Python<'_>,
    data: &Encoded,
    passphrase: Option<&str>,
) -> PyResult<K> {
    detached(py, || match passphrase {
        Some(passphrase) => Key::import_with_passphrase(data.bytes(), passphrase)?.try_into(),
        None => Key::import(data.bytes())?.try_into(),
    })
}

pub(crate) fn export<'py>(
    py: Python<'py>,
    key: Key,
    encoding: &str,
    passphrase: Option<&str>,
) -> PyResult<Bound<'py, PyBytes>> {
    let encoding = match encoding.to_ascii_lowercase().as_str() {
        "pem" => Encoding::Pem,
        "der" => Encoding::Der,
        "jwk" => Encoding::Jwk,
        "age" => Encoding::Age,
        _ => return Err(Refused::new_err("the encoding is one of pem, der, jwk and age")),
    };
    let bytes = detached(py, || match passphrase {
        Some(passphrase) => key.export_with_passphrase(encoding, passphrase).map(Into::into),
        None => key.export(encoding),
    })?;
    Ok(PyBytes::new(py, &bytes))
}

pub(crate) fn named(
    name: &str,
    offered: impl Iterator<Item = &'static Algorithm> + Clone,
) -> PyResult<&'static Algorithm> {
    algorithm::by_name(name).filter(|found| offered.clone().any(|one| one == *found)).ok_or_else(
        || {
            let names: Vec<_> = offered.map(Algorithm::name).collect();
            UnsupportedAlgorithm::new_err(format!(
                "{name:?} isn't offered here; choose from {}",
                names.join(", ")
            ))
        },
    )
}

pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(key) = object.cast::<KemKey>() {
        Ok(key.get().0.clone().into())
    } else if let Ok(key) = object.cast::<KemPublicKey>() {
        Ok(key.get().0.clone().into())
    } else if let Ok(key) = object.cast::<SigningKey>() {
        Ok(key.get().0.clone().into())
    } else if let Ok(key) = object.cast::<VerifyingKey>() {
        Ok(key.get().0.clone().into())
    } else {
        let kind = object.get_type().name()?;
        Err(PyTypeError::new_err(format!(
            "expected a key, not {kind}; read one with its class's `load`"
        )))
    }
}

/// One key, or a list or tuple of them.
pub(crate) fn one_or_many(object: &Bound<'_, PyAny>) -> PyResult<Vec<Key>> {
    match object.extract::<Vec<Bound<'_, PyAny>>>() {
        Ok(many) if !object.is_instance_of::<PyBytes>() => many.iter().map(from_python).collect(),
        _ => Ok(vec![from_python(object)?]),
    }
}

pub(crate) fn to_python(py: Python<'_>, key: Key) -> PyResult<Py<PyAny>> {
    match key {
        Key::Kem(key) => Py::new(py, KemKey(key)).map(Py::into_any),
        Key::KemPublic(key) => Py::new(py, KemPublicKey(key)).map(Py::into_any),
        Key::Signing(key) => Py::new(py, SigningKey(key)).map(Py::into_any),
        other => Py::new(py, VerifyingKey(other.try_into().map_err(crate::errors::raise)?))
            .map(Py::into_any),
    }
}

pub(crate) fn hash(id: KeyId) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(id)
}
