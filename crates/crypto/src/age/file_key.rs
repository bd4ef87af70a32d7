//! The key of one file. The age crate wraps and unwraps it, and never shows it, so each recipient
//! and identity goes to the crate inside one of ours that keeps a copy.

use std::cell::OnceCell;
use std::collections::HashSet;

use age::secrecy::ExposeSecret;
use age::{DecryptError, Decryptor, EncryptError, Encryptor, Identity, Recipient, pq, x25519};
use age_core::format::{self, Stanza};
use zeroize::Zeroizing;

use crate::age_header::Header;
use crate::key::encoding::MAX_KEYS;
use crate::key::encoding::age::write;
use crate::{Error, KemKey, KemPublicKey, Key, algorithm};

pub(super) const POST_QUANTUM: &[u8] = b"mlkem768x25519";

#[derive(Clone)]
pub(super) struct FileKey(pub(super) Zeroizing<[u8; 16]>);

struct Keeping<'a, T: ?Sized>(Box<T>, &'a OnceCell<FileKey>);

impl FileKey {
    /// Makes a key, and the header that gives it to these recipients.
    pub(super) fn wrap_for<'a>(
        recipients: impl IntoIterator<Item = &'a KemPublicKey>,
    ) -> Result<(Self, Header), Error> {
        let kept = OnceCell::new();
        let keeping = |key| Ok(Keeping(Box::new(recipient(key)?), &kept));
        let recipients = recipients
            .into_iter()
            .take(MAX_KEYS + 1)
            .map(keeping)
            .collect::<Result<Vec<_>, Error>>()?;
        if !(1..=MAX_KEYS).contains(&recipients.len()) {
            return Err(Error::Refused(format!("a file takes from 1 to {MAX_KEYS} recipients")));
        }
        let encryptor = Encryptor::with_recipients(recipients.iter().map(|one| one as _));
        let mut header = Vec::new();
        encryptor.map_err(|_| Error::Failed)?.wrap_output(&mut header)?;
        Ok((kept.get().ok_or(Error::Failed)?.clone(), Header::new(header)))
    }

    pub(super) fn unwrap<'a>(
        header: &Header,
        keys: impl IntoIterator<Item = &'a KemKey>,
    ) -> Result<Self, Error> {
        let kept = OnceCell::new();
        // A keyring may have moved on to an algorithm that age lacks, and still hold the old key.
        let (usable, others): (Vec<_>, Vec<_>) =
            keys.into_iter().map(identity).partition(Result::is_ok);
        if usable.is_empty() {
            others.into_iter().next().transpose()?;
        }
        let identities: Vec<_> =
            usable.into_iter().flatten().map(|one| Keeping(one, &kept)).collect();
        check(header, identities.iter().map(|one| one as _))?;
        kept.get().cloned().ok_or(Error::Failed)
    }

    /// Whether the header is whole, and belongs to this key.
    pub(super) fn check(&self, header: &Header) -> Result<(), Error> {
        check(header, [self as _].into_iter())
    }
}

fn check<'a>(
    header: &Header,
    identities: impl Iterator<Item = &'a dyn Identity>,
) -> Result<(), Error> {
    let opened = Decryptor::new_buffered(header.bytes()).and_then(|file| file.decrypt(identities));
    let damaged = |why: &str| Error::Damaged(why.to_owned());
    opened.map(drop).map_err(|error| match error {
        DecryptError::NoMatchingKeys => Error::NoMatchingKey(whose(header)),
        _ if header.bytes().starts_with(b"age-encryption.org/v1\r") => {
            damaged("its line ends were changed; copy it again as binary")
        }
        DecryptError::UnknownFormat if !header.bytes().starts_with(b"age-encryption.org/v1") => {
            damaged("it is in a later version of age's format")
        }
        _ => damaged("its header is damaged; copy it again"),
    })
}

fn whose(header: &Header) -> String {
    let count = |wanted: &[u8]| header.recipient_kinds().filter(|kind| *kind == wanted).count();
    let (hybrid, classical) = (count(POST_QUANTUM), count(b"X25519"));
    match header.recipient_kinds().count() - hybrid - classical {
        _ if header.has_passphrase() => {
            "it takes a passphrase, so decrypt it with `age`".to_owned()
        }
        0 => format!("its recipients are {hybrid} X-Wing and {classical} X25519"),
        other => format!(
            "its recipients are {hybrid} X-Wing, {classical} X25519, and {other} (SSH or a plugin's) that only `age` reads"
        ),
    }
}

pub(super) fn recipient(key: &KemPublicKey) -> Result<pq::Recipient, Error> {
    if !key.algorithm().is_quantum_safe() {
        return Err(Error::Refused(format!(
            "recipient {} is classical ({}), and would let a quantum computer read the whole file; \
             its owner can make a post-quantum key with `qshield key generate --algorithm age`",
            key.id(),
            key.algorithm()
        )));
    }
    write(&Key::KemPublic(key.clone()))?.parse().map_err(|_| Error::BadPublicKey(key.algorithm()))
}

fn identity(key: &KemKey) -> Result<Box<dyn Identity>, Error> {
    let text = write(&Key::Kem(key.clone()))?;
    match *key.algorithm() == algorithm::X_WING {
        true => text.parse::<pq::Identity>().map(|identity| Box::new(identity) as _),
        false => text.parse::<x25519::Identity>().map(|identity| Box::new(identity) as _),
    }
    .map_err(|_| Error::BadPrivateKey)
}

impl<T: ?Sized> Keeping<'_, T> {
    fn keep(&self, key: &format::FileKey) {
        self.1.get_or_init(|| FileKey(Zeroizing::new(*key.expose_secret())));
    }
}

impl Recipient for Keeping<'_, pq::Recipient> {
    fn wrap_file_key(
        &self,
        key: &format::FileKey,
    ) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        self.keep(key);
        self.0.wrap_file_key(key)
    }
}

/// The crate stops at the first key that unwraps, and then checks the header with it.
impl Identity for Keeping<'_, dyn Identity> {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<format::FileKey, DecryptError>> {
        Some(self.0.unwrap_stanza(stanza)?.inspect(|key| self.keep(key)))
    }
}

impl Identity for FileKey {
    fn unwrap_stanza(&self, _: &Stanza) -> Option<Result<format::FileKey, DecryptError>> {
        Some(Ok(format::FileKey::init_with_mut(|bytes| *bytes = *self.0)))
    }
}
