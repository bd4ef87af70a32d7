//! Sessions with a module's tokens: opening them, logging in, and getting them back after a fault.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error as CallError, RvError};
use cryptoki::session::{Session, SessionState, UserType};
use cryptoki::slot::{Slot, TokenInfo};
use cryptoki::types::AuthPin;
use parking_lot::{Mutex, RwLock};

use super::uri::Pkcs11Uri;
use crate::Error;
use crate::key::passphrase::{Passphrase, Prompt, first_line};

/// Long enough for an HSM to generate a key.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A call that hangs keeps its thread, since nothing can cancel it.
const MAX_CALLS: usize = 128;
/// Restarting a module ends the sessions with all of its tokens.
const RESTART_INTERVAL: Duration = Duration::from_secs(1);

/// A process may initialise each library only once.
static MODULES: LazyLock<Mutex<HashMap<PathBuf, Arc<Module>>>> = LazyLock::new(Mutex::default);

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    /// Another session, or a restart of the module, may cure it.
    #[error("{0}")]
    Lost(String),
    #[error("{0}")]
    Final(String),
    #[error("the token takes a PIN; put it in a file, and add `&pin-source=file:/PATH` to the URI")]
    NeedsPin,
    #[error("the token has no session to spare")]
    Busy,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
}

struct Module {
    library: Pkcs11,
    /// When it was last initialised. Each call holds it, so that none runs during a restart.
    started: RwLock<Option<Instant>>,
    idle: Mutex<HashMap<(Pkcs11Uri, Access), Vec<Session>>>,
    /// Held during a login, so that a wrong PIN isn't tried by several threads at once.
    logins: Mutex<Logins>,
    calls: AtomicUsize,
}

#[derive(Default)]
struct Logins {
    typed: HashMap<Pkcs11Uri, Passphrase>,
    /// A hash of each token's serial number and label with a PIN that it refused.
    refused: HashSet<Vec<u8>>,
}

/// Runs `work` in a session that is logged in. It is run again if the session turns out to be lost.
pub(super) fn with_session<T: Send + 'static>(
    uri: &Pkcs11Uri,
    access: Access,
    prompt: Option<Prompt>,
    work: impl Fn(&Session) -> Result<T, Problem> + Clone + Send + 'static,
) -> Result<T, Error> {
    let run = || {
        let (module, token) = (Module::load(uri.module_path())?, uri.token());
        match (module.call(&token, access, work.clone()), prompt) {
            (Err(Problem::NeedsPin), Some(prompt)) => {
                let pin =
                    prompt(&format!("PIN of {}: ", token.name())).map_err(|_| Problem::NeedsPin)?;
                module.logins.lock().typed.insert(token.clone(), pin);
                module.call(&token, access, work)
            }
            (result, _) => result,
        }
    };
    run().map_err(|problem| Error::Token(format!("{}: {problem}", uri.name())))
}

impl Module {
    fn load(path: &Path) -> Result<Arc<Self>, Problem> {
        super::check_can_load_pkcs11().map_err(|why| Problem::Final(why.to_owned()))?;
        let mut modules = MODULES.lock();
        if let Some(module) = modules.get(path) {
            return Ok(module.clone());
        }
        let unusable = |why: String| {
            Problem::Final(format!(
                "can't load the PKCS#11 module {} ({why}); check `module-path`",
                path.display()
            ))
        };
        let real_path = path.canonicalize().map_err(|why| unusable(why.to_string()))?;
        let module = match modules.get(&real_path) {
            Some(module) => module.clone(),
            None => Arc::new(Self {
                library: Pkcs11::new(path).map_err(|why| unusable(why.to_string()))?,
                started: RwLock::default(),
                idle: Mutex::default(),
                logins: Mutex::default(),
                calls: AtomicUsize::new(0),
            }),
        };
        modules.extend([(real_path, module.clone()), (path.to_owned(), module.clone())]);
        Ok(module)
    }

