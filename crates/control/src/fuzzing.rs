//! For the targets in fuzz/.

pub use crate::api::fuzzing::{change_request, form};
pub use crate::dashboard::lists::fuzzing::page;
pub use crate::sign_in::fuzzing::id_token;
pub use crate::sign_in::oidc::fuzz_provider as provider;
pub use crate::store::database_url::fuzz_url as database_url;
