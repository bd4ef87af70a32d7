//! Certificates: reading, issuing, verifying and revoking them. Internal to qshield, with no
//! stable API.

mod authority;
pub mod ca;
mod certificate;
mod claims;
mod credential;
mod crl;
mod crl_archive;
mod crl_scope;
mod error;
mod examine;

mod inspect;
mod lineage;
mod local_ca;
mod pem;
mod public_key;
mod rejection;
mod request;
mod revocation;
mod signed;
mod subject;
mod trust;

pub use authority::{Authority, random};
pub use certificate::Certificate;
pub use claims::{Claims, Label};
pub use credential::{Credential, key_pem, load_key};
pub use crl::{Crl, Reason};
pub use crl_archive::CrlArchive;
pub use crl_scope::DistributionPoint;
pub use error::Error;
pub use examine::{Examination, Expectations};
pub use inspect::Contents;
pub use lineage::{Holder, IssuerId, Lineage, Link, Serial};
pub use local_ca::{BACKDATE, LocalCa};
pub use public_key::PublicKey;
pub use rejection::Rejection;
pub use request::Request;
pub use revocation::{CrlFile, CrlId, SignedCrl};
pub use subject::{Subject, SubjectName, Usage};
pub use trust::{Trust, Verified};

/// Twenty times a system's whole CA bundle.
const MAX_FILE_BYTES: u64 = 4 << 20;
