//! What the requests on one connection share, and how each is admitted.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use hyper::header::HeaderValue;
use parking_lot::Mutex;
use qshield_tls::Session;

use super::caller::{self, Caller};
use super::config_snapshot::{ConfigSnapshot, ResolvedRoute};
use super::login::LoginState;
use crate::http::exchange::{Exchange, RequestHead};
use crate::http::refusal::{Refusal, header_text};
use crate::io::memory::Account;
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::state::recheck::{ClientSide, UpstreamSide, Violation};
use crate::upstream::upstream_io::Downstream;

pub(crate) struct ConnectionState {
    listener: Arc<ListenerHandle>,
    pub(crate) shared: Arc<GatewayContext>,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) forwarded_for: Option<HeaderValue>,
    session: Session,
    pub(crate) login: Mutex<LoginState>,
    /// The connection is no more use, and should close once its requests are answered.
    pub(crate) should_close: AtomicBool,
    pub(crate) downstream: Arc<Downstream>,
    /// Bytes of request bodies that upstreams have taken.
    pub(crate) uploaded: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    snapshot: Arc<ConfigSnapshot>,
    /// The last token that opened under `snapshot`. A client sends the same one again and again.
    token: Option<(HeaderValue, Arc<Caller>)>,
    /// The requests that are with the backend.
    open: Vec<Weak<Exchange>>,
    last_ended: Instant,
}

