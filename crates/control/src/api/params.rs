//! Reading and checking a request's query and body.

use std::time::Duration;

use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use qshield_base::toml_file;
use qshield_fleet::api::{ChangeRequest, PeriodQuery};
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names;
use qshield_tls::Policy;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{ApiError, bad_request};
use crate::flows::MAX_FLOWS;
use crate::policy::change::Change;

const MAX_WAIT: Duration = Duration::from_secs(30);

pub(super) type Params<T> = Result<Query<T>, QueryRejection>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FindingsQuery {
    pub(super) tenant: Option<String>,
    pub(super) after: Option<String>,
    pub(super) limit: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WaitQuery {
    wait: Option<String>,
}

impl WaitQuery {
    pub(super) fn time(self) -> Result<Duration, ApiError> {
        Ok(duration(self.wait, "0s")?.min(MAX_WAIT))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PageQuery {
    pub(super) before: Option<i64>,
    pub(super) limit: Option<i64>,
}

pub(super) fn some_ids(ids: &[String]) -> Result<&[String], ApiError> {
    let fits = (1..=MAX_FLOWS).contains(&ids.len());
    fits.then_some(ids).ok_or_else(|| bad_request(format!("give 1 to {MAX_FLOWS} ids")))
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let body = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(body)
        .map_err(|why| bad_request(format!("the body isn't what this route takes: {why}")))
}

pub(super) fn duration(given: Option<String>, default: &str) -> Result<Duration, ApiError> {
    toml_file::duration(given.as_deref().unwrap_or(default)).map_err(bad_request)
}

pub(super) fn time(text: &str) -> Result<Millis, ApiError> {
    let parsed = text.parse::<jiff::Timestamp>().map(|time| time.as_millisecond().max(0));
    parsed.map_err(|_| bad_request(format!("{text:?} isn't a time such as 2027-01-31T00:00:00Z")))
}

pub(super) fn change(request: &ChangeRequest) -> Result<Change, ApiError> {
    let policy = match &request.policy {
        Value::String(name) => Policy::named(name).map_err(bad_request)?,
        fields => {
            Policy::deserialize(fields).map_err(|why| bad_request(format!("`policy`: {why}")))?
        }
    };
    let picked = names::labels(request.labels.clone()).map_err(bad_request)?;
    Change::to_policy(policy, picked, request.keep_label_rules)
        .map_err(|why| bad_request(format!("`keep_label_rules`: {why}")))
}

/// A period never reaches past now.
pub(super) fn period(
    params: Params<PeriodQuery>,
    default: Millis,
) -> Result<(Millis, Millis), ApiError> {
    let (PeriodQuery { from, to }, now) = (params.map_err(bad_request)?.0, clock::now());
    let to = to.as_deref().map_or(Ok(now), time)?.min(now);
    let from = from.as_deref().map_or(Ok((to - default).max(0)), time)?;
    if from < to {
        Ok((from, to))
    } else {
        Err(bad_request("the period must start before it ends, and before now"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_of_over_30_seconds_is_cut_to_that() {
        let granted = |wait: &str| WaitQuery { wait: Some(wait.to_owned()) }.time().ok();
        assert_eq!(["29s", "31s"].map(granted), [29, 30].map(Duration::from_secs).map(Some));
    }
}
