//! Carries IP packets between two networks, with delay, loss and a limit on bandwidth.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::event::{PollFd, PollFlags, poll};

use super::flows::{FlowCounter, PacketTag};
use super::path::EmulatedPath;

/// In each direction. Past it packets are dropped, as a router's would be.
const MAX_QUEUED: usize = 10_000;
/// How soon it notices that it is to stop.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

pub(super) struct Emulator<'a> {
    pub(super) path: &'a EmulatedPath,
    /// The client's device, and then the server's.
    pub(super) ends: [File; 2],
    pub(super) flows: Mutex<FlowCounter>,
    pub(super) is_over: AtomicBool,
}

/// The packets on their way from one end.
struct PacketQueue {
    queue: VecDeque<(Instant, Vec<u8>, Option<PacketTag>)>,
    free_at: Instant,
    random: StdRng,
}

impl Emulator<'_> {
    pub(super) fn run(&self, seed: u64) -> io::Result<()> {
        let direction = |end| PacketQueue {
            queue: VecDeque::new(),
            free_at: Instant::now(),
            random: StdRng::seed_from_u64(seed.wrapping_mul(2) | end),
        };
        let (mut directions, mut buffer) = ([0, 1].map(direction), vec![0; usize::from(u16::MAX)]);
        while !self.is_over.load(Ordering::Relaxed) {
            let next = directions
                .iter()
                .filter_map(|direction| direction.queue.front())
                .map(|(due, ..)| due.saturating_duration_since(Instant::now()));
            let wait = next.fold(LONGEST_WAIT, Ord::min).try_into().map_err(io::Error::other)?;
            match poll(
                &mut self.ends.each_ref().map(|end| PollFd::new(end, PollFlags::IN)),
                Some(&wait),
            ) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let flows = &mut *self.flows.lock();
            // All that was sent is taken before anything is delivered, or it would seem an answer.
            for (from, direction) in directions.iter_mut().enumerate() {
                loop {
                    match (&self.ends[from]).read(&mut buffer) {
                        Ok(length) => direction.take(
                            self.path,
                            &buffer[..length],
                            flows.sent(from, &buffer[..length]),
                        ),
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        Err(error) => return Err(error),
                    }
                }
            }
            for (from, direction) in directions.iter_mut().enumerate() {
                while let Some((_, packet, tag)) =
                    direction.queue.pop_front_if(|(due, ..)| *due <= Instant::now())
                {
                    flows.delivered(from, tag);
                    (&self.ends[1 - from]).write_all(&packet)?;
                }
            }
        }
        Ok(())
    }
}

impl PacketQueue {
    fn take(&mut self, path: &EmulatedPath, packet: &[u8], tag: Option<PacketTag>) {
        if self.queue.len() == MAX_QUEUED
            || path.drops_over.is_some_and(|most| packet.len() > most.into())
        {
            return;
        }
        // A packet that is lost has still had its turn on the wire.
        let sending = path.bits_per_second.map_or(0.0, |rate| 8.0 * packet.len() as f64 / rate);
        self.free_at = self.free_at.max(Instant::now()) + Duration::from_secs_f64(sending);
        if !self.random.random_bool(path.loss) {
            self.queue.push_back((self.free_at + path.round_trip / 2, packet.to_vec(), tag));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_queues_10_000_packets_and_drops_the_next() {
        let path = "bandwidth=10kbit/s".parse().unwrap();
        let mut direction = PacketQueue {
            queue: VecDeque::new(),
            free_at: Instant::now(),
            random: StdRng::seed_from_u64(1),
        };
        (1..=10_001_u16).for_each(|number| direction.take(&path, &number.to_be_bytes(), None));
        assert_eq!(direction.queue.len(), 10_000);
        assert_eq!(direction.queue[9_999].1, 10_000_u16.to_be_bytes());
    }
}