impl ConnectionState {
    /// `first` is the settings that the handshake ran under.
    pub(crate) fn new(
        client: &Session,
        peer: Option<SocketAddr>,
        login: LoginState,
        first: ListenerState,
        listener: Arc<ListenerHandle>,
        shared: Arc<GatewayContext>,
        account: Arc<Account>,
    ) -> Arc<Self> {
        let admitted = client.peer.as_deref().cloned();
        let admission = first.service.route_of(Some(client)).map(|route| (route, admitted));
        let snapshot = ConfigSnapshot::new(admission, &first);
        Arc::new(Self {
            listener,
            shared,
            peer,
            forwarded_for: peer.map(|peer| header_text(&peer.ip().to_string())),
            session: client.clone(),
            login: Mutex::new(login),
            should_close: AtomicBool::new(false),
            downstream: Arc::new(Downstream { account, unsent: 0.into(), sent: 0.into() }),
            uploaded: AtomicUsize::new(0),
            state: Mutex::new(State {
                snapshot,
                token: None,
                open: Vec::new(),
                last_ended: Instant::now(),
            }),
        })
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// For a request that names none. Either one selects the route that the handshake did.
    pub(crate) fn default_host(&self) -> HeaderValue {
        header_text(self.session.server_name.as_deref().unwrap_or("127.0.0.1"))
    }

    pub(crate) fn is_handed_over(&self) -> bool {
        self.listener.state.borrow().is_handed_over
    }

    /// The connection under the settings of this moment, so that no request slips in after a reload.
    pub(crate) fn snapshot(&self) -> Arc<ConfigSnapshot> {
        let mut state = self.state.lock();
        if !Arc::ptr_eq(&state.snapshot.service, &self.listener.state.borrow().service) {
            let current = self.listener.state.borrow().clone();
            state.snapshot = state.snapshot.renewed(&self.session, &current);
            state.token = None;
        }
        state.snapshot.clone()
    }

    /// Decides on a request, and counts it as open if it may go to the backend.
    pub(crate) fn admit(
        &self,
        exchange: &Arc<Exchange>,
        resolved: ResolvedRoute<'_>,
    ) -> Result<(), Refusal> {
        let (head, at) = (&exchange.head, exchange.time);
        self.should_close.fetch_or(resolved.is_outdated, Ordering::Relaxed);
        let caller = self.identify(head, &exchange.snapshot, resolved)?;
        let is_legacy = exchange.identify(caller.clone());
        if let Some(caller) = &caller {
            self.check(caller, resolved, at, at)?;
        }
        let decision = resolved.decide(head, caller.as_deref(), is_legacy)?;
        exchange.set_path_route(decision.path_route);
        let is_named = caller::authorize(decision.verdict, caller.as_deref())?;
        let permit = resolved.take_quota(caller.as_deref(), exchange.client(), exchange.started)?;
        exchange.admit(permit, is_named);
        self.state.lock().open.push(Arc::downgrade(exchange));
        Ok(())
    }

    /// A client whose own certificate has run out may have a new one for its next connection.
    pub(crate) fn check(
        &self,
        caller: &Caller,
        resolved: ResolvedRoute<'_>,
        at: SystemTime,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        // Skip the chain check during a drain: the chain is the reason for it. Revocation still applies.
        if resolved.is_outdated && !caller.has_token() && at <= caller.peer.chain_summary.not_after
        {
            return Ok(());
        }
        caller.check(resolved.server, at, now).inspect_err(|_| {
            self.should_close.fetch_or(!caller.has_token(), Ordering::Relaxed);
        })
    }

    /// Checks the connection and each open request again. Gives the most urgent violation.
    pub(crate) fn recheck(&self) -> Result<(), Violation> {
        let snapshot = self.snapshot();
        let open = self.open_requests();
        let of_requests =
            open.iter().filter_map(|exchange| self.recheck_request(exchange, &snapshot).err());
        let all = snapshot
            .resolved()
            .err()
            .into_iter()
            .chain(snapshot.outdated.clone())
            .chain(of_requests);
        all.min_by_key(|violation| violation.drain).map_or(Ok(()), Err)
    }

    /// Whether new settings would have admitted a request at its start.
    pub(crate) fn recheck_request(
        &self,
        exchange: &Exchange,
        snapshot: &Arc<ConfigSnapshot>,
    ) -> Result<(), Violation> {
        let resolved = snapshot.resolved()?;
        let head = &exchange.head;
        let admitted = || {
            let caller = self.identify(head, snapshot, resolved)?;
            if let Some(caller) = &caller {
                caller.check(resolved.server, exchange.time, SystemTime::now())?;
            }
            resolved.check_host(head)?;
            let decision = resolved.decide(head, caller.as_deref(), exchange.is_downgrade())?;
            let is_named = caller::authorize(decision.verdict, caller.as_deref())?;
            let (upstreams, forwarding) = resolved.destination(decision.path_route);
            if exchange.is_named() && !is_named {
                Err(Refusal::forbidden("it would now be anonymous"))
            } else if !exchange.may_upgrade_by(&forwarding.allow_upgrade) {
                Err(Refusal::forbidden("its protocol is no longer in `allow_upgrade`"))
            } else {
                Ok(upstreams)
            }
        };
        let upstreams = admitted()
            .map_err(|refusal| Violation::new(refusal.ending, resolved.server.policy()))?;
        let Some(pooled) = exchange.pooled() else { return Ok(()) };
        let session = pooled.session.as_ref();
        let upstream = UpstreamSide::Request { session, name: &pooled.name, upstreams };
        resolved.service.recheck(ClientSide::Checked(&self.session), upstream).map(drop)
    }

    pub(crate) fn open_requests(&self) -> Vec<Arc<Exchange>> {
        self.state.lock().open.iter().filter_map(Weak::upgrade).collect()
    }

    /// When the last request ended, unless one is open.
    pub(crate) fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.open.is_empty().then_some(state.last_ended)
    }

    pub(crate) fn request_ended(&self, now: Instant) {
        let mut state = self.state.lock();
        state.open.retain(|exchange| exchange.strong_count() > 0);
        state.last_ended = now;
    }

    /// A token speaks for the request, whatever certificate the connection has.
    fn identify(
        &self,
        head: &RequestHead,
        snapshot: &Arc<ConfigSnapshot>,
        resolved: ResolvedRoute<'_>,
    ) -> Result<Option<Arc<Caller>>, Refusal> {
        let Some(token) = &head.token else { return Ok(resolved.certified.cloned()) };
        let mut state = self.state.lock();
        let is_current = Arc::ptr_eq(&state.snapshot, snapshot);
        if let Some((known, caller)) = state.token.as_ref().filter(|_| is_current)
            && verify_slices_are_equal(known.as_bytes(), token.as_bytes()).is_ok()
        {
            return Ok(Some(caller.clone()));
        }
        let caller = Caller::from_token(token, resolved.http.token_issuer.as_ref())?;
        if is_current {
            // A copy, since the original would pin the whole buffer that it was read into.
            state.token =
                HeaderValue::from_bytes(token.as_bytes()).ok().map(|copy| (copy, caller.clone()));
        }
        Ok(Some(caller))
    }
}
