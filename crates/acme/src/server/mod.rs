//! An ACME server in front of a CA's folder. Every account needs a binding key from the operator.

mod accounts;
mod certificates;
mod folder;
mod jws;
mod listening;
mod metrics;
mod names;
mod nonces;
mod order_book;
mod orders;
mod problem;
mod routes;
mod state;
mod validator;

pub use folder::{BindingKey, Folder, KeyName};
pub use listening::{Listening, run};
pub use names::PermittedName;
pub use state::Rules;
pub use validator::Validator;

/// Reads a request and the JWS inside it as the server would, for the targets in `fuzz/`.
#[cfg(feature = "fuzzing")]
pub fn fuzz_request(body: &[u8]) {
    let Ok(request) = jws::Jws::parse(body) else { return };
    let _ = request.header.jwk.as_ref().map(|key| (request.verify(key), key.thumbprint()));
    let _ = (request.has_mac_of(b"key"), request.is_signed_by(body));
    if let Ok(inner) = request.payload::<serde_json::Value>() {
        fuzz_request(inner.to_string().as_bytes());
    }
}
