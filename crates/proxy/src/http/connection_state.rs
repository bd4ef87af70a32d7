//! What the requests on one connection share, and how each is admitted.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Instant, SystemTime};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use hyper::header::HeaderValue;
use qshield_tls::{Established, Session, Transcript};
use tokio::sync::watch;

use super::caller::{self, Caller};
use super::config_snapshot::{Site, View};
use super::exchange::{Asked, Exchange};
use super::login::Logins;
use super::refusal::{Refusal, header_text};
use crate::config::http_path;
use crate::lock;
use crate::server::gateway::{Current, Shared};
use crate::state::service::Violation;

pub(crate) struct Visit {
    /// A sender can look without being counted as a connection.
    current: watch::Sender<Current>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) forwarded_for: Option<HeaderValue>,
    transcript: Transcript,
    pub(crate) logins: Mutex<Logins>,
    /// The connection is no more use, and should close once its requests are answered.
    pub(crate) is_spent: AtomicBool,
    state: Mutex<State>,
}

struct State {
    view: Arc<View>,
    /// The last token that opened under `view`. A client sends the same one again and again.
    token: Option<(HeaderValue, Arc<Caller>)>,
    /// The requests that are with the backend.
    open: Vec<Weak<Exchange>>,
    last_ended: Instant,
}

impl Visit {
    /// `first` is the settings that the handshake ran under.
    pub(crate) fn new(
        client: &dyn Established,
        peer: Option<SocketAddr>,
        logins: Logins,
        first: Current,
        current: watch::Sender<Current>,
        shared: Arc<Shared>,
    ) -> Arc<Self> {
        let admitted = client.session().peer.as_deref().cloned();
        let standing = first.service.route_of(Some(client)).map(|route| (route, admitted));
        let view = View::new(standing, &first);
        Arc::new(Self {
            current,
            shared,
            peer,
            forwarded_for: peer.map(|peer| header_text(&peer.ip().to_string())),
            transcript: Transcript::of(client),
            logins: Mutex::new(logins),
            is_spent: AtomicBool::new(false),
            state: Mutex::new(State {
                view,
                token: None,
                open: Vec::new(),
                last_ended: Instant::now(),
            }),
        })
    }

    pub(crate) fn session(&self) -> &Session {
        self.transcript.session()
    }

    /// The connection under the settings of this moment, so that no request slips in after a reload.
    pub(crate) fn view(&self) -> Arc<View> {
        let mut state = lock(&self.state);
        if !Arc::ptr_eq(&state.view.service, &self.current.borrow().service) {
            let current = self.current.borrow().clone();
            state.view = state.view.renewed(&self.transcript, &current);
            state.token = None;
        }
        state.view.clone()
    }

    /// Decides on a request, and counts it as open if it may go to the backend.
    pub(crate) fn admit(&self, exchange: &Arc<Exchange>, site: Site<'_>) -> Result<(), Refusal> {
        let (asked, at) = (&exchange.asked, exchange.time);
        self.is_spent.fetch_or(site.is_outdated, Ordering::Relaxed);
        let path = http_path::segments(asked.uri.path()).map_err(Refusal::bad_request)?;
        let caller = self.identify(asked, &exchange.view, site)?;
        let is_legacy = exchange.identify(caller.clone());
        if let Some(caller) = &caller {
            self.check(caller, site, at, at)?;
        }
        let is_named = caller::authorize(
            &site.http.rules,
            caller.as_deref(),
            is_legacy,
            &asked.method,
            &path,
        )?;
        exchange.admit(site.take_quota(caller.as_deref(), exchange.started)?, is_named);
        lock(&self.state).open.push(Arc::downgrade(exchange));
        Ok(())
    }

    /// A client whose own certificate has run out may have a new one for its next connection.
    pub(crate) fn check(
        &self,
        caller: &Caller,
        site: Site<'_>,
        at: SystemTime,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        // Its chain is why it drains, or else is good. A revoked one isn't spared.
        if site.is_outdated && !caller.has_token() && at <= caller.peer.lineage.not_after {
            return Ok(());
        }
        caller.check(site.server, at, now).inspect_err(|_| {
            self.is_spent.fetch_or(!caller.has_token(), Ordering::Relaxed);
        })
    }

    /// Judges the connection and each open request again. Gives the most urgent violation.
    pub(crate) fn recheck(&self) -> Result<(), Violation> {
        let view = self.view();
        let open = self.open_requests();
        let of_requests =
            open.iter().filter_map(|exchange| self.recheck_request(exchange, &view).err());
        let all = view.site().err().into_iter().chain(view.outdated.clone()).chain(of_requests);
        all.min_by_key(|violation| violation.drain).map_or(Ok(()), Err)
    }

    /// Whether new settings would have admitted a request at its start.
    pub(crate) fn recheck_request(
        &self,
        exchange: &Exchange,
        view: &Arc<View>,
    ) -> Result<(), Violation> {
        let site = view.site()?;
        let asked = &exchange.asked;
        let admitted = || {
            let caller = self.identify(asked, view, site)?;
            if let Some(caller) = &caller {
                caller.check(site.server, exchange.time, SystemTime::now())?;
            }
            site.check_host(asked)?;
            let path = http_path::segments(asked.uri.path()).map_err(Refusal::bad_request)?;
            let is_named = caller::authorize(
                &site.http.rules,
                caller.as_deref(),
                exchange.is_downgrade(),
                &asked.method,
                &path,
            )?;
            let lost_its_name = exchange.is_named() && !is_named;
            if lost_its_name {
                Err(Refusal::forbidden("it would now be anonymous"))
            } else {
                Ok(())
            }
        };
        admitted().map_err(|refusal| Violation::new(refusal.ending, site.server.policy()))?;
        let Some(link) = exchange.link() else { return Ok(()) };
        let upstream = link.transcript.as_ref().map(|transcript| transcript as &dyn Established);
        site.service.recheck_upstream(
            site.route,
            Some(&self.transcript),
            upstream,
            Some(&link.name),
        )
    }

    pub(crate) fn open_requests(&self) -> Vec<Arc<Exchange>> {
        lock(&self.state).open.iter().filter_map(Weak::upgrade).collect()
    }

    /// When the last request ended, unless one is open.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        let state = lock(&self.state);
        state.open.is_empty().then_some(state.last_ended)
    }

    pub(crate) fn request_ended(&self, now: Instant) {
        let mut state = lock(&self.state);
        state.open.retain(|exchange| exchange.strong_count() > 0);
        state.last_ended = now;
    }

    /// A token speaks for the request, whatever certificate the connection has.
    fn identify(
        &self,
        asked: &Asked,
        view: &Arc<View>,
        site: Site<'_>,
    ) -> Result<Option<Arc<Caller>>, Refusal> {
        let Some(token) = &asked.token else { return Ok(site.certified.cloned()) };
        let mut state = lock(&self.state);
        let is_current = Arc::ptr_eq(&state.view, view);
        if let Some((known, caller)) = state.token.as_ref().filter(|_| is_current)
            && verify_slices_are_equal(known.as_bytes(), token.as_bytes()).is_ok()
        {
            return Ok(Some(caller.clone()));
        }
        let caller = Caller::from_token(token, site.http.mint.as_ref())?;
        if is_current {
            // A copy, since the original would pin the whole buffer that it was read into.
            state.token =
                HeaderValue::from_bytes(token.as_bytes()).ok().map(|copy| (copy, caller.clone()));
        }
        Ok(Some(caller))
    }
}
