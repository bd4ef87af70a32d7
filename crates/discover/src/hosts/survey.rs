//! Listing what a TLS server supports, by taking away each thing that it chooses.

use qshield_crypto::Algorithm;
use qshield_findings::algorithms::{self};
use qshield_findings::{NetworkFinding, Status, Support};
use tokio::time::Instant;

use super::hello::{Hello, ssl2_hello};
use super::probe::{Miss, Prober};
use super::target::Service;
use super::without_tls;
use crate::wire::chain::record_chain;
use crate::wire::names::{self, SSL3, TLS12};
use crate::wire::tls::{Choice, Said};
use crate::wire::tls_verdict::tls_finding;

/// The time that one endpoint may keep us waiting, in timeouts.
const PATIENCE: u32 = 12;
const MAX_PROBES: u32 = 400;

/// The first hello that the server took.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum FirstAnswer {
    Modern,
    Small,
    Other,
}

pub(super) struct Survey<'a> {
    prober: &'a Prober,
    service: Service,
    support: Support,
    probes: u32,
    began: Instant,
}

impl<'a> Survey<'a> {
    pub(super) fn new(prober: &'a Prober, service: Service) -> Self {
        let support = Support { complete: true, ..Support::default() };
        Self { prober, service, support, probes: 0, began: Instant::now() }
    }

    pub(super) async fn complete(mut self, first: Said, answered: FirstAnswer) -> NetworkFinding {
        let mut finding = tls_finding("tls", &Said::default(), &first);
        finding.starttls = (self.service != Service::Tls).then(|| self.service.name().to_owned());
        (finding.sni, finding.resumed) = (self.prober.sni.clone(), None);
        self.record(&first);
        if finding.starttls.is_some() {
            self.support.accepts_cleartext = self.prober.accepts_cleartext(self.service).await;
        }
        let is_legacy = first.choice.is_some_and(|choice| names::is_legacy(choice.version));
        if !is_legacy {
            self.list_tls13().await;
            self.read_chains(&mut finding).await;
        } else {
            record_chain(&mut finding, &first.chain);
        }
        if finding.starttls.is_some() {
            self.confirm_cleartext_refusal().await;
            let note = without_tls::note(self.service, self.support.accepts_cleartext);
            note.into_iter().for_each(|note| finding.note(note));
        }
        self.list_legacy().await;
        match answered {
            FirstAnswer::Modern => self.try_split(&mut finding).await,
            FirstAnswer::Small => {
                self.support.tolerates_large_hello = Some(false);
                finding.note("it, or something on the path, fails on a post-quantum hello and takes a smaller one");
            }
            FirstAnswer::Other => finding.note("it refuses the hello of today's browsers; this is what a client that offers everything gets"),
        }
        let Self { mut support, .. } = self;
        support.versions.sort_by(|one, other| other.cmp(one));
        let takes_classical = support
            .key_exchanges
            .iter()
            .any(|name| algorithms::exchange_status(name) == Status::Classical);
        support.accepts_classical =
            (takes_classical || support.complete).then_some(takes_classical);
        for name in support.key_exchanges.iter().filter(|name| algorithms::is_kyber_draft(name)) {
            finding.note(algorithms::kyber_note(name));
        }
        if !support.complete {
            finding.note("it stopped answering, so it may support more than is listed");
        }
        NetworkFinding { supported: Some(Box::new(support)), ..finding }
    }

    async fn list_tls13(&mut self) {
        let mut hello = Hello::tls13();
        while let Some(Choice { group: Some(group), .. }) = self.choice(&hello).await
            && take_away(&mut hello.groups, |code| code == group)
        {}
        let mut hello = Hello::tls13();
        take_away(&mut hello.suites, |code| self.support.ciphers.contains(&names::cipher(code)));
        while let Some(Choice { cipher: Some(cipher), .. }) = self.choice(&hello).await
            && take_away(&mut hello.suites, |code| code == cipher)
        {}
    }

    async fn list_legacy(&mut self) {
        let mut hello = Hello::legacy(TLS12);
        let mut newest = None;
        // One suite for each kind of key exchange, unless every suite is wanted.
        while let Some(Choice { version, cipher: Some(cipher), .. }) = self.choice(&hello).await {
            newest = newest.max(Some(version));
            let is_like = |code| names::exchange_of_suite(code) == names::exchange_of_suite(cipher);
            if !take_away(&mut hello.suites, |code| {
                code == cipher || (!self.prober.settings.all_ciphers && is_like(code))
            }) {
                break;
            }
        }
        let mut older = newest.unwrap_or(TLS12);
        while (SSL3 + 1..=TLS12).contains(&older) {
            let chosen = self.choice(&Hello::legacy(older - 1)).await;
            older = chosen.map_or(0, |choice| choice.version.min(older - 1));
        }
        // Servers that have dropped TLS 1.0 have long since dropped this, and some wait out a timeout on it.
        if self
            .support
            .versions
            .iter()
            .any(|version| ["TLSv1.0", "SSLv3"].contains(&version.as_str()))
            && let Ok(said) = self.prober.send(self.service, &[&ssl2_hello()]).await
        {
            self.record(&said);
        }
    }

