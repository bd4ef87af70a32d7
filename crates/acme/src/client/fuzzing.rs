//! For the targets in fuzz/.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{HeaderMap, HeaderValue, RETRY_AFTER};
use instant_acme::RenewalInfo;

use super::schedule::Schedule;
use super::transport::{Resource, checked_body, retry_after};

/// A CA's answer: its status, its `Retry-After` and its body.
pub fn answer([status, wait, body]: [&[u8]; 3]) {
    let (Ok(url), Ok(status)) = ("https://ca.test".parse(), StatusCode::from_bytes(status)) else {
        return;
    };
    for resource in [Resource::Directory, Resource::RenewalInfo, Resource::Other] {
        let _ = checked_body(&url, resource, status, Bytes::copy_from_slice(body));
    }
    let now = UNIX_EPOCH + Duration::from_hours(500_000);
    let headers = HeaderMap::from_iter(HeaderValue::from_bytes(wait).map(|one| (RETRY_AFTER, one)));
    let window = serde_json::from_slice(body).ok().map(|info: RenewalInfo| info.suggested_window);
    let end = now + Duration::from_hours(24);
    let mut schedule = Schedule::new(now..end);
    schedule.asked(
        window.map(|window| window.start.into()..window.end.into()),
        retry_after(&headers, now).unwrap_or_default(),
        now,
    );
    assert!(now + schedule.time_to_next_step(now) < end);
}
