//! Turns settings into services by reading every file that they name.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_acme::client::ManagedName;
use qshield_net::address::UpstreamAddress;
use qshield_pki::LocalCa;

use super::deadline::Deadline;
use super::endpoints::NodeDescription;
use super::file_cache::{FileCache, Loader, Shared};
use super::fleet_config::FleetConfig;
use super::window_advice;
use crate::auth::token::TokenIssuer;
use crate::config::http::{HTTP1, HTTP2, PathRoute, Tokens};
use crate::config::settings::{self, Forward, Listener, Mode, Protocol, Revocation, Settings};
use crate::config::{acme, warnings};
use crate::intercept::ruleset::Ruleset;
use crate::state::readiness::CrlLapse;
use crate::state::service::{HttpRoute, InFleet, PathUpstreams, Redirect, Route, Service};
use crate::upstream::Upstreams;
use crate::upstream::mesh::MeshUpstreams;
use crate::upstream::target::Clients;

/// Everything that a gateway needs in order to switch to new settings, bar the sockets.
pub(crate) struct Prepared {
    pub(crate) settings: Settings,
    pub(crate) cache: FileCache,
    pub(crate) fleet: Option<FleetConfig>,
    pub(crate) description: NodeDescription,
    pub(crate) ruleset: Option<Ruleset>,
    pub(crate) services: Vec<Arc<Service>>,
    pub(crate) acme: Arc<[ManagedName]>,
    pub(crate) warnings: Vec<String>,
    /// When to prepare again: to renew from the local CA, or since a chain or a CRL has run out.
    pub(crate) renew_at: Deadline,
}

