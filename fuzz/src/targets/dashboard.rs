//! What a browser, an API client or an OpenID provider sends to the control plane.

use qshield_control::fuzzing;
use qshield_fleet::api;

use crate::{first_line, parts};

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("page", rest) => {
            let [query, cookie] = parts(rest);
            fuzzing::page(query);
            fuzzing::form(query, cookie);
        }
        ("provider", rest) => {
            let [document, query] = parts(rest);
            fuzzing::provider(document, query);
        }
        ("id-token", rest) => {
            let [header, claims, keys] = parts(rest);
            fuzzing::id_token(header, claims, keys);
        }
        ("body", json) => {
            fuzzing::change_request(json);
            let _ = serde_json::from_slice::<api::InviteRequest>(json);
            let _ = serde_json::from_slice::<api::GrantRequest>(json);
            let _ = serde_json::from_slice::<api::FindingsUpload>(json);
        }
        _ => {}
    }
}
