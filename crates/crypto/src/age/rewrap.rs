//! Moving a stored file to other recipients.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA512};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::{constant_time, hmac};

use super::file_key::{FileKey, POST_QUANTUM};
use super::payload::Reader;
use crate::age_header::{Header, NONCE_LEN};
use crate::platform::stamp;
use crate::{Error, KemKey, KemPublicKey};

const RECEIPT_LABEL: &[u8] = b"qshield rewrap receipt v1";

/// Moves age files to exactly the given post-quantum recipients.
#[derive(Clone, Copy, Debug)]
pub struct Rewrap<'a> {
    keys: &'a [KemKey],
    recipients: &'a [KemPublicKey],
    allows_fewer: bool,
}

/// What [`Rewrap`] found.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Rewrapped {
    /// It is now encrypted to the new recipients alone.
    Moved,
    /// It was shown to be encrypted to exactly the recipients, and was left as it is.
    AlreadySafe,
    /// It isn't an age file, and was left as it is.
    NotAge,
}

struct Hashing<R>(R, Context);

impl<'a> Rewrap<'a> {
    /// `keys` open the files, and only `recipients` can read them afterwards.
    pub fn new(keys: &'a [KemKey], recipients: &'a [KemPublicKey]) -> Self {
        Self { keys, recipients, allows_fewer: false }
    }

    /// By default a file that would end with fewer recipients is refused, as someone would lose it.
    #[must_use]
    pub fn allow_fewer_recipients(self, allows_fewer: bool) -> Self {
        Self { allows_fewer, ..self }
    }

    /// Encrypts a file afresh, in place, unless it can be shown to have exactly these recipients.
    ///
    /// An age file doesn't name its recipients. It is shown to have them if the keys include each
    /// one's private key, or if an earlier call with these keys wrote it. Any other file that the
    /// keys don't open is an [error](Error::NoMatchingKey).
    ///
    /// The new file is read back and compared before it replaces the old one, so a crash leaves one
    /// or the other. It keeps the old one's armor, owner, permissions and time of change. If the
    /// keys include a recipient's, the check uses it.
    pub fn file(&self, path: impl AsRef<Path>) -> Result<Rewrapped, Error> {
        let (path, old) = (path.as_ref(), File::open(&path)?);
        let (before, modified) = (stamp(&old)?, old.metadata()?.modified()?);
        let Some((header, rest)) = Header::find(old)? else { return Ok(Rewrapped::NotAge) };
        if self.is_done(&header) {
            return Ok(Rewrapped::AlreadySafe);
        } else if before.links > 1 {
            let why = "it has other hard links, which would keep the old recipients; copy it or remove them";
            return Err(Error::Refused(why.to_owned()));
        }
        let mut plain = Hashing::new(Reader::new(&self.unwrap(&header)?, &header, rest)?);
        let mut draft = crate::atomic_file::open(path)?;
        // A new file key too: the old one is open to whoever has kept the old header.
        let key = super::write(self.wrap()?, &mut plain, &mut draft, header.format())?;

        let expected = plain.finish();
        draft.rewind()?;
        let ours = self.keys.iter().find(|key| self.recipients.contains(key.public_key()));
        if !hash_of_written(&draft, &key, ours).is_ok_and(|hash| hash == expected) {
            return Err(Error::Damaged(
                "the new copy didn't read back as written; check the disk".to_owned(),
            ));
        }
        draft.set_modified(modified)?;
        draft.sync_all()?;

        if stamp(&File::open(path)?)? != before {
            return Err(Error::Refused("it changed while it was read; run this again".to_owned()));
        }
        draft.commit()?;
        Ok(Rewrapped::Moved)
    }

    /// What [`file`](Self::file) would do, as far as the header shows.
    pub fn preview(&self, input: impl Read) -> Result<Rewrapped, Error> {
        match Header::find(input)? {
            None => Ok(Rewrapped::NotAge),
            Some((header, _)) if self.is_done(&header) => Ok(Rewrapped::AlreadySafe),
            Some((header, _)) => self.unwrap(&header).map(|_| Rewrapped::Moved),
        }
    }

