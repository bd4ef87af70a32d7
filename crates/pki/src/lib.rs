//! Certificates: reading, issuing and verifying them. Internal to qshield, with no stable API.

mod certificate;
mod credential;
mod error;
mod files;
mod issue;
mod local_ca;
mod trust;

pub use certificate::Certificate;
pub use credential::Credential;
pub use error::Error;
pub use issue::{Authority, SubjectName};
pub use local_ca::LocalCa;
pub use trust::{Permitted, Rejection, Trust, Usage, Verified};
