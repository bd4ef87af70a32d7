//! Reaching the service behind a route, with failover.

pub(crate) mod http_pool;
pub(crate) mod link_pool;
pub(crate) mod qkd;
pub(crate) mod target;
pub(crate) mod upstream_io;

use std::sync::Arc;

use qshield_pki::CertifiedKey;
use qshield_tls::{Client, Policy, ServerName, TlsStream};
use tokio::time::Instant;

use crate::config::intercept::Intercepted;
use crate::config::settings::{ClientTls, Forward, Limits, Protocol};
use crate::io::proxy_protocol::{self, Endpoints};
use crate::io::socket::{Socket, Stream};
use crate::telemetry::metrics::ListenerMetrics;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::telemetry::usage::ListenerUsage;
use crate::tracker::Tracker;
use link_pool::LinkPools;
use link_pool::unlisted;
use qkd::Qkd;
use target::{DialOptions, Target};

pub(crate) struct Upstreams {
    targets: Vec<Target>,
    /// The name that the operator expects of them all, if not each one's own.
    server_name: Option<ServerName<'static>>,
    pub(crate) send_proxy: bool,
    /// On a node of a fleet, whether they are nodes too.
    names_no_ca: bool,
    pub(crate) is_linked: bool,
    qkd: Option<Arc<Qkd>>,
}

/// A route's settings for the links that it dials.
#[derive(Clone, Copy)]
pub(crate) struct LinkClient<'a> {
    pub(crate) client: &'a Client,
    pub(crate) qkd: Option<&'a Arc<Qkd>>,
}

/// The listener that a dial is for.
#[derive(Clone, Copy)]
pub(crate) struct DialContext<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) protocol: Protocol,
    pub(crate) metrics: &'a Arc<ListenerMetrics>,
    /// On a node of a fleet, its usage counters and its dials under way.
    pub(crate) fleet: Option<(&'a ListenerUsage, &'a Tracker)>,
}

