//! Talking to the CA about one name.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use instant_acme::{
    Account, AuthorizationStatus, CertificateIdentifier, ChallengeType, Error, ExternalAccountKey,
    Identifier, NewAccount, NewOrder, Order, OrderStatus, RetryPolicy,
};
use qshield_base::files;
use qshield_base::text::sanitize;
use qshield_crypto::SigningKey;
use qshield_pki::{Certificate, CertifiedKey, Request, SubjectName, Usage};
use tokio::sync::Mutex;
use tracing::info;

use super::ManagedName;
use super::store::{Published, Store};
use super::transport::Transport;
use crate::protocol::{ChallengeKind, renewal_id};

const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_mins(2));

/// So that names that start together make one account.
static ACCOUNTS: Mutex<()> = Mutex::const_new(());

/// A failure that asking again at once wouldn't cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Refused(String);

pub(super) struct Session<'a> {
    managed: &'a ManagedName,
    account: Account,
}

impl<'a> Session<'a> {
    pub(super) async fn open(managed: &'a ManagedName, transport: Transport) -> Result<Self> {
        let (store, settings) = (&managed.store, &managed.settings);
        let builder = Account::builder_with_http(Box::new(transport));
        let creating = ACCOUNTS.lock().await;
        if let Some(stored) = store.blocking(Store::account).await?? {
            drop(creating);
            return Ok(Self {
                managed,
                account: builder.from_credentials(stored).await.map_err(explain)?,
            });
        }
        let contact = settings.email.as_ref().map(|address| format!("mailto:{address}"));
        let contact = Vec::from_iter(contact.as_deref());
        let new = NewAccount {
            contact: &contact,
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let binding =
            settings.binding.as_ref().map(|it| ExternalAccountKey::new(it.id.clone(), &it.key));
        let created = builder.create(&new, settings.directory.to_string(), binding.as_ref()).await;
        let (account, credentials) = created.map_err(explain)?;
        store.blocking(move |store| store.keep_account(&credentials)).await??;
        Ok(Self { managed, account })
    }

    /// The window that the CA suggests for renewal, and how long until it should be asked again.
    pub(super) async fn suggestion(
        &self,
        leaf: &Certificate,
    ) -> Result<Option<(Range<SystemTime>, Duration)>> {
        let Some(id) = identifier(leaf) else { return Ok(None) };
        match self.account.renewal_info(&id).await {
            Ok((info, wait)) => {
                if let Some(url) = &info.explanation_url {
                    info!(
                        "ACME: the CA explains when to renew {} at {}",
                        self.managed.name,
                        sanitize(url, 500)
                    );
                }

                let window = info.suggested_window;
                Ok(Some((window.start.into()..window.end.into(), wait)))
            }
            // Asking again soon would cure none of these.
            Err(Error::Unsupported(_) | Error::Json(_)) => Ok(None),
            Err(Error::Api(problem)) if matches!(problem.status, Some(400..=428 | 430..=499)) => {
                Ok(None)
            }
            Err(error) => Err(explain(error)),
        }
    }

    /// Stores a certificate for a new key, and gives when it expires.
    pub(super) async fn order(&self, replaces: Option<&Certificate>) -> Result<SystemTime> {
        let ManagedName { name, settings, store } = self.managed;
        let mut order = self.start(replaces).await?;
        let published = self.accept_challenge(&mut order).await?;
        let status = order.poll_ready(&POLLING).await;
        if !matches!(status, Ok(OrderStatus::Ready)) {
            let failed = self.failed_challenge(order.url()).await.or(status.err());
            return Err(failed.map_or_else(
                || Refused("the CA failed the order".into()).into(),
                |why| self.explain_validation(why),
            ));
        }
        drop(published);

        let (algorithm, names) = (settings.algorithm, [name.clone()]);
        let (key, request) = tokio::task::spawn_blocking(move || -> Result<_> {
            let key = SigningKey::generate_for(algorithm)?;
            let request = Request::sign(&key.clone().into(), &names)?;
            Ok((key, Request::parse(request.as_bytes()).map_err(anyhow::Error::msg)?))
        })
        .await??;
        order.finalize_csr(request.der()).await.map_err(explain)?;
        let chain = order.poll_certificate(&POLLING).await.map_err(explain)?;
        let name = name.clone();
        // Ordering again at once would use up the CA's limits, on a full disk too.
        let kept = store.blocking(move |store| keep(store, &name, key, &chain)).await?;
        Ok(kept.map_err(|why| {
            Refused(format!("can't use the certificate that the CA sent: {why:#}"))
        })?)
    }

    async fn start(&self, replaces: Option<&Certificate>) -> Result<Order> {
        let names = [match &self.managed.name {
            SubjectName::Ip(ip) => Identifier::Ip(*ip),
            name => Identifier::Dns(name.to_string()),
        }];
        if let Some(id) = replaces.and_then(identifier) {
            // It may be another account's, or replaced already.
            match self.account.new_order(&NewOrder::new(&names).replaces(id)).await {
                Ok(order) => return Ok(order),
                Err(error) if is(&error, "rateLimited") => return Err(explain(error)),
                Err(_) => {}
            }
        }
        match self.account.new_order(&NewOrder::new(&names)).await {
            Err(error) if is(&error, "accountDoesNotExist") => {
                let (_changing, url) = (ACCOUNTS.lock().await, self.account.id().to_owned());
                self.managed.store.blocking(move |store| store.retire_account(&url)).await??;
                anyhow::bail!(
                    "the CA no longer knows our account, so the next attempt makes another"
                )
            }
            other => other.map_err(explain),
        }
    }

    /// Gives nothing if the CA needs no validation, or remembers an earlier one.
    async fn accept_challenge(&self, order: &mut Order) -> Result<Option<Published>> {
        if order.state().status != OrderStatus::Pending {
            return Ok(None);
        }
        let mut all = order.authorizations();
        let mut authorization =
            all.next().await.context("the order has no authorization")?.map_err(explain)?;
        if authorization.status != AuthorizationStatus::Pending {
            return Ok(None);
        }
        let kind = self.managed.settings.challenge;
        let (wanted, other_way) = match kind {
            ChallengeKind::TlsAlpn => (ChallengeType::TlsAlpn01, "give `acme_http` to use http-01"),
            ChallengeKind::Http => {
                (ChallengeType::Http01, "leave `acme_http` out to use tls-alpn-01")
            }
        };
        let absent = || Refused(format!("the CA doesn't offer {kind}; {other_way}"));
        let mut challenge = authorization.challenge(wanted).ok_or_else(absent)?;
        let answer = challenge.key_authorization().as_str().to_owned();
        let published = self.managed.store.blocking(move |store| store.publish(&answer)).await??;
        challenge.set_ready().await.map_err(|why| self.explain_validation(why))?;
        Ok(Some(published))
    }

    /// An order needn't say why it failed, and its challenge does.
    async fn failed_challenge(&self, order_url: &str) -> Option<Error> {
        let mut order = self.account.order(order_url.to_owned()).await.ok()?;
        let mut all = order.authorizations();
        let authorization = all.next().await?.ok()?;
        authorization.challenges.iter().find_map(|one| one.error.clone()).map(Error::Api)
    }

    fn explain_validation(&self, error: Error) -> anyhow::Error {
        let (name, kind) = (&self.managed.name, self.managed.settings.challenge);
        let (port, listener) = match kind {
            ChallengeKind::TlsAlpn => (443, "this listener"),
            ChallengeKind::Http => (80, "`acme_http`"),
        };
        let is_timeout = matches!(error, Error::Timeout(_));
        match explain(error) {
            why if why.is::<Refused>() || is_timeout => Refused(format!(
                "{kind} failed: {why}; check that port {port} of {name} reaches {listener}"
            ))
            .into(),
            why => why,
        }
    }
}

/// Replaces the last good certificate only with one that could serve in its place.
fn keep(store: &Store, name: &SubjectName, key: SigningKey, chain: &str) -> Result<SystemTime> {
    let path = store.certificate_path();
    let certificates = Certificate::parse_all(chain.as_bytes()).map_err(anyhow::Error::msg)?;

    let chain = CertifiedKey::pair(certificates, &path, key, &path)?;
    chain.check_usage(Usage::Server)?;
    ensure!(chain.leaf().subject_names().contains(name), "it isn't for {name}");
    ensure!(chain.not_after() > SystemTime::now(), "it has expired; check the clock");
    files::replace_secret(&path, chain.to_pem()?.as_bytes())?;
    Ok(chain.not_after())
}

fn identifier(leaf: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let [authority_key_identifier, serial] = renewal_id(leaf)?.map(Into::into);
    Some(CertificateIdentifier { authority_key_identifier, serial })
}

fn kind_of(problem: &instant_acme::Problem) -> &str {
    problem.r#type.as_deref().and_then(|urn| urn.rsplit(':').next()).unwrap_or("an error")
}

fn is(error: &Error, kind: &str) -> bool {
    matches!(error, Error::Api(problem) if kind_of(problem) == kind)
}

fn explain(error: Error) -> anyhow::Error {
    let Error::Api(problem) = &error else { return anyhow::anyhow!("{error}") };
    let kind = kind_of(problem);
    let parts = problem.subproblems.iter().map(|one| &one.detail);
    let details = Vec::from_iter([&problem.detail].into_iter().chain(parts).flatten().cloned());
    let next_step = match kind {
        "externalAccountRequired" => "; give `acme_eab_kid` and `acme_eab_key_file`",
        "badCSR" | "badPublicKey" => "; choose another `acme_algorithm`",
        _ => "",
    };
    let message = format!("the CA said {kind}: {}{next_step}", details.join("; "));
    match kind {
        "badNonce" | "serverInternal" => anyhow::Error::msg(message),
        _ => Refused(message).into(),
    }
}
