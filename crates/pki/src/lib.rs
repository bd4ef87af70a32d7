//! Certificates: reading, issuing, verifying and revoking them. Internal to qshield, with no
//! stable API.

pub mod ca;
mod error;
mod inspect;
mod issue;
mod key;
mod verify;
mod x509;

pub use ca::chain::IssuerChain;
pub use ca::local::LocalCa;
pub use error::Error;
pub use inspect::Contents;
pub use issue::authority::{Authority, random};
pub use issue::certified_key::CertifiedKey;
pub use key::file::{key_pem, load_key};
pub use key::passphrase::{Passphrase, PassphraseSource, Prompt};
pub use key::pkcs11::{Pkcs11Uri, TokenHealth, check_can_load_pkcs11, refuse_pkcs11_modules};
pub use key::signer::Signer;
pub use key::storage::{KeyStorage, load_secret};
pub use verify::crl_archive::CrlArchive;
pub use verify::examine::{Examination, Expectations};
pub use verify::peer_chain::{MAX_PEER_CERTIFICATES, SharedCertificate, VerifiedChain};
pub use verify::revocation::{CrlFile, CrlId, SignedCrl};
pub use verify::trust_store::{TrustStore, Verified};
pub use x509::certificate::Certificate;
pub use x509::chain_summary::{ChainEntry, ChainSummary, IssuerId, Serial};
pub use x509::claims::{Claims, Label};
pub use x509::crl::{Crl, Reason};
pub use x509::crl_scope::DistributionPoint;
pub use x509::fingerprint::Fingerprint;
pub use x509::node_id::{JoinTokenId, NodeId, SerialPrefix};
pub use x509::public_key::{PublicKey, algorithm_for_new_key};
pub use x509::rejection::Rejection;
pub use x509::request::Request;
pub use x509::subject::{Subject, SubjectName, Usage};

/// Twenty times a system's whole CA bundle.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Certificates start this early, for peers whose clocks are behind.
pub const BACKDATE: std::time::Duration = std::time::Duration::from_secs(60 * 60);
