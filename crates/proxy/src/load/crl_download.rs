//! CRLs from a URL. The last good copy is a file in the home, which the gateway reloads like any other.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use qshield_base::files;
use qshield_fetch::{Fetcher, Url};
use qshield_pki::{Certificate, CrlFile, Fingerprint, SignedCrl, TrustStore};
use tokio::task::spawn_blocking;

const TIME_LIMIT: Duration = Duration::from_secs(60);
const RELOAD_WAIT: Duration = Duration::from_secs(1);
const FORMAT: u32 = 1;

#[derive(Clone, PartialEq)]
pub(crate) struct CrlDownload {
    pub(crate) url: Url,
    /// Absent where nothing may be written.
    pub(crate) copy: Option<PathBuf>,
    /// The CAs that a CRL may be from, or under. An HTTPS server's certificate may be from them too.
    pub(crate) known: Vec<Certificate>,

    /// The longest time between fetches.
    pub(crate) interval: Duration,
}

impl CrlDownload {
    pub(crate) fn copy_in(home: &Path, url: &Url) -> PathBuf {
        let id = Fingerprint::of(url.to_string().as_bytes());
        home.join("crl-downloads").join(format!("{}.crl", hex::encode(&id.0[..16])))
    }

    /// The last good copy, if there is one that fits these settings.
    pub(crate) fn stored(&self) -> Option<Vec<SignedCrl>> {
        let bytes = files::read(self.copy.as_ref()?, CrlFile::MAX_BYTES).ok()?;
        self.parse(&bytes).ok()?.verify_download(&self.known, &[], SystemTime::now()).ok()
    }

    /// Replaces the copy if the server has a good one that differs.
    pub(crate) async fn refresh(self: Arc<Self>) -> Result<Vec<SignedCrl>> {
        let this = self.clone();
        let trust = spawn_blocking(move || this.url.is_https().then(|| this.trust())).await?;
        let fetcher = Fetcher::new(trust, CrlFile::MAX_BYTES as usize, TIME_LIMIT);
        let bytes =
            async { fetcher?.get(&self.url).await }.await.with_context(|| self.url.to_string())?;
        spawn_blocking(move || self.store(&bytes)).await?
    }

    /// The same for a caller that isn't async.
    pub(crate) fn refresh_and_wait(&self) -> Result<Vec<SignedCrl>> {
        self.refresh_on_a_thread(())?.recv().context("the fetch failed")?
    }

    /// For a running gateway, which takes no signal and no revocation while it reloads. A slow fetch
    /// goes on, and a later attempt at the reload finds its copy.
    pub(crate) fn refresh_during_reload(&self) -> Result<Vec<SignedCrl>> {
        static UNDER_WAY: Mutex<Vec<Weak<Url>>> = Mutex::new(Vec::new());
        let is_slow = || anyhow!("{}: no answer yet; the reload is tried again", self.url);
        let mut under_way = UNDER_WAY.lock();
        under_way.retain(|url| url.strong_count() > 0);
        if under_way.iter().filter_map(Weak::upgrade).any(|url| *url == self.url) {
            return Err(is_slow());
        }
        let url = Arc::new(self.url.clone());
        under_way.push(Arc::downgrade(&url));
        drop(under_way);
        self.refresh_on_a_thread(url)?.recv_timeout(RELOAD_WAIT).map_err(|_| is_slow())?
    }

    /// `held` is dropped when the fetch ends.
    fn refresh_on_a_thread(
        &self,
        held: impl Send + 'static,
    ) -> Result<Receiver<Result<Vec<SignedCrl>>>> {
        let (this, (sender, receiver)) = (Arc::new(self.clone()), mpsc::channel());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().spawn(move || {
            let fetched = runtime.block_on(this.refresh());
            // A lookup may outlast the time limit.
            runtime.shutdown_background();
            drop(held);
            let _ = sender.send(fetched);
        })?;
        Ok(receiver)
    }

    fn trust(&self) -> Arc<TrustStore> {
        let own = TrustStore::of("the CA file", self.known.clone());
        Arc::new(TrustStore::union(TrustStore::system().into_iter().chain([own]).collect()))
    }

    fn store(&self, bytes: &[u8]) -> Result<Vec<SignedCrl>> {
        let offered = self.parse(bytes)?;
        let verify = |held: &[_]| offered.verify_download(&self.known, held, SystemTime::now());
        let Some(copy) = &self.copy else { return Ok(verify(&[])?) };
        // Gateways may share a home.
        let _lock = files::make_and_lock(files::folder_of(copy))?;
        files::mark_format(files::folder_of(copy), FORMAT)?;
        if files::read(copy, CrlFile::MAX_BYTES).is_ok_and(|held| *held == bytes) {
            return Ok(verify(&[])?);
        }
        let crls = verify(&self.stored().unwrap_or_default())?;
        files::replace_secret(copy, bytes)?;
        Ok(crls)
    }

    fn parse(&self, bytes: &[u8]) -> Result<CrlFile> {
        Ok(CrlFile::parse(Path::new(&self.url.to_string()), bytes)?)
    }
}

/// When to fetch again, given the CRLs that a fetch brought. Absent if one is stale already.
pub(crate) fn next_fetch(
    crls: &[SignedCrl],
    interval: Duration,
    now: SystemTime,
) -> Option<Duration> {
    let left = crls.iter().map(|one| one.crl.next_update).min()?.duration_since(now).ok()?;
    Some(interval.min(left / 2).max(Duration::from_secs(1)))
}
