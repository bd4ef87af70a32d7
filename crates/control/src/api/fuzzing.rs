//! For the targets in fuzz/.

use axum::http::header::COOKIE;
use axum::http::{HeaderMap, HeaderValue};

use super::pages::Fields;
use super::{browser, params};

pub fn form(body: &[u8], cookie: &[u8]) {
    if let Ok(Fields { next, .. }) = serde_urlencoded::from_bytes(body) {
        let home = url::Url::parse("https://home.test/sign-in");
        let led_to = home.and_then(|home| home.join(browser::own_page(&next)));
        assert!(led_to.is_ok_and(|url| url.host_str() == Some("home.test")));
    }
    let headers =
        HeaderMap::from_iter(HeaderValue::from_bytes(cookie).map(|value| (COOKIE, value)));
    browser::cookie(&headers, browser::SESSION);
}

pub fn change_request(body: &[u8]) {
    let _ = params::parse(body).map(|request| params::change(&request));
}