    /// Encrypts a stream afresh, whatever its present recipients are. If it fails part of the way,
    /// what it has written doesn't decrypt to the end.
    pub fn stream(&self, input: impl Read, output: impl Write) -> Result<(), Error> {
        let (header, rest) = Header::read(input)?;
        let plain = Reader::new(&self.unwrap(&header)?, &header, rest)?;
        super::write(self.wrap()?, plain, output, header.format()).map(drop)
    }

    fn unwrap(&self, header: &Header) -> Result<FileKey, Error> {
        let key = FileKey::unwrap(header, self.keys)?;
        let (old, new) = (header.recipient_kinds().count(), self.distinct_recipients().len());
        if old > new && !self.allows_fewer {
            return Err(Error::FewerRecipients(old));
        }
        Ok(key)
    }

    fn wrap(&self) -> Result<(FileKey, Header), Error> {
        let (key, header) = FileKey::wrap_for(self.distinct_recipients())?;
        let receipt = self.receipt(self.keys.first().ok_or(Error::Failed)?, &header)?;
        Ok((key, header.with_nonce(receipt)))
    }

    fn is_done(&self, header: &Header) -> bool {
        let recipients = self.distinct_recipients();
        if recipients.is_empty()
            || !header.recipient_kinds().eq(recipients.iter().map(|_| POST_QUANTUM))
        {
            return false;
        }
        let private_key = |public| self.keys.iter().find(|key| key.public_key() == public);
        let held: Vec<&KemKey> = recipients.iter().copied().filter_map(private_key).collect();
        let has_receipt = |key| {
            self.receipt(key, header).is_ok_and(|receipt| {
                constant_time::verify_slices_are_equal(&receipt, header.nonce()).is_ok()
            })
        };
        // With one stanza for each recipient, none is left for anyone else.
        held.iter().all(|key| FileKey::unwrap(header, [*key]).is_ok())
            && (held.len() == recipients.len() || self.keys.iter().any(has_receipt))
    }

    /// A MAC of the header and its recipients, written as the payload's nonce. It lets a run that
    /// lacks a recipient's private key resume, with no journal. Without `key` it looks random, as a
    /// nonce should, and the file key is new in any case.
    fn receipt(&self, key: &KemKey, header: &Header) -> Result<[u8; NONCE_LEN], Error> {
        let secret = Salt::new(HKDF_SHA256, &[]).extract(key.raw());
        let derived = secret.expand(&[RECEIPT_LABEL], hmac::HMAC_SHA256);
        let mut mac = hmac::Context::with_key(&derived.map_err(|_| Error::Failed)?.into());
        mac.update(header.without_nonce());
        self.distinct_recipients().iter().for_each(|recipient| mac.update(recipient.as_bytes()));
        mac.sign().as_ref().first_chunk().copied().ok_or(Error::Failed)
    }

    /// In an order that doesn't depend on the caller's.
    fn distinct_recipients(&self) -> Vec<&'a KemPublicKey> {
        let mut recipients = Vec::from_iter(self.recipients);
        recipients.sort_by_key(|recipient| recipient.as_bytes());
        recipients.dedup();
        recipients
    }
}

fn hash_of_written(file: &File, key: &FileKey, ours: Option<&KemKey>) -> Result<Vec<u8>, Error> {
    let (header, rest) = Header::read(file)?;
    match ours {
        Some(ours) => FileKey::unwrap(&header, [ours]).map(drop)?,
        None => key.check(&header)?,
    }
    let mut plain = Hashing::new(Reader::new(key, &header, rest)?);
    io::copy(&mut plain, &mut io::sink())?;
    Ok(plain.finish())
}

impl<R> Hashing<R> {
    fn new(input: R) -> Self {
        Self(input, Context::new(&SHA512))
    }

    fn finish(self) -> Vec<u8> {
        self.1.finish().as_ref().to_vec()
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.update(&buffer[..length]);
        Ok(length)
    }
}
