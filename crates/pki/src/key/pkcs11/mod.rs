//! Keys on a PKCS#11 token, such as an HSM. They are made so that they can't be extracted.

mod mechanisms;
mod module;
mod uri;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cryptoki::mechanism::Mechanism;
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;
use parking_lot::Mutex;
use qshield_crypto::{Algorithm, VerifyingKey};
use zeroize::Zeroizing;

use self::module::{Access, Problem, with_session};
pub use self::uri::Pkcs11Uri;
use super::passphrase::Prompt;
use crate::Error;

pub(crate) struct TokenKey {
    pub(super) uri: Pkcs11Uri,
    pub(super) public_key: VerifyingKey,
    /// Looked up again after any failure.
    handle: Arc<Mutex<Option<ObjectHandle>>>,
    is_up: Arc<AtomicBool>,
}

/// Follows whether a token made the last signature that it was asked for.
pub struct TokenHealth {
    /// The key's URI, without its query.
    pub key: String,
    is_up: Arc<AtomicBool>,
}

impl TokenKey {
    /// Checks that it can sign. `known` stands in if the token has no public key for it.
    pub(super) fn open(
        uri: &Pkcs11Uri,
        known: Option<VerifyingKey>,
        prompt: Option<Prompt>,
    ) -> Result<Self, Error> {
        let wanted = uri.clone();
        let public_key = with_session(uri, Access::Read, prompt, move |session| {
            let private = require(session, &wanted, ObjectClass::PRIVATE_KEY)?;
            if mechanisms::attribute(session, private, AttributeType::AlwaysAuthenticate)
                == Some(Attribute::AlwaysAuthenticate(true))
            {
                let why = "the key wants its PIN for every signature; use one without CKA_ALWAYS_AUTHENTICATE";
                return Err(Problem::Final(why.to_owned()));
            }
            public_half(session, private)?.or(known.clone()).ok_or_else(|| {
                Problem::Final("the token has no public key of a supported algorithm with this key's ID; import it".to_owned())
            })
        })?;
        let key =
            Self { uri: uri.clone(), public_key, handle: Arc::default(), is_up: Arc::default() };
        key.sign(None, b"qshield checks its key", b"").map(|_| key)
    }

    pub(super) fn find_or_generate(
        uri: &Pkcs11Uri,
        algorithm: &'static Algorithm,
        prompt: Option<Prompt>,
    ) -> Result<Self, Error> {
        let (wanted, names) = (uri.clone(), names_for_new(uri)?);
        with_session(uri, Access::Write, prompt, move |session| {
            if find(session, &wanted, ObjectClass::PRIVATE_KEY)?.is_none() {
                let (mechanism, parameters) = mechanisms::for_generating(algorithm)?;
                let public = [
                    Attribute::Token(true),
                    Attribute::Private(false),
                    Attribute::Verify(true),
                    parameters,
                ];
                let private =
                    [&SECRET[..], &[Attribute::Decrypt(false), Attribute::Unwrap(false)], &names]
                        .concat();
                session.generate_key_pair(&mechanism, &[&public[..], &names].concat(), &private)?;
            }
            Ok(())
        })?;
        Self::open(uri, None, prompt)
    }

    pub(super) fn sign(
        &self,
        tls_scheme: Option<u16>,
        message: &[u8],
        context: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let (uri, public_key, handle) =
            (self.uri.clone(), self.public_key.clone(), self.handle.clone());
        let (message, context) = (Arc::<[u8]>::from(message), context.to_vec());
        let signed = with_session(&self.uri, Access::Read, None, move |session| {
            let known = *handle.lock();
            let key = known.map_or_else(|| require(session, &uri, ObjectClass::PRIVATE_KEY), Ok)?;
            let signed =
                mechanisms::sign(session, (key, &public_key), tls_scheme, &message, &context);
            *handle.lock() = matches!(signed, Ok(Some(_))).then_some(key);
            let why = "its signature doesn't verify, so it isn't the key of this certificate or public key".to_owned();
            // After a restart of the module, an old handle may stand for another key.
            signed?.ok_or(if known.is_some() { Problem::Lost(why) } else { Problem::Final(why) })
        });
        self.is_up.store(signed.is_ok(), Ordering::Relaxed);
        signed
    }

    pub(super) fn health(&self) -> TokenHealth {
        TokenHealth { key: self.uri.name(), is_up: self.is_up.clone() }
    }
}