    /// If PostgreSQL refuses the probe's user over TLS too, its refusal of cleartext shows nothing.
    async fn confirm_cleartext_refusal(&mut self) {
        if self.service == Service::Postgres && self.support.accepts_cleartext == Some(false) {
            let is_confirmed = match self.shared_group() {
                Some(group) => self.prober.postgres_asks_for_login(group).await == Some(true),
                None => false,
            };
            self.support.accepts_cleartext = is_confirmed.then_some(false);
        }
    }

    /// The first of its groups that qshield implements.
    fn shared_group(&self) -> Option<&'static Algorithm> {
        let names = self.support.key_exchanges.iter();
        names
            .filter_map(|name| algorithms::exchange_algorithm(name))
            .find(|group| group.is_implemented())
    }

    async fn read_chains(&mut self, finding: &mut NetworkFinding) {
        let Some(group) = self.shared_group() else {
            return finding
                .note("qshield speaks none of its groups, so its certificates weren't seen");
        };
        let Some(chain) = self.prober.chain(self.service, group, true).await else {
            return finding.note("it didn't show its certificates");
        };
        record_chain(finding, &chain);
        add(&mut self.support.signatures, finding.signature.clone());
        if finding.signature.as_deref().map(algorithms::signature_status)
            == Some(Status::QuantumSafe)
            && let Some(chain) = self.prober.chain(self.service, group, false).await
        {
            let mut other = NetworkFinding::default();
            record_chain(&mut other, &chain);
            if add(&mut self.support.signatures, other.signature) {
                finding.note("it shows a classical certificate to clients that take no other");
            }
        }
    }

    async fn try_split(&mut self, finding: &mut NetworkFinding) {
        self.support.tolerates_large_hello = Some(true);
        let hello = Hello::modern().encode(self.prober.sni.as_deref());
        let (first, second) = hello.split_at(hello.len() / 2);
        if !self.support.complete {
            return;
        }
        let answer = self.prober.send(self.service, &[first, second]).await;
        self.support.tolerates_split_hello = match answer {
            Err(Miss::Closed(_) | Miss::Local(_) | Miss::Unready(_)) => None,
            // It may have begun to refuse everything.
            Err(_) => self.choice(&Hello::modern()).await.map(|_| false),
            Ok(_) => Some(true),
        };
        if self.support.tolerates_split_hello == Some(false) {
            finding.note("it fails on a hello that comes in two packets, as a post-quantum one does on most paths");
        }
    }

    /// None if the server refuses. One that stalls is asked nothing more.
    async fn choice(&mut self, hello: &Hello) -> Option<Choice> {
        self.probes += 1;
        let is_late =
            self.began.elapsed() > self.prober.settings.timeout * PATIENCE + self.prober.paced();
        self.support.complete &= !is_late && self.probes <= MAX_PROBES;
        if !self.support.complete || hello.suites.is_empty() {
            return None;
        }
        match self.prober.ask(self.service, hello).await {
            Ok(said) => {
                self.record(&said);
                said.choice
            }
            Err(miss) => {
                self.support.complete = matches!(miss, Miss::Alert(_) | Miss::Other(_));
                None
            }
        }
    }

    fn record(&mut self, said: &Said) {
        let mut seen = tls_finding("tls", &Said::default(), said);
        record_chain(&mut seen, said.chain.get(..1).unwrap_or_default());
        add(&mut self.support.versions, seen.version);
        add(&mut self.support.key_exchanges, seen.key_exchange);
        add(&mut self.support.ciphers, seen.cipher);
        add(&mut self.support.signatures, seen.signature);
    }
}

/// Says whether it is new.
fn add(list: &mut Vec<String>, item: Option<String>) -> bool {
    let new = item.filter(|item| !list.contains(item));
    new.map(|item| list.push(item)).is_some()
}

/// Says whether there was any, which there isn't if a server chose what wasn't offered.
fn take_away(codes: &mut Vec<u16>, is_meant: impl Fn(u16) -> bool) -> bool {
    let before = codes.len();
    codes.retain(|code| !is_meant(*code));
    codes.len() < before
}
