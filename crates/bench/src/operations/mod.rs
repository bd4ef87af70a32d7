//! Each algorithm's operations, behind one type.

mod unapproved;

use std::fmt;
use std::hint::black_box;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use qshield_crypto::algorithm::{self, Algorithm, Purpose, same_name};
use qshield_crypto::{KemKey, SigningKey};

use unapproved::Unapproved;

pub(crate) const MESSAGE: [u8; 128] = [7; 128];

/// An algorithm to measure.
#[derive(Clone, Copy)]
pub struct Subject(pub(crate) SubjectKind);

#[derive(Clone, Copy)]
pub(crate) enum SubjectKind {
    Offered(&'static Algorithm),
    Unapproved(&'static Unapproved),
}

pub(crate) type TimedOperation = Box<dyn FnMut() -> Result<()>>;

/// A key that is ready, and what can be done with it. Each operation checks its own result.
pub(crate) struct Operations {
    /// Making a key, and then encapsulating and decapsulating, or signing and verifying.
    pub(crate) steps: [TimedOperation; 3],
    pub(crate) public_key_bytes: usize,
    /// A ciphertext, or a signature.
    pub(crate) output_bytes: usize,
    /// Absent for a signature.
    pub(crate) secret_bytes: Option<usize>,
}

impl Subject {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let offered = KemKey::algorithms().chain(SigningKey::algorithms()).chain([&algorithm::RSA]);
        offered
            .map(SubjectKind::Offered)
            .chain(unapproved::ALL.iter().map(SubjectKind::Unapproved))
            .map(Self)
    }

    pub fn usual() -> impl Iterator<Item = Self> {
        Self::all().filter(|one| is_usual(one.name()))
    }

    pub(crate) fn name(self) -> &'static str {
        match self.0 {
            SubjectKind::Offered(rsa) if *rsa == algorithm::RSA => "RSA-2048",
            SubjectKind::Offered(algorithm) => algorithm.name(),
            SubjectKind::Unapproved(algorithm) => algorithm.name,
        }
    }

    pub(crate) fn signs(self) -> bool {
        match self.0 {
            SubjectKind::Offered(algorithm) => algorithm.purpose() == Purpose::Signature,
            SubjectKind::Unapproved(algorithm) => algorithm.signs,
        }
    }

    pub(crate) fn prepare(self) -> Result<Operations> {
        match self.0 {
            SubjectKind::Offered(algorithm) if self.signs() => signing(algorithm),
            SubjectKind::Offered(algorithm) => encapsulating(algorithm),
            SubjectKind::Unapproved(algorithm) => (algorithm.prepare)(),
        }
    }
}

/// All but the ten sets of SLH-DSA that would take minutes.
pub(crate) fn is_usual(name: &str) -> bool {
    !name.starts_with("SLH") || name.contains("SHA2-128")
}

fn encapsulating(algorithm: &'static Algorithm) -> Result<Operations> {
    let key = KemKey::generate_for(algorithm)?;
    let (public, (ciphertext, secret)) =
        (key.public_key().clone(), key.public_key().encapsulate()?);
    Ok(Operations {
        public_key_bytes: public.as_bytes().len(),
        output_bytes: ciphertext.as_bytes().len(),
        secret_bytes: Some(secret.expose().len()),
        steps: [
            Box::new(move || keep(KemKey::generate_for(algorithm)?)),
            Box::new(move || keep(public.encapsulate()?)),
            Box::new(move || holds(key.decapsulate(&ciphertext)? == secret)),
        ],
    })
}

fn signing(algorithm: &'static Algorithm) -> Result<Operations> {
    let key = signing_key(algorithm)?;
    let (public, signature) = (key.public_key().clone(), key.sign(&MESSAGE)?);
    Ok(Operations {
        public_key_bytes: public.as_bytes().len(),
        output_bytes: signature.len(),
        secret_bytes: None,
        steps: [
            Box::new(move || keep(signing_key(algorithm)?)),
            Box::new(move || keep(key.sign(&MESSAGE)?)),
            Box::new(move || Ok(public.verify(&MESSAGE, &signature)?)),
        ],
    })
}

/// The library makes no RSA key, which is here to compare with.
pub(crate) fn signing_key(algorithm: &'static Algorithm) -> Result<SigningKey> {
    Ok(match *algorithm == algorithm::RSA {
        true => rsa_key(2048)?,
        false => SigningKey::generate_for(algorithm)?,
    })
}

pub(crate) fn rsa_key(bits: usize) -> Result<SigningKey> {
    let sizes = [KeySize::Rsa2048, KeySize::Rsa3072, KeySize::Rsa4096];
    let size = sizes.into_iter().find(|size| 8 * size.len() == bits).context("no such RSA key")?;
    Ok(SigningKey::import(KeyPair::generate(size)?.as_der()?.as_ref())?)
}

pub(crate) fn keep<T>(result: T) -> Result<()> {
    black_box(result);
    Ok(())
}

pub(crate) fn holds(is_right: bool) -> Result<()> {
    ensure!(is_right, "an operation gave a wrong result");
    Ok(())
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let is_it = |one: &Self| match one.0 {
            SubjectKind::Offered(row) if algorithm::by_name(name) == Some(row) => true,
            _ => same_name(one.name(), name),
        };
        Self::all().find(is_it).ok_or_else(|| {
            format!("choose from {}", Self::all().map(Self::name).collect::<Vec<_>>().join(", "))
        })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