    /// On a thread of its own, so that the caller can give up.
    fn call<T: Send + 'static>(
        self: &Arc<Self>,
        token: &Pkcs11Uri,
        access: Access,
        work: impl Fn(&Session) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let silent = || {
            Problem::Final(format!("the token hasn't answered for {} seconds", TIMEOUT.as_secs()))
        };
        let take_place = |calls| (calls < MAX_CALLS).then_some(calls + 1);
        self.calls.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_place).map_err(
            |_| Problem::Final(format!("{MAX_CALLS} calls are waiting for the token already")),
        )?;
        let (module, token, (answer, answered)) =
            (self.clone(), token.clone(), mpsc::sync_channel(1));
        let spawned = std::thread::Builder::new().name("pkcs11".to_owned()).spawn(move || {
            let result = module.attempt_with_recovery(&token, access, &work);
            module.calls.fetch_sub(1, Ordering::Relaxed);
            let _ = answer.send(result);
        });
        if let Err(error) = spawned {
            self.calls.fetch_sub(1, Ordering::Relaxed);
            return Err(Problem::Final(format!("can't start a thread: {error}")));
        }
        answered.recv_timeout(TIMEOUT).map_err(|_| silent())?
    }

    fn attempt_with_recovery<T>(
        &self,
        token: &Pkcs11Uri,
        access: Access,
        work: &impl Fn(&Session) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let (deadline, mut losses) = (Instant::now() + TIMEOUT, 0);
        if self.started.read().is_none() {
            self.restart()?;
        }
        loop {
            match self.attempt(token, access, work) {
                // A smart card may have only one session.
                Err(Problem::Busy) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Err(Problem::Lost(_)) if losses == 0 => losses += 1,
                Err(Problem::Lost(_)) if losses == 1 => {
                    losses += 1;
                    self.restart()?;
                }
                result => return result,
            }
        }
    }

    fn attempt<T>(
        &self,
        token: &Pkcs11Uri,
        access: Access,
        work: &impl Fn(&Session) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let (_running, pool) = (self.started.read(), (token.clone(), access));
        let idle = self.idle.lock().get_mut(&pool).and_then(Vec::pop);
        let session = idle.map_or_else(|| self.open(token, access), Ok)?;
        let result = work(&session);
        if matches!(result, Err(Problem::Lost(_))) {
            // They are most likely lost too. Closing one may take long, so the lock is released first.
            let others = self.idle.lock().remove(&pool);
            drop(others);
        } else {
            self.idle.lock().entry(pool).or_default().push(session);
        }
        result
    }

    /// A module for a network HSM may never connect again otherwise.
    fn restart(&self) -> Result<(), Problem> {
        let is_recent =
            |started: &Option<Instant>| started.is_some_and(|at| at.elapsed() < RESTART_INTERVAL);
        if is_recent(&self.started.read()) {
            return Ok(());
        }
        let Some(mut started) =
            self.started.try_write_for(RESTART_INTERVAL).filter(|started| !is_recent(started))
        else {
            return Ok(());
        };
        // Now, since their handles may be given out again.
        self.idle.lock().clear();
        if started.take().is_some() {
            let _ = self.library.clone().finalize();
        }
        match self.library.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
            Ok(()) | Err(CallError::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {
                *started = Some(Instant::now());
                Ok(())
            }
            Err(error) => Err(Problem::Final(format!(
                "the module didn't start ({}); check its own settings",
                Problem::from(error)
            ))),
        }
    }

    fn open(&self, token: &Pkcs11Uri, access: Access) -> Result<Session, Problem> {
        let (slot, info) = self.find(token)?;
        let session = match access {
            Access::Read => self.library.open_ro_session(slot)?,
            Access::Write => self.library.open_rw_session(slot)?,
        };
        let mut logins = self.logins.lock();
        let is_public = matches!(
            session.get_session_info()?.session_state(),
            SessionState::RoPublic | SessionState::RwPublic
        );
        if is_public && (info.login_required() || token.pin_file().is_some()) {
            logins.log_in(&session, token, &info)?;
        }
        Ok(session)
    }

    fn find(&self, uri: &Pkcs11Uri) -> Result<(Slot, TokenInfo), Problem> {
        let slots = self.library.get_slots_with_token()?.into_iter();
        let mut tokens: Vec<_> = slots
            .filter_map(|slot| Some((slot, self.library.get_token_info(slot).ok()?)))
            .filter(|(_, info)| info.token_initialized())
            .collect();
        let labels =
            Vec::from_iter(tokens.iter().map(|(_, info)| format!("{:?}", info.label()))).join(", ");
        tokens.retain(|(slot, info)| {
            let facts = [
                ("token", info.label()),
                ("manufacturer", info.manufacturer_id()),
                ("model", info.model()),
                ("serial", info.serial_number()),
                ("slot-id", &slot.id().to_string()),
            ];
            facts
                .iter()
                .all(|(name, fact)| uri.get(name).is_none_or(|wanted| wanted == fact.as_bytes()))
        });
        match tokens.len() {
            0 if labels.is_empty() => Err(Problem::Lost(
                "the module has no token; check that it is connected and initialised".to_owned(),
            )),
            0 => Err(Problem::Lost(format!("the module has no such token, only {labels}"))),
            1 => Ok(tokens.remove(0)),
            // A PIN for one would be a wrong try at another.
            _ => Err(Problem::Final(format!(
                "several tokens match; add `token=` or `serial=` for one of {labels}"
            ))),
        }
    }
}

impl Logins {
    fn log_in(
        &mut self,
        session: &Session,
        token: &Pkcs11Uri,
        info: &TokenInfo,
    ) -> Result<(), Problem> {
        let pin = match token.pin_file() {
            Some(file) => first_line(file).map_err(Problem::Final)?,
            None if info.protected_authentication_path() => {
                return Ok(session.login(UserType::User, None)?);
            }
            None => self.typed.get(token).cloned().ok_or(Problem::NeedsPin)?,
        };
        let facts = Passphrase::new([info.serial_number(), info.label(), &pin].join("\0"));
        let tried = digest(&SHA256, facts.as_bytes()).as_ref().to_vec();
        let wrong = || {
            Problem::Final(
                "the token refused the PIN, so it won't be tried again; correct it".to_owned(),
            )
        };
        if self.refused.contains(&tried) {
            return Err(wrong());
        } else if info.user_pin_locked() || info.user_pin_final_try() {
            let why = "the token's PIN is locked, or would be after one wrong try; log in with its own tools first";
            return Err(Problem::Final(why.to_owned()));
        }
        match session.login(UserType::User, Some(&AuthPin::from(pin.as_str()))) {
            Ok(()) | Err(CallError::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => Ok(()),
            Err(CallError::Pkcs11(
                RvError::PinIncorrect
                | RvError::PinInvalid
                | RvError::PinLenRange
                | RvError::PinLocked,
                _,
            )) => {
                self.refused.insert(tried);
                Err(wrong())
            }
            Err(other) => Err(other.into()),
        }
    }
}

impl From<CallError> for Problem {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Pkcs11(RvError::SessionCount, _) => Self::Busy,
            CallError::Pkcs11(RvError::MechanismInvalid | RvError::CurveNotSupported, _) => {
                Self::Final("the token doesn't support this algorithm; `qshield scan files --pkcs11` lists those that it does".to_owned())
            }
            // The library's own text for a code runs to a paragraph.
            CallError::Pkcs11(code, function) => Self::Lost(format!("C_{function:?} failed with {code:?}")),
            other => Self::Final(other.to_string()),
        }
    }
}