impl TokenHealth {
    pub fn is_up(&self) -> bool {
        self.is_up.load(Ordering::Relaxed)
    }
}

const SECRET: [Attribute; 5] = [
    Attribute::Token(true),
    Attribute::Private(true),
    Attribute::Sensitive(true),
    Attribute::Extractable(false),
    Attribute::Sign(true),
];

pub(super) fn generate_hmac_key(uri: &Pkcs11Uri, prompt: Option<Prompt>) -> Result<(), Error> {
    let (wanted, names) = (uri.clone(), names_for_new(uri)?);
    with_session(uri, Access::Write, prompt, move |session| {
        if find(session, &wanted, ObjectClass::SECRET_KEY)?.is_none() {
            let template = [&SECRET[..], &[Attribute::ValueLen(32.into())], &names].concat();
            session.generate_key(&Mechanism::GenericSecretKeyGen, &template)?;
        }
        Ok(())
    })
}

/// HMAC-SHA256.
pub(super) fn hmac(
    uri: &Pkcs11Uri,
    message: &'static [u8],
    prompt: Option<Prompt>,
) -> Result<Zeroizing<Vec<u8>>, Error> {
    let wanted = uri.clone();
    with_session(uri, Access::Read, prompt, move |session| {
        let key = require(session, &wanted, ObjectClass::SECRET_KEY)?;
        Ok(session.sign(&Mechanism::Sha256Hmac, key, message)?.into())
    })
}

/// Other programs pair a key's halves by their ID, so it always gets one.
fn names_for_new(uri: &Pkcs11Uri) -> Result<Vec<Attribute>, Error> {
    let mut names = names_in(uri);
    if names.is_empty() {
        return Err(Error::Token(format!(
            "{}: add `object=` with a label for the new key",
            uri.name()
        )));
    } else if uri.get("id").is_none() {
        let mut id = vec![0; 16];
        aws_lc_rs::rand::fill(&mut id).map_err(|_| qshield_crypto::Error::Failed)?;
        names.push(Attribute::Id(id));
    }
    Ok(names)
}

fn names_in(uri: &Pkcs11Uri) -> Vec<Attribute> {
    let label = uri.get("object").map(|label| Attribute::Label(label.to_vec()));
    label.into_iter().chain(uri.get("id").map(|id| Attribute::Id(id.to_vec()))).collect()
}

fn find(
    session: &Session,
    uri: &Pkcs11Uri,
    class: ObjectClass,
) -> Result<Option<ObjectHandle>, Problem> {
    match session.find_objects(&[names_in(uri), vec![Attribute::Class(class)]].concat())?[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        _ => Err(Problem::Final("several keys match; add `object=` or `id=` for one".to_owned())),
    }
}

fn require(
    session: &Session,
    uri: &Pkcs11Uri,
    class: ObjectClass,
) -> Result<ObjectHandle, Problem> {
    // A session that has been logged out sees no private key.
    let missing = || Problem::Lost("the token has no such key; check `object` and `id`".to_owned());
    find(session, uri, class)?.ok_or_else(missing)
}

fn public_half(session: &Session, private: ObjectHandle) -> Result<Option<VerifyingKey>, Problem> {
    let is_set = |name: &Attribute| !matches!(name, Attribute::Id(id) if id.is_empty());
    let mut names = [AttributeType::Id, AttributeType::Label]
        .into_iter()
        .filter_map(|name| mechanisms::attribute(session, private, name));
    let Some(name) = names.find(is_set) else { return Ok(None) };
    Ok(match session.find_objects(&[name, Attribute::Class(ObjectClass::PUBLIC_KEY)])?[..] {
        [only] => mechanisms::read_public_key(session, only),
        _ => None,
    })
}

static IS_STATIC_BUILD: AtomicBool = AtomicBool::new(false);

/// For a statically linked program, which a module could crash. Only its last crate is compiled knowing that.
pub fn refuse_pkcs11_modules() {
    IS_STATIC_BUILD.store(true, Ordering::Relaxed);
}

/// Call it before loading a module.
pub fn check_can_load_pkcs11() -> Result<(), &'static str> {
    let why = "this qshield is statically linked, so it can't load a PKCS#11 module; use the Debian package or the image, or build it from source";
    if IS_STATIC_BUILD.load(Ordering::Relaxed) { Err(why) } else { Ok(()) }
}
