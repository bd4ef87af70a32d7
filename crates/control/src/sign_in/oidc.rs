//! OpenID Connect's authorization code flow, with PKCE.
//!
//! An attempt's state, nonce and code verifier are all derived from its cookie with the fleet's key. So nothing is
//! stored for a stranger, and any replica can finish what another began.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use axum::body::Bytes;
use base64ct::{Base64UrlUnpadded, Encoding};
use hyper::Request;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use qshield_base::distinct;
use qshield_base::text::sanitize;
use qshield_base::token_bucket::TokenBucket;
use qshield_fetch::{Fetcher, Url, body_of};
use qshield_fleet::base64;
use qshield_fleet::clock::{self, MINUTE, Millis};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tracing::warn;
use url::form_urlencoded::{Serializer, byte_serialize};

use super::claims::{claim, display_name, groups, role_of};
use super::id_token::{self, Expected};
use super::{NewSession, OIDC_SESSION, exchanges};
use crate::error::{refusal, refuse};
use crate::state::{ControlPlane, OidcSettings};

pub(crate) const START: &str = "/sign-in/oidc";
pub(crate) const CALLBACK: &str = "/sign-in/callback";
pub(crate) const ATTEMPT_LIFETIME: Millis = 10 * MINUTE;
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// A failure is remembered too, since anyone can ask to sign in.
const METADATA_KEPT: Duration = Duration::from_mins(5);
const FAILURE_KEPT: Duration = Duration::from_secs(2);

type Discovered = Result<Arc<Provider>, String>;

/// With when to ask again.
static PROVIDER: Mutex<Option<(Instant, Discovered)>> = Mutex::const_new(None);
/// So that strangers can't flood the log.
static WARNINGS: LazyLock<parking_lot::Mutex<TokenBucket>> =
    LazyLock::new(|| TokenBucket::new(10, Duration::from_secs(1)).into());

struct Provider {
    fetcher: Fetcher,
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    issuer: String,
    authorization_endpoint: String,
    token_endpoint: String,
    jwks_uri: String,
    userinfo_endpoint: Option<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
    #[serde(default)]
    token_endpoint_auth_methods_supported: Vec<String>,
    #[serde(default)]
    authorization_response_iss_parameter_supported: bool,
}

/// The query that the provider sends the browser back with.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Callback {
    state: String,
    code: String,
    iss: Option<String>,
    error: Option<String>,
    error_description: String,
}

/// Without a slash at the end.
pub(crate) fn dashboard_url(plane: &ControlPlane, settings: &OidcSettings) -> String {
    let advertised = || plane.settings.advertise[0].to_string();
    let authority =
        settings.dashboard_url.as_ref().map_or_else(advertised, |url| url.authority().to_owned());
    format!("https://{}", authority.strip_suffix(":443").unwrap_or(&authority))
}

/// Gives the attempt's cookie, and where to send the browser. `next` is the page to show afterwards.
pub(crate) async fn begin(
    plane: &ControlPlane,
    settings: &OidcSettings,
    next: &str,
) -> Result<(String, String)> {
    let provider = provider(settings).await?;
    let (random, end) =
        (hex::encode(qshield_pki::random::<32>()?), clock::now() + ATTEMPT_LIFETIME);
    let attempt = format!("{random}.{end}.{}", Base64UrlUnpadded::encode_string(next.as_bytes()));
    let [state, nonce, verifier] = secrets(plane, &attempt);
    // A provider may refuse a scope that it doesn't know.
    let usual = ["email", "profile", "groups"].into_iter();
    let usual =
        usual.filter(|scope| provider.metadata.scopes_supported.iter().any(|known| known == scope));
    let scopes = distinct(
        ["openid"].into_iter().chain(usual).chain(settings.scopes.iter().map(String::as_str)),
    );
    let mut url = url::Url::parse(&provider.metadata.authorization_endpoint)
        .map_err(|why| failed(why.into()))?;
    url.query_pairs_mut().extend_pairs([
        ("response_type", "code"),
        ("client_id", &settings.client_id),
        ("redirect_uri", &(dashboard_url(plane, settings) + CALLBACK)),
        ("scope", &scopes.join(" ")),
        ("state", &state),
        ("nonce", &nonce),
        (
            "code_challenge",
            &Base64UrlUnpadded::encode_string(digest(&SHA256, verifier.as_bytes()).as_ref()),
        ),
        ("code_challenge_method", "S256"),
    ]);
    Ok((attempt, url.into()))
}

