//! Files and streams in age's format.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use pyo3::exceptions::{PyBlockingIOError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use qshield_crypto::age::{self, OutputFile, Rewrapped};
use qshield_crypto::{Error, KemKey, KemPublicKey, Key};

use crate::{detached, errors, keys};

/// A file's name, or a binary stream.
#[derive(FromPyObject)]
pub(crate) enum Place {
    Path(PathBuf),
    Stream(Py<PyAny>),
}

/// Takes the GIL for each call.
struct Stream(Py<PyAny>);

/// Lets Ctrl-C stop a long file, for which no Python code runs.
struct Interruptible<R> {
    input: R,
    since_check: usize,
}

/// Encrypts bytes to one X-Wing recipient or several, in age's format.
#[pyfunction]
#[pyo3(signature = (data, recipients, *, armor=false))]
pub(crate) fn encrypt(
    py: Python<'_>,
    data: PyBackedBytes,
    recipients: &Bound<'_, PyAny>,
    armor: bool,
) -> PyResult<Vec<u8>> {
    let (recipients, mut output) = (all_as(recipients)?, Vec::new());
    detached(py, || write(&recipients, &mut &data[..], &mut output, armor)).map(|()| output)
}

/// Decrypts an age file's bytes with whichever of the keys fits.
#[pyfunction]
pub(crate) fn decrypt(
    py: Python<'_>,
    data: PyBackedBytes,
    keys: &Bound<'_, PyAny>,
) -> PyResult<Vec<u8>> {
    let (keys, mut output) = (all_as::<KemKey>(keys)?, Vec::with_capacity(data.len()));
    detached(py, || age::decrypt(&keys, &data[..], &mut output)).map(|()| output)
}

/// Encrypts in constant memory. Each end is a path or a binary stream; a path gets all or nothing.
#[pyfunction]
#[pyo3(signature = (source, destination, recipients, *, armor=false))]
pub(crate) fn encrypt_stream(
    py: Python<'_>,
    source: Place,
    destination: Place,
    recipients: &Bound<'_, PyAny>,
    armor: bool,
) -> PyResult<()> {
    let recipients = all_as(recipients)?;
    copy(py, source, destination, |input, output| write(&recipients, input, output, armor))
}

/// Decrypts in constant memory. A path gets all or nothing; a stream may get a part before an error.
#[pyfunction]
pub(crate) fn decrypt_stream(
    py: Python<'_>,
    source: Place,
    destination: Place,
    keys: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let keys = all_as::<KemKey>(keys)?;
    copy(py, source, destination, |input, output| age::decrypt(&keys, input, output))
}

/// Moves one age file to exactly these recipients, in place, and says what it found.
#[pyfunction]
#[pyo3(signature = (path, keys, recipients, *, allow_fewer=false))]
pub(crate) fn rewrap(
    py: Python<'_>,
    path: PathBuf,
    keys: &Bound<'_, PyAny>,
    recipients: &Bound<'_, PyAny>,
    allow_fewer: bool,
) -> PyResult<&'static str> {
    let (keys, recipients) = (all_as(keys)?, all_as(recipients)?);
    let rewrap = age::Rewrap::new(&keys, &recipients).allow_fewer_recipients(allow_fewer);
    Ok(match detached(py, || rewrap.file(path))? {
        Rewrapped::Moved => "rewrapped",
        Rewrapped::AlreadySafe => "already_safe",
        _ => "not_age",
    })
}

fn all_as<K: TryFrom<Key, Error = Error>>(given: &Bound<'_, PyAny>) -> PyResult<Vec<K>> {
    keys::one_or_many(given)?
        .into_iter()
        .map(|key| K::try_from(key).map_err(errors::raise))
        .collect()
}

fn write(
    recipients: &[KemPublicKey],
    input: &mut dyn Read,
    output: &mut dyn Write,
    armor: bool,
) -> Result<(), Error> {
    if armor {
        age::encrypt_armored(recipients, input, output)
    } else {
        age::encrypt(recipients, input, output)
    }
}

fn copy(
    py: Python<'_>,
    source: Place,
    destination: Place,
    work: impl Send + FnOnce(&mut dyn Read, &mut dyn Write) -> Result<(), Error>,
) -> PyResult<()> {
    for (place, method) in [(&source, "read"), (&destination, "write")] {
        if let Place::Stream(stream) = place
            && !stream.bind(py).hasattr(method)?
        {
            return Err(PyTypeError::new_err(format!(
                "expected a path, or a binary stream with `{method}`"
            )));
        }
    }
    detached(py, || {
        let input: Box<dyn Read> = match source {
            Place::Path(path) => Box::new(File::open(path)?),
            Place::Stream(stream) => Box::new(Stream(stream)),
        };
        let mut input = Interruptible { input, since_check: 0 };
        match destination {
            Place::Stream(stream) => work(&mut input, &mut Stream(stream)),
            Place::Path(path) => {
                let mut file = OutputFile::create(path)?;
                work(&mut input, &mut file).and_then(|()| file.commit())
            }
        }
    })
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = |py: Python<'_>| {
            let bytes: PyBackedBytes =
                self.0.bind(py).call_method1("read", (buffer.len(),))?.extract()?;
            let too_much = || PyValueError::new_err("the stream gave more than was asked for");
            buffer.get_mut(..bytes.len()).ok_or_else(too_much)?.copy_from_slice(&bytes);
            Ok::<_, PyErr>(bytes.len())
        };
        Python::attach(read).map_err(io::Error::other)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let write = |py: Python<'_>| {
            let stream = self.0.bind(py);
            match stream.call_method1("write", (bytes,))?.extract::<Option<usize>>()? {
                Some(taken) => Ok(taken.min(bytes.len())),
                // From a raw stream it means that nothing was taken, and from others everything.
                None if stream.is_instance(&py.import("io")?.getattr("RawIOBase")?)? => {
                    Err(PyBlockingIOError::new_err("the stream is full; give a blocking one"))
                }
                None => Ok(bytes.len()),
            }
        };
        Python::attach(write).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<R: Read> Read for Interruptible<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.since_check > 64 << 20 {
            self.since_check = 0;
            Python::attach(|py| py.check_signals()).map_err(io::Error::other)?;
        }
        self.input.read(buffer).inspect(|length| self.since_check += length)
    }
}