#[derive(Clone, Copy)]
pub(crate) enum DialMode<'a> {
    /// A connection of its own, with these bytes first on the wire.
    Direct(&'a [u8]),
    /// A stream on a link that complies with the settings of `since`. The endpoints go with it in
    /// place of a PROXY header.
    Linked { pools: &'a LinkPools, since: Instant, endpoints: Option<Endpoints> },
}

impl Upstreams {
    /// `clients` has one for each address, or is empty for cleartext.
    pub(crate) fn new(
        forward: &Forward,
        intercepts: Option<Intercepted>,
        clients: Vec<Client>,
        qkd: Option<Arc<Qkd>>,
    ) -> Self {
        let mut clients = clients.into_iter();
        let target = |address| Target::new(address, intercepts, clients.next());
        Self {
            targets: forward.to.iter().map(target).collect(),
            server_name: forward.tls.as_ref().and_then(|tls| tls.server_name.clone()),
            send_proxy: forward.send_proxy,
            names_no_ca: forward.tls.as_ref().is_some_and(ClientTls::names_no_ca),
            is_linked: forward.links.is_on,
            qkd,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub(crate) fn targets(&self) -> &[Target] {
        &self.targets
    }

    pub(crate) fn lists(&self, name: &str) -> bool {
        self.targets.iter().any(|target| *target.name == *name)
    }

    /// Those that are reached over links.
    pub(crate) fn linked(&self) -> impl Iterator<Item = &Arc<str>> {
        self.targets.iter().filter(|_| self.is_linked).map(|target| &target.name)
    }

    pub(crate) fn link_client(&self) -> Option<LinkClient<'_>> {
        let client = self.any_client().filter(|_| self.is_linked)?;
        Some(LinkClient { client, qkd: self.qkd.as_ref() })
    }

    /// A new link's first session, and the name that it was dialled as.
    pub(crate) async fn dial_link(
        &self,
        upstream: &str,
        DialContext { limits, metrics, .. }: DialContext<'_>,
    ) -> Result<(TlsStream<Socket>, ServerName<'static>), CloseReason> {
        let target = self.targets.iter().find(|one| self.is_linked && *one.name == *upstream);
        let Some(target @ Target { client: Some(client), .. }) = target else {
            return Err(unlisted());
        };
        // Each stream brings its own addresses.
        let header = if self.send_proxy { proxy_protocol::header(None, None)? } else { Vec::new() };

        let options = DialOptions { limits, header: &header, protocol: Protocol::Tcp, metrics };
        let first = target.connect_tls(client, &options).await?;
        Ok((*first, client.server_name().clone()))
    }

    pub(crate) async fn connect(
        &self,
        context: DialContext<'_>,
    ) -> Result<(Stream, Arc<str>), CloseReason> {
        self.reach(&self.targets, DialMode::Direct(&[]), context).await
    }

    /// Tries each of `targets`, which are among its own, in order; those that failed lately last.
    pub(crate) async fn reach(
        &self,
        targets: &[Target],
        mode: DialMode<'_>,
        DialContext { limits, protocol, metrics, fleet }: DialContext<'_>,
    ) -> Result<(Stream, Arc<str>), CloseReason> {
        let fleet = fleet.filter(|_| self.any_client().is_some());
        let _dialling = fleet.map(|(_, dials)| dials.track());
        let (healthy, suspect): (Vec<_>, Vec<_>) = targets.iter().partition(|one| one.is_healthy());
        let mut last = Outcome::DialFailed;
        let mut reasons = Vec::new();
        for target in healthy.into_iter().chain(suspect) {
            let reached = match mode {
                DialMode::Direct(header) => {
                    target.connect(&DialOptions { limits, header, protocol, metrics }).await
                }
                DialMode::Linked { pools, since, endpoints } => {
                    pools.open(&target.name, limits, since, endpoints).await
                }
            };
            if let Some((usage, _)) = fleet {
                usage.dialled(
                    &target.name,
                    self.names_no_ca,
                    reached.as_ref().map(Stream::session),
                );
            }
            match reached {
                Ok(stream) => {
                    target.set_failed(false);
                    return Ok((stream, target.name.clone()));
                }
                Err(CloseReason { outcome, reason }) => {
                    metrics.upstream_failed(&target.name, outcome);
                    if self.targets.len() > 1 && target.is_healthy() {
                        tracing::warn!(
                            "upstream {} failed, so others go first: {reason}",
                            target.name
                        );
                    }
                    target.set_failed(true);
                    // An upstream that hangs up has failed; only a client can abandon a connection.
                    last =
                        if outcome == Outcome::Abandoned { Outcome::DialFailed } else { outcome };
                    reasons.push(format!("upstream {}: {reason}", target.name));
                }
            }
        }
        Err(last.because(reasons.join("; ")))
    }

    /// The TLS settings that they share, if they take TLS, and the name that the operator expects.
    pub(crate) fn tls(&self) -> Option<(&Client, Option<&ServerName<'static>>)> {
        Some((self.any_client()?, self.server_name.as_ref()))
    }

    pub(crate) fn policy(&self) -> Option<&Arc<Policy>> {
        Some(self.any_client()?.policy())
    }

    pub(crate) fn credentials(&self) -> impl Iterator<Item = &CertifiedKey> {
        self.any_client().into_iter().flat_map(Client::credentials)
    }

    pub(crate) fn flight_len(&self) -> usize {
        self.any_client().map_or(0, Client::flight_len)
    }

    pub(crate) fn describe(&self) -> String {
        let names: Vec<&str> = self.targets.iter().map(|target| &*target.name).collect();
        match self.policy() {
            _ if names.is_empty() => "a page that shows what was negotiated".to_owned(),
            Some(policy) if self.is_linked => {
                format!("{} over a link (policy {})", names.join(", "), policy.name())
            }
            Some(policy) => format!("{} over TLS (policy {})", names.join(", "), policy.name()),
            None => names.join(", "),
        }
    }

    /// They differ only in the name that they expect.
    fn any_client(&self) -> Option<&Client> {
        self.targets.first()?.client.as_ref()
    }
}