/// Also gives the `next` of [`begin`].
pub(crate) async fn finish(
    plane: &ControlPlane,
    settings: &OidcSettings,
    attempt: &str,
    callback: &Callback,
    peer: IpAddr,
) -> Result<(NewSession, String)> {
    let is_ours = plane.keys().sealed_by(&json!(["oidc state", attempt]), &callback.state)
        == Some(plane.keys().generation());
    let next = match attempt.split('.').collect::<Vec<_>>()[..] {
        [_, end, next] if is_ours && end.parse().is_ok_and(|end: Millis| clock::now() < end) => {
            String::from_utf8(Base64UrlUnpadded::decode_vec(next)?)?
        }
        _ => {
            return refuse(
                "This sign-in wasn't begun in this browser in the last ten minutes. Try again.",
            );
        }
    };
    let provider = provider(settings).await?;
    provider.metadata.check_issuer(callback).map_err(failed)?;
    if let Some(error) = &callback.error {
        let why = sanitize(format!("{error} {}", callback.error_description).trim(), 300);
        return refuse(format!("The provider refused the sign-in: {why}"));
    }
    let Ok(Some(_turn)) = timeout(TIME_LIMIT, exchanges::turn(peer)).await else {
        return refuse("Too many sign-ins are under way. Try again.");
    };
    let claims = provider.claims(plane, settings, attempt, callback).await.map_err(failed)?;
    let name = display_name(&claims);
    let Some(role) = role_of(&claims, &settings.groups_claim, &settings.roles) else {
        let (claim, count) =
            (&settings.groups_claim, groups(&claims, &settings.groups_claim).len());
        warn!(
            "{name} may not sign in: no --oidc-role names any of the {count} groups in their `{claim}` claim"
        );
        return refuse(format!(
            "{name} is in no group that may use this dashboard. Ask its administrator."
        ));
    };
    Ok((
        super::start(plane, format!("oidc ({name})"), role, String::new(), OIDC_SESSION).await?,
        next,
    ))
}

/// The state, the nonce and the code verifier.
fn secrets(plane: &ControlPlane, attempt: &str) -> [String; 3] {
    ["oidc state", "oidc nonce", "oidc verifier"]
        .map(|label| plane.keys().newest_seal(&json!([label, attempt])))
}

/// The cause may name internal hosts, so a stranger doesn't get it.
fn failed(error: Error) -> Error {
    if WARNINGS.lock().admit(Instant::now().into_std()).is_ok() {
        warn!("an OpenID Connect sign-in failed: {}", sanitize(&format!("{error:#}"), 1000));
    }
    refusal("The sign-in with the provider failed. The control plane's log says why.")
}

async fn provider(settings: &OidcSettings) -> Result<Arc<Provider>> {
    let mut known = PROVIDER.lock().await;
    let found = match known.clone() {
        Some((until, found)) if Instant::now() < until => found,
        _ => {
            let found = Provider::discover(settings)
                .await
                .map(Arc::new)
                .map_err(|error| failed(error).to_string());
            *known = Some((
                Instant::now() + if found.is_ok() { METADATA_KEPT } else { FAILURE_KEPT },
                found.clone(),
            ));
            found
        }
    };
    found.map_err(refusal)
}

impl Metadata {
    fn parse(document: &[u8], issuer: &Url) -> Result<Self> {
        let metadata: Self = serde_json::from_slice(document)?;
        ensure!(
            metadata.issuer.trim_end_matches('/') == issuer.to_string().trim_end_matches('/'),
            "the provider calls itself {}; give that as --oidc-issuer",
            metadata.issuer
        );
        // A provider behind a proxy may name its own loopback, where anyone on this host could answer.
        let required =
            [&metadata.authorization_endpoint, &metadata.token_endpoint, &metadata.jwks_uri];
        for url in required.into_iter().chain(&metadata.userinfo_endpoint) {
            ensure!(endpoint(url)?.is_https() || !issuer.is_https(), "{url} isn't HTTPS");
        }
        Ok(metadata)
    }

    /// RFC 9207. It goes for an error too.
    fn check_issuer(&self, callback: &Callback) -> Result<()> {
        match &callback.iss {
            Some(issuer) => ensure!(*issuer == self.issuer, "the answer is from another issuer"),
            None => ensure!(
                !self.authorization_response_iss_parameter_supported,
                "the answer names no issuer, though the provider says that it does"
            ),
        }
        Ok(())
    }
}

