//! The new process's side of a handover.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_net::address::ListenAddress;

use super::channel::{self, Channel};
use super::launch;
use super::messages::{Commit, Descriptor, Hello, Offer, ProcessInfo, Progress, VERSION};
use super::old_processes::OldProcesses;
use crate::io::inherited;
use crate::io::listen::ListenSocket;
use crate::node::{Handover, UsageCounters};

const CALLED_OFF: &str = "the old process called the upgrade off";

/// No wait here has a time limit, since the old process kills a new one that is slow.
pub(crate) struct Takeover {
    channel: Channel,
    pub(crate) program: PathBuf,
    pub(crate) generation: u32,
    pub(crate) window_hook: Option<OwnedFd>,
    pub(crate) node: Option<Handover>,
    admin: Option<Arc<ListenSocket>>,
    pub(crate) listeners: Vec<Arc<ListenSocket>>,
    /// Their files stay the old process's until this one is serving.
    owners_of_files: Vec<Arc<ListenSocket>>,
}

/// The old process has agreed that this one may accept clients.
pub(crate) struct Committed {
    takeover: Takeover,
    earlier: Vec<(ProcessInfo, Channel)>,
    sender: ProcessInfo,
}

impl Takeover {
    pub(crate) async fn begin() -> Result<Self> {
        let mut channel = channel::open(launch::claim_channel()?)?;
        let release = env!("CARGO_PKG_VERSION").to_owned();
        let hello = Hello { versions: vec![VERSION], pid: std::process::id(), release };
        channel.send(&hello).await.context(CALLED_OFF)?;
        let descriptors = channel::receive_descriptors(&channel).await.context(CALLED_OFF)?;
        let offer: Offer = channel.receive().await.context(CALLED_OFF)?;

        let (window_hook, admin, listeners, owners_of_files) = Default::default();
        let node = offer.node.map(|snapshot| Handover { snapshot, lock: None });
        let (program, generation) = (offer.program.into(), offer.generation);
        let mut takeover = Self {
            channel,
            program,
            generation,
            window_hook,
            node,
            admin,
            listeners,
            owners_of_files,
        };
        for (kind, descriptor) in offer.descriptors.into_iter().zip(descriptors) {
            takeover.adopt(kind, descriptor).context("can't use a socket of the old process")?;
        }
        Ok(takeover)
    }

    fn adopt(&mut self, kind: Descriptor, descriptor: OwnedFd) -> Result<()> {
        match kind {
            Descriptor::Listener { is_admin, is_ephemeral, owns_file } => {
                let socket = Arc::new(ListenSocket::adopt(descriptor.into(), is_ephemeral)?);
                self.owners_of_files.extend(owns_file.then(|| socket.clone()));
                if is_admin { self.admin = Some(socket) } else { self.listeners.push(socket) }
            }
            Descriptor::Activated => inherited::adopt(descriptor.into())?,
            Descriptor::WindowHook => self.window_hook = Some(descriptor),
            Descriptor::HomeLock => {
                self.node.as_mut().context("it is no node")?.lock = Some(descriptor)
            }
        }
        Ok(())
    }

    pub(crate) fn admin_socket(&self, address: &ListenAddress) -> Option<Arc<ListenSocket>> {
        self.admin.clone().filter(|socket| socket.is_for(address))
    }

    /// Says that nothing more can fail, and waits for the old process to agree.
    pub(crate) async fn ready(mut self) -> Result<Committed> {
        self.channel.send(&Progress::Ready).await.context(CALLED_OFF)?;
        let channels = channel::receive_descriptors(&self.channel).await.context(CALLED_OFF)?;
        let Commit { earlier, sender } = self.channel.receive().await.context(CALLED_OFF)?;
        let open = |((process, unread), socket): ((_, Vec<u8>), _)| {
            Ok((process, channel::open(socket)?.after(&unread)))
        };
        let earlier = earlier.into_iter().zip(channels).map(open).collect::<Result<_>>()?;
        Ok(Committed { takeover: self, earlier, sender })
    }
}

impl Committed {
    /// Says that this process accepts clients. It closes the old sockets that it doesn't use.
    pub(crate) async fn serving(self, usage: Option<Arc<UsageCounters>>) -> Result<OldProcesses> {
        let Self { takeover: Takeover { mut channel, owners_of_files, .. }, mut earlier, sender } =
            self;
        channel.send(&Progress::Serving).await.context(CALLED_OFF)?;
        owners_of_files.iter().for_each(|socket| socket.set_owns_file(true));
        tracing::info!("process {} took over from process {}", std::process::id(), sender.pid);
        earlier.push((sender, channel));
        Ok(OldProcesses::new(earlier, usage))
    }
}
