//! The CA that a gateway makes for itself when it is given no certificate.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use qshield_base::files;
use qshield_crypto::{Algorithm, algorithm};

use crate::issue::authority::random;
use crate::{Authority, BACKDATE, CertifiedKey, Error, SubjectName, TrustStore, Usage};

const FORMAT: u32 = 1;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const ROOT_LIFETIME: Duration = DAY.saturating_mul(3650);
/// From 1970 to 2025. A clock that reads less is wrong.
const EARLIEST: Duration = Duration::from_secs(1_735_689_600);
const LEAF_LIFETIME: Duration = DAY.saturating_mul(30);

/// In order of preference.
static ALGORITHMS: [&Algorithm; 8] = [
    &algorithm::ML_DSA_65,
    &algorithm::ML_DSA_87,
    &algorithm::ML_DSA_44,
    &algorithm::SLH_DSA_SHA2_128F,
    &algorithm::ECDSA_P256,
    &algorithm::ECDSA_P384,
    &algorithm::ECDSA_P521,
    &algorithm::ED25519,
];

/// Made at once, so that moving between built-in policies never asks clients to trust a new root.
/// SLH-DSA is left until it is needed, since some clients refuse a bundle that has it.
static USUAL: [&Algorithm; 3] =
    [&algorithm::ML_DSA_65, &algorithm::ML_DSA_87, &algorithm::ECDSA_P256];

/// One root for each algorithm in use, kept in `HOME/local-ca`.
#[derive(Debug)]
pub struct LocalCa {
    roots: Vec<Authority>,
}

impl LocalCa {
    /// The file that a client needs in order to trust this home.
    pub fn bundle_path(home: &Path) -> PathBuf {
        folder(home).join("ca.crt")
    }

    /// One root alone, for browsers, which import no bundle.
    pub fn root_path(home: &Path, algorithm: &Algorithm) -> PathBuf {
        folder(home).join(format!("{}.crt", algorithm.name().to_lowercase()))
    }

    /// The best post-quantum and the best classical algorithm among those permitted.
    pub fn choose_algorithms(permits: impl Fn(&Algorithm) -> bool) -> Vec<&'static Algorithm> {
        let best = |safe: bool| {
            ALGORITHMS.into_iter().find(|one| one.is_quantum_safe() == safe && permits(one))
        };
        best(true).into_iter().chain(best(false)).collect()
    }

    /// Opens the home's CA, and makes whichever of the usual and the `needed` roots it lacks.
    pub fn open(
        home: &Path,
        needed: &[&'static Algorithm],
        now: SystemTime,
    ) -> Result<Self, Error> {
        let folder = folder(home);
        // Gateways that share a home may start together.
        let _lock = files::make_and_lock(&folder)?;
        files::mark_format(&folder, FORMAT)?;

        let mut roots = Vec::new();
        for algorithm in ALGORITHMS {
            let path = Self::root_path(home, algorithm).with_extension("key");
            if path.exists() {
                roots.push(load_root(&path, now)?);
            } else if USUAL.contains(&algorithm) || needed.contains(&algorithm) {
                let root = new_root(algorithm, now)?;
                files::write_secret(&path, &root.0.to_pem()?)?;
                roots.push(root);
            }
        }

        let mut bundle = String::new();
        for Authority(root) in &roots {
            let pem = root.chain_pem()?;
            publish(&Self::root_path(home, root.key().algorithm()), &pem)?;
            bundle += &pem;
        }
        publish(&Self::bundle_path(home), &bundle)?;
        Ok(Self { roots })
    }

    /// A CA that lives in memory only, for checking settings without touching the home.
    pub fn throwaway(now: SystemTime) -> Result<Self, Error> {
        let roots = ALGORITHMS.into_iter().map(|algorithm| new_root(algorithm, now));
        Ok(Self { roots: roots.collect::<Result<_, _>>()? })
    }

    pub fn trust(&self) -> TrustStore {
        TrustStore::of("the local CA", self.roots.iter().map(|root| root.0.leaf().clone()))
    }

    /// Issues a server's certificate for the loopback names and `names`. Its key is never stored.
    pub fn issue(
        &self,
        algorithm: &'static Algorithm,
        names: &[SubjectName],
        now: SystemTime,
    ) -> Result<CertifiedKey, Error> {
        let root = self.roots.iter().find(|root| root.0.key().algorithm() == algorithm);
        let root = root.ok_or(qshield_crypto::Error::Unsupported(algorithm))?;
        let mut all_names = vec![
            SubjectName::Dns("localhost".to_owned()),
            SubjectName::Ip(std::net::Ipv4Addr::LOCALHOST.into()),
            SubjectName::Ip(std::net::Ipv6Addr::LOCALHOST.into()),
        ];
        for name in names {
            if !all_names.contains(name) {
                all_names.push(name.clone());
            }
        }
        let end = root.0.not_after().min(now + LEAF_LIFETIME);
        root.issue(&all_names, Usage::Server, now - BACKDATE..end)
    }

    /// For a new root. Clients keep it, so it must hold even if this clock proves to be wrong.
    pub fn root_validity(now: SystemTime) -> Range<SystemTime> {
        let earliest = UNIX_EPOCH + EARLIEST;
        earliest.min(now - BACKDATE)..earliest.max(now) + ROOT_LIFETIME
    }

    /// When a certificate issued at `issued` should be replaced: at half its life.
    pub fn renewal_time(issued: SystemTime) -> SystemTime {
        issued + LEAF_LIFETIME / 2
    }
}