impl Provider {
    async fn discover(settings: &OidcSettings) -> Result<Self> {
        let fetcher = Fetcher::new(settings.trust.clone(), MAX_ANSWER_BYTES, TIME_LIMIT)?;
        let issuer = settings.issuer.to_string();
        let issuer = issuer.trim_end_matches('/');
        let url = endpoint(&format!("{issuer}/.well-known/openid-configuration"))?;
        let document = fetcher.get(&url).await.with_context(|| url.to_string())?;
        let metadata =
            Metadata::parse(&document, &settings.issuer).with_context(|| url.to_string())?;
        Ok(Self { fetcher, metadata })
    }

    async fn claims(
        &self,
        plane: &ControlPlane,
        settings: &OidcSettings,
        attempt: &str,
        callback: &Callback,
    ) -> Result<Value> {
        let (metadata, [_, nonce, verifier]) = (&self.metadata, secrets(plane, attempt));

        let redirect = dashboard_url(plane, settings) + CALLBACK;
        let request = self.token_request(settings, &callback.code, &redirect, &verifier)?;
        let tokens = self.call(&metadata.token_endpoint, request).await?;
        // Fetched each time, so that the provider can change its keys when it likes.
        let keys = self.call(&metadata.jwks_uri, Request::default()).await?;
        let expected = Expected {
            issuer: &metadata.issuer,
            client_id: &settings.client_id,
            nonce: &nonce,
            now: clock::now(),
        };
        let token = tokens["id_token"].as_str().context("the provider sent no ID token")?;
        let mut claims =
            id_token::verify(token, &keys, &expected).context("the ID token is refused")?;

        // Some providers keep the groups out of the ID token.
        if let (Some(url), Some(access)) =
            (&metadata.userinfo_endpoint, tokens["access_token"].as_str())
            && claim(&claims, &settings.groups_claim).is_null()
        {
            let request = Request::builder().header(AUTHORIZATION, format!("Bearer {access}"));
            let info = self.call(url, request.body(Bytes::new())?).await?;
            ensure!(info["sub"] == claims["sub"], "{url} describes another user than the ID token");
            // The ID token's word on one address says nothing of another.
            if info.get("email").is_some_and(|email| *email != claims["email"]) {
                claims["email_verified"] = Value::Null;
            }
            for (name, value) in info.as_object().into_iter().flatten() {
                claims[name] = value.clone();
            }
        }
        Ok(claims)
    }

    fn token_request(
        &self,
        settings: &OidcSettings,
        code: &str,
        redirect: &str,
        verifier: &str,
    ) -> Result<Request<Bytes>> {
        let mut request =
            Request::post("/").header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = Serializer::new(String::new());
        form.extend_pairs([
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", redirect),
            ("code_verifier", verifier),
        ]);
        let methods = &self.metadata.token_endpoint_auth_methods_supported;
        let takes_basic =
            methods.is_empty() || methods.iter().any(|one| one == "client_secret_basic");
        match &settings.client_secret {
            Some(secret) if takes_basic => {
                let pair = [&settings.client_id, &**secret]
                    .map(|part| String::from_iter(byte_serialize(part.as_bytes())));
                request = request.header(
                    AUTHORIZATION,
                    format!("Basic {}", base64::encode(pair.join(":").as_bytes())),
                );
            }
            secret => {
                form.append_pair("client_id", &settings.client_id);
                form.extend_pairs(secret.iter().map(|secret| ("client_secret", secret.as_str())));
            }
        }
        Ok(request.body(form.finish().into())?)
    }

    async fn call(&self, url: &str, mut request: Request<Bytes>) -> Result<Value> {
        request.headers_mut().insert(ACCEPT, "application/json".parse()?);
        let answered = async {
            let response = self.fetcher.send(&endpoint(url)?, request).await?;
            let json = serde_json::from_slice::<Value>(response.body());
            let code = json
                .as_ref()
                .ok()
                .and_then(|json| json["error"].as_str())
                .map(|code| format!("the provider says {code}"));
            body_of(response).map_err(|error| code.into_iter().fold(error, Error::context))?;
            anyhow::Ok(json?)
        };
        answered.await.with_context(|| url.to_owned())
    }
}

fn endpoint(text: &str) -> Result<Url> {
    let url: Url = text.parse().map_err(|why| anyhow!("{text}: {why}"))?;
    ensure!(url.is_private(), "{url} isn't HTTPS");
    Ok(url)
}

#[cfg(feature = "fuzzing")]
pub fn fuzz_provider(document: &[u8], query: &[u8]) {
    let Ok(issuer) = "https://id.test".parse() else { return };
    if let Ok(metadata) = Metadata::parse(document, &issuer) {
        assert!(endpoint(&metadata.token_endpoint).is_ok_and(|url| url.is_https()));
        let _ =
            serde_urlencoded::from_bytes(query).map(|callback| metadata.check_issuer(&callback));
    }
}