impl Loader<'_> {
    pub(crate) fn prepare(&mut self, settings: Settings) -> Result<Prepared> {
        let ordered = self.fleet.as_ref().map(|fleet| fleet.orders.clone()).unwrap_or_default();
        let ruleset = settings.intercept.as_ref().map(|own| own.ruleset(&ordered));
        let enforcement = ruleset.as_ref().map(Ruleset::enforcement).unwrap_or_default();
        if !ordered.is_empty() && enforcement.permission.is_none() {
            self.warnings.push("the control plane's flows for this node aren't protected, since it has no `orders = true` in [intercept]".to_owned());
        }
        let mut listeners =
            [settings.listeners.clone(), acme::challenge_listeners(&settings.listeners)].concat();
        let acme = self.managed_names(&listeners)?;
        if let Some((intercept, ruleset)) = settings.intercept.as_ref().zip(ruleset.as_ref()) {
            listeners.extend(intercept.listeners(ruleset));
            self.warnings.extend(ruleset.warnings());
        }

        let mut services = self.services(&listeners, &acme)?;
        if self.read.crls.disagree(self.now) {
            services = self.services(&listeners, &acme)?;
        }
        let endpoints = if self.fleet.is_some() { self.endpoints(&listeners)? } else { Vec::new() };
        let description = NodeDescription { endpoints, enforcement };
        let fleet = self.fleet.take().map(|fleet| FleetConfig { at_once: false, ..fleet });
        let mut warnings = std::mem::take(&mut self.warnings);
        warnings.extend(warnings::about_settings(&settings));
        warnings.extend(window_advice::warnings(settings.process.initial_window, &services));
        warnings.sort();
        warnings.dedup();

        let (now, cache) = (self.now, std::mem::take(&mut self.read));
        let renewal = services
            .iter()
            .any(|service| service.local_root.is_some())
            .then(|| LocalCa::renewal_time(now));
        let due_at = renewal.into_iter().chain(cache.next_expiry(now)).min();
        let renew_at = Deadline { set_at: now, due_at };
        Ok(Prepared {
            settings,
            cache,
            fleet,
            description,
            ruleset,
            services,
            acme,
            warnings,
            renew_at,
        })
    }

    fn services(
        &mut self,
        listeners: &[Listener],
        acme: &Arc<[ManagedName]>,
    ) -> Result<Vec<Arc<Service>>> {
        self.shared = Shared::default();
        let mut services = Vec::new();
        let acme_routes = listeners.iter().flat_map(Listener::acme_routes);
        let for_http01: HashSet<_> =
            acme_routes.filter_map(|route| route.tls.acme.http.as_ref()).collect();
        for listener in listeners {
            let mut service = self.service(listener, services.last())?;
            let is_cleartext = matches!(listener.mode, Mode::Redirect { .. } | Mode::AcmeHttp);
            if listener.acme_routes().next().is_some()
                || (is_cleartext && for_http01.contains(&listener.listen))
            {
                service.acme = acme.clone();
            }
            services.push(Arc::new(service));
        }
        Ok(services)
    }

    fn service(&mut self, listener: &Listener, previous: Option<&Arc<Service>>) -> Result<Service> {
        let (mut local_root, mut redirect) = (None, None);
        let routes = match &listener.mode {
            Mode::Serve(routes) => routes
                .iter()
                .map(|route| {
                    let server = self.server(route, listener)?;
                    if route.tls.names_no_certificate() && self.fleet.is_none() {
                        local_root = local_root
                            .or(server.credentials().next().map(|first| first.key().algorithm()));
                    }
                    let upstreams = self.upstreams(&route.forward, listener)?;
                    let http = (listener.protocol == Protocol::Http)
                        .then(|| self.http(route, listener))
                        .transpose()?;
                    let link = self.link_server(route, &server)?;
                    Ok(Route {
                        sni: route.sni.clone(),
                        server: Some(server),
                        link,
                        upstreams,
                        http,
                        crl_lapse: self.crl_lapse(&route.tls.revocation, route.forwards()),
                    })
                })
                .collect::<Result<_>>()?,
            Mode::Connect { forward, .. } => vec![self.cleartext_route(forward, listener)?],
            Mode::AcmeHttp => vec![self.cleartext_route(&Forward::default(), listener)?],
            Mode::Redirect { port } => {
                let to = previous.context("a redirect needs a listener to lead to")?.clone();
                redirect = Some(Redirect { to, port: *port });
                vec![self.cleartext_route(&Forward::default(), listener)?]
            }
        };
        let Listener { label, listen, intercepts, protocol, accept_proxy, limits, .. } =
            listener.clone();
        let fleet = self
            .fleet
            .as_ref()
            .map(|fleet| InFleet::new(fleet.usage.clone(), self.read.generation, listener));
        Ok(Service {
            label,
            listen,
            intercepts,
            protocol,
            accept_proxy,
            limits,
            routes,
            local_root,
            fleet,
            redirect,
            is_for_acme_alone: matches!(listener.mode, Mode::AcmeHttp),
            acme: Arc::default(),
            upstream_index: Default::default(),
        })
    }

    fn cleartext_route(&mut self, forward: &Forward, listener: &Listener) -> Result<Route> {
        let upstreams = self.upstreams(forward, listener)?;
        let crl_lapse = self.crl_lapse(&Revocation::default(), [forward]);
        Ok(Route { sni: Vec::new(), server: None, link: None, upstreams, http: None, crl_lapse })
    }

    fn http(&mut self, route: &settings::Route, listener: &Listener) -> Result<HttpRoute> {
        let http = &route.http;
        let token_issuer = http.tokens.clone().map(|Tokens { keys, audience, lifetime }| {
            self.token_keys(&keys).map(|keys| TokenIssuer { keys, audience, lifetime })
        });
        let paths = http.paths.iter().cloned().map(|PathRoute { prefix, forward, forwarding }| {
            Ok(PathUpstreams { prefix, upstreams: self.upstreams(&forward, listener)?, forwarding })
        });
        Ok(HttpRoute {
            paths: paths.collect::<Result<_>>()?,
            rules: http.rules.clone(),
            quotas: http.quotas.clone(),
            rate_limiter: self.rate_limiter(format!(
                "{} {:?} {:?}",
                listener.listen,
                listener.label,
                route.sni.first()
            )),
            token_issuer: token_issuer.transpose()?,
            trusted_proxies: http.trusted_proxy.clone(),
            forwarding: http.forwarding.clone(),
        })
    }

    fn upstreams(&mut self, forward: &Forward, listener: &Listener) -> Result<Upstreams> {
        let usual = self.clients(forward, listener, HTTP1)?;
        let is_http = listener.protocol == Protocol::Http;
        let mut http2 =
            if is_http { self.clients(forward, listener, HTTP2)? } else { Vec::new() }.into_iter();
        let clients =
            usual.into_iter().map(|one| Clients { usual: Some(one), http2: http2.next() });
        let mut upstreams = Upstreams::new(
            forward,
            listener.intercepts,
            clients.collect(),
            self.qkd(&forward.links)?,
        );
        if let Some(role) = listener.mesh.clone() {
            // Each endpoint gets a copy with its own name, and no server has this one.
            let to = vec![UpstreamAddress::Ip((Ipv4Addr::UNSPECIFIED, 0).into())];
            let client = self.clients(&Forward { to, ..forward.clone() }, listener, HTTP1)?.pop();
            upstreams.mesh = Some(MeshUpstreams::new(role, client));
        }
        Ok(upstreams)
    }

    fn crl_lapse<'a>(
        &self,
        of_clients: &'a Revocation,
        forwards: impl IntoIterator<Item = &'a Forward>,
    ) -> Option<CrlLapse> {
        let upstreams = forwards.into_iter().flat_map(|forward| &forward.tls);
        let both = upstreams.map(|tls| &tls.revocation).chain([of_clients]);
        both.filter_map(|settings| self.read.crls.first_lapse(settings)).min()
    }
}
