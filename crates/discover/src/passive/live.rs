//! Watching an interface.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use qshield_findings::{Inventory, NetworkFinding, SensitivePattern, Source};
use qshield_sys::Tap;

use super::filter::Filter;
use super::flows::FlowTable;

const TICK: Duration = Duration::from_millis(250);
/// Offloading makes frames far larger than the MTU.
const FRAME_BYTES: usize = 512 << 10;
/// A cleartext connection that is still open is reported once it is this old, in microseconds.
const REPORT_OPEN_AFTER: i64 = 3_000_000;

pub struct Live {
    tap: Tap,
    flows: FlowTable,
    frame: Vec<u8>,
    dropped: u64,
    has_unread_frames: bool,
}

impl Live {
    /// With no interface it watches them all.
    pub fn open(
        interface: Option<&str>,
        promiscuous: bool,
        patterns: &[SensitivePattern],
        filter: Filter,
    ) -> Result<Self> {
        let tap = Tap::open(interface, promiscuous, TICK).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                anyhow!("watching an interface needs CAP_NET_RAW; run as root, or grant that")
            }
            ErrorKind::NotFound => {
                anyhow!(
                    "there is no interface {:?}; `ip link` lists them",
                    interface.unwrap_or_default()
                )
            }
            _ => anyhow!("can't watch the interface: {error}"),
        })?;
        let mut flows = FlowTable::new(Source::Live, patterns);
        flows.filter = filter;
        flows.inventory().updates = Some(Default::default());
        Ok(Self { tap, flows, frame: vec![0; FRAME_BYTES], dropped: 0, has_unread_frames: false })
    }

    /// Watches for about a second, or until `is_over`. Gives all that has been found so far.
    pub fn watch(&mut self, is_over: impl Fn() -> bool) -> Result<&mut Inventory> {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(1) && !is_over() {
            self.take_packet()?;
        }
        let now = Timestamp::now().as_microsecond();
        self.flows.age(now);
        self.flows.report_older_than(now - REPORT_OPEN_AFTER);
        self.dropped += u64::from(self.tap.take_dropped()?);
        let inventory = self.flows.inventory();
        inventory.packets_dropped = self.dropped;
        Ok(inventory)
    }

    /// Takes the packets that are still queued, and classifies the connections that are still open.
    pub fn finish(mut self) -> Result<Inventory> {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(1) && self.take_packet()? {}
        self.flows.inventory().packets_dropped = self.dropped + u64::from(self.tap.take_dropped()?);
        Ok(self.flows.finish())
    }

    fn take_packet(&mut self) -> Result<bool> {
        let packet = self.tap.read(&mut self.frame).context("can't read from the interface")?;
        let Some(packet) = packet else { return Ok(false) };
        let frame = &self.frame[..packet.length.min(FRAME_BYTES)];
        let was_read =
            self.flows.add(Timestamp::now().as_microsecond(), (packet.ether_type, frame));
        if !was_read && !std::mem::replace(&mut self.has_unread_frames, true) {
            let reason = "some packets were damaged, or held no IP that could be reached";
            self.flows.inventory().add(NetworkFinding::unread(
                "unread packets",
                Source::Live,
                reason,
            ));
        }
        Ok(true)
    }
}