fn folder(home: &Path) -> PathBuf {
    home.join("local-ca")
}

/// Leaves an unchanged file alone, since gateways that watch it would reload.
fn publish(path: &Path, pem: &str) -> Result<(), Error> {
    if fs::read(path).is_ok_and(|old| old == pem.as_bytes()) {
        Ok(())
    } else {
        Ok(files::write_public(path, pem)?)
    }
}

fn load_root(path: &Path, now: SystemTime) -> Result<Authority, Error> {
    let root = Authority::load(path)?;
    root.certificate().check_dates(now).map_err(|rejection| {
        Error::file(
            path,
            format_args!(
                "{rejection} (only if the clock is right, move the file away to get a new root)"
            ),
        )
    })?;
    Ok(root)
}

fn new_root(algorithm: &'static Algorithm, now: SystemTime) -> Result<Authority, Error> {
    // Trust stores confuse roots that share a name.
    let name = format!("qshield local CA {algorithm} {}", hex::encode(random::<4>()?));
    Authority::root(algorithm, &name, LocalCa::root_validity(now))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_certificate_renewed_later_verifies_under_the_first_bundle() {
        let home = tempfile::tempdir().unwrap();
        let start = SystemTime::now();
        LocalCa::open(home.path(), &[], start).unwrap();
        let trust = TrustStore::load(&LocalCa::bundle_path(home.path())).unwrap();

        let later = start + DAY * 400;
        let ca = LocalCa::open(home.path(), &[], later).unwrap();
        for algorithm in USUAL {
            let leaf = ca.issue(algorithm, &[], later).unwrap();
            assert!(LocalCa::renewal_time(later) + DAY * 14 < leaf.not_after());
            let verified = trust.verify(leaf.leaf().der(), &[], Usage::Server, &|_| true, later);
            assert_eq!(verified.unwrap().chain_summary.algorithms, [algorithm, algorithm]);
        }
    }

    #[test]
    fn gateways_that_start_together_share_one_private_ca() {
        let home = tempfile::tempdir().unwrap();
        let open = || LocalCa::open(home.path(), &[], SystemTime::now()).unwrap();
        let names = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(open)).map(|ca| ca.join().unwrap().roots[0].0.root_name())
        });
        assert!(names.iter().all(|name| *name == names[0]));
        let key = fs::metadata(home.path().join("local-ca/ml-dsa-65.key")).unwrap();
        assert_eq!(key.permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_newer_format_is_left_alone() {
        let home = tempfile::tempdir().unwrap();
        fs::create_dir(folder(home.path())).unwrap();
        fs::write(folder(home.path()).join("format"), "2\n").unwrap();
        let error = LocalCa::open(home.path(), &[], SystemTime::now()).unwrap_err();
        assert!(error.to_string().contains("a newer qshield"));
        assert_eq!(fs::read_dir(folder(home.path())).unwrap().count(), 1);
    }
}
