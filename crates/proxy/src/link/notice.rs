//! What a link's server tells its client.

use std::task::{Context, Poll};

use bytes::Bytes;
use h2::SendStream;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::telemetry::outcome::{CloseReason, Outcome};

/// Each notice replaces the one before it.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Notice {
    /// The session that it speaks of.
    pub(super) epoch: u64,
    pub(super) wants_rekey: bool,
    /// New streams would wait, until a re-key.
    pub(super) is_paused: bool,
    /// New streams belong on another link.
    pub(super) is_leaving: bool,
    pub(super) has_qkd: bool,
    pub(super) needs_qkd: bool,
}

impl Notice {
    const BYTES: usize = 9;

    pub(super) fn encode(self) -> [u8; Self::BYTES] {
        let flags =
            [self.wants_rekey, self.is_paused, self.is_leaving, self.has_qkd, self.needs_qkd];
        let mut bytes = [0; Self::BYTES];
        bytes[..8].copy_from_slice(&self.epoch.to_be_bytes());
        bytes[8] = flags.into_iter().rfold(0, |higher, flag| higher << 1 | u8::from(flag));
        bytes
    }

    pub(super) async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Self, CloseReason> {
        let mut bytes = [0; Self::BYTES];
        from.read_exact(&mut bytes).await?;
        Self::decode(bytes)
    }

    /// A flag that this version doesn't know could be a demand, so it is refused.
    fn decode([epoch @ .., flags]: [u8; Self::BYTES]) -> Result<Self, CloseReason> {
        if flags >> 5 != 0 {
            return Err(Outcome::Malformed.because("the server sent an unknown notice"));
        }
        let [wants_rekey, is_paused, is_leaving, has_qkd, needs_qkd] =
            std::array::from_fn(|bit| flags >> bit & 1 == 1);
        let epoch = u64::from_be_bytes(epoch);
        Ok(Self { epoch, wants_rekey, is_paused, is_leaving, has_qkd, needs_qkd })
    }
}

/// Sends the latest notice when there is room, so that none queue for a client that doesn't read.
#[derive(Default)]
pub(super) struct Announcer {
    stream: Option<SendStream<Bytes>>,
    told: Option<Notice>,
}

impl Announcer {
    pub(super) fn on(stream: Option<SendStream<Bytes>>) -> Self {
        Self { stream, told: None }
    }

    pub(super) fn announce(&mut self, notice: Notice, cx: &mut Context<'_>) {
        let Some(stream) = self.stream.as_mut().filter(|_| self.told != Some(notice)) else {
            return;
        };
        stream.reserve_capacity(Notice::BYTES);
        while stream.capacity() < Notice::BYTES {
            let Poll::Ready(Some(Ok(_))) = stream.poll_capacity(cx) else { return };
        }
        let _ = stream.send_data(Bytes::copy_from_slice(&notice.encode()), false);
        self.told = Some(notice);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_layout_is_the_documented_one() {
        let notice = Notice { epoch: 258, wants_rekey: true, has_qkd: true, ..Notice::default() };
        assert_eq!(notice.encode(), [0, 0, 0, 0, 0, 0, 1, 2, 0b1001]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_read_whole(bytes: [u8; Notice::BYTES]) {
            let read = Notice::decode(bytes).ok().map(Notice::encode);
            prop_assert_eq!(read, (bytes[8] < 32).then_some(bytes));
        }
    }
}
