//! From a request to its handler, by way of its signature, URL and nonce.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName, LINK};
use hyper::http::request::Parts;
use hyper::{Method, Response, StatusCode};
use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::jws::Jws;
use super::orders::Place;
use super::problem::{Problem, Result};
use super::state::{Caller, Reply, State};
use super::validator::Challenge;

const REPLAY_NONCE: HeaderName = HeaderName::from_static("replay-nonce");

/// Handlers check signatures and use the disk, so each takes a thread.
static THREADS: Semaphore = Semaphore::const_new(32);
static VALIDATIONS: Semaphore = Semaphore::const_new(256);

enum Next {
    Reply(Reply),
    Validate(Place, Challenge, SemaphorePermit<'static>),
}

impl State {
    pub(super) async fn answer(self: Arc<Self>, head: Parts, body: Bytes) -> Result<Reply> {
        let thread = THREADS.acquire().await.map_err(Problem::internal)?;
        // A task of its own, so that a client that hangs up leaves no challenge half done.
        let whole = tokio::spawn(async move {
            let state = self.clone();
            let next = tokio::task::spawn_blocking(move || state.route(&head, &body)).await;
            drop(thread);
            match next.map_err(Problem::internal)?? {
                Next::Reply(reply) => Ok(reply),
                Next::Validate(place, challenge, _turn) => {
                    self.run_challenge(&place, &challenge).await
                }
            }
        });
        whole.await.map_err(Problem::internal)?
    }

    /// Adds what every answer has.
    pub(super) fn finish(&self, answer: Result<Reply>) -> Response<Bytes> {
        self.metrics.answered(answer.as_ref().err().map(|problem| problem.kind));
        let reply = answer.unwrap_or_else(|problem| {
            let reply = Reply::new("application/problem+json", problem.to_json().to_string())
                .status(problem.status);
            problem.header.into_iter().fold(reply, |reply, (name, value)| reply.header(name, value))
        });
        let index = format!("<{}>;rel=\"index\"", self.url("directory"));
        reply
            .header(REPLAY_NONCE, self.nonces.issue())
            .header(CACHE_CONTROL, "no-store")
            .header(LINK, index)
            .0
    }

    fn route(&self, head: &Parts, body: &[u8]) -> Result<Next> {
        let path = head.uri.path().strip_prefix('/').unwrap_or_default();
        let parts = Vec::from_iter(path.split('/'));
        if [Method::GET, Method::HEAD].contains(&head.method) {
            return self.public(&head.method, &parts).map(Next::Reply);
        } else if head.method != Method::POST {
            return Err(Problem::wrong_method("use GET or POST", "GET, HEAD, POST"));
        } else if head.headers.get(CONTENT_TYPE).is_none_or(|kind| kind != "application/jose+json")
        {
            let problem = Problem::malformed("the Content-Type must be application/jose+json");
            return Err(problem.with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE));
        }
        let request = Jws::parse(body)?;
        match (&parts[..], &request.header.jwk) {
            (["new-account"], Some(key)) => {
                request.verify(key).and_then(|()| self.check_fresh(&request, path))?;
                self.new_account(&request, key).map(Next::Reply)
            }
            (["revoke-cert"], Some(key)) => {
                request.verify(key).and_then(|()| self.check_fresh(&request, path))?;
                self.revoke(&request, None).map(Next::Reply)
            }
            _ => {
                let caller = self.caller(&request)?;
                self.check_fresh(&request, path)?;
                self.of_account(&request, &parts, &caller)
            }
        }
    }

    /// Whether a signed request was meant for here, and is new.
    fn check_fresh(&self, request: &Jws, path: &str) -> Result<()> {
        let url = self.url(path);
        if request.header.url != url {
            Err(Problem::unauthorized(format_args!("the JWS must be for the URL {url}")))
        } else if !request.header.nonce.as_ref().is_some_and(|nonce| self.nonces.redeem(nonce)) {
            Err(Problem::new(
                "badNonce",
                "the nonce is missing, stale or used; send it again with a new one",
            ))
        } else {
            Ok(())
        }
    }

    fn public(&self, method: &Method, path: &[&str]) -> Result<Reply> {
        match path {
            ["directory"] => Ok(Reply::json(&json!({
                "newNonce": self.url("new-nonce"),
                "newAccount": self.url("new-account"),
                "newOrder": self.url("new-order"),
                "revokeCert": self.url("revoke-cert"),
                "keyChange": self.url("key-change"),
                "renewalInfo": self.url("renewal-info"),
                "meta": { "externalAccountRequired": true },
            }))),
            ["new-nonce"] if method == Method::HEAD => Ok(Reply::empty()),
            ["new-nonce"] => Ok(Reply::empty().status(StatusCode::NO_CONTENT)),
            ["renewal-info", id] => self.renewal_info(id),
            ["crl.pem"] => {
                Ok(Reply::new("application/x-pem-file", self.published_crls()?.bytes.clone()))
            }
            ["account" | "order" | "certificate", ..] => {
                Err(Problem::wrong_method("use POST-as-GET", "POST"))
            }
            ["new-account" | "new-order" | "key-change" | "revoke-cert"] => {
                Err(Problem::wrong_method("use POST", "POST"))
            }
            _ => Err(Problem::not_found("page; the directory is at /directory")),
        }
    }

    fn of_account(&self, request: &Jws, path: &[&str], caller: &Caller) -> Result<Next> {
        let place = |order: &str, index: &str| Place {
            account: caller.id.clone(),
            order: order.to_owned(),
            index: index.parse().unwrap_or(usize::MAX),
        };
        let reply = match *path {
            ["account", id, ..] if id != caller.id => {
                Err(Problem::unauthorized("that is another account"))
            }
            ["account", _] => self.update_account(request, caller),
            ["account", _, "orders"] => Ok(self.list_orders(caller)),
            ["key-change"] => self.change_key(request, caller),
            ["new-order"] => self.new_order(request, caller),
            ["order", id] => self.order(id, caller),
            ["order", id, "finalize"] => self.finalize(request, id, caller),
            ["order", id, "authorization", index] => self.authorization(request, &place(id, index)),
            ["order", id, "authorization", index, kind] if let Ok(kind) = kind.parse() => {
                let place = place(id, index);
                if !request.is_empty() {
                    let busy = |_| {
                        Problem::rate_limited(
                            "too many challenges are being checked",
                            Duration::from_secs(5),
                        )
                    };
                    let turn = VALIDATIONS.try_acquire().map_err(busy)?;
                    if let Some(challenge) = self.start_challenge(&place, kind, caller)? {
                        return Ok(Next::Validate(place, challenge, turn));
                    }
                }
                self.challenge(&place, kind)
            }
            ["certificate", serial] => self.certificate(serial, caller),
            ["revoke-cert"] => self.revoke(request, Some(caller)),
            ["new-account"] => Err(Problem::malformed("this request takes jwk, not kid")),
            _ => self.public(&Method::POST, path),
        };
        reply.map(Next::Reply)
    }
}
