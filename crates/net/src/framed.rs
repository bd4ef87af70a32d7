//! JSON messages on a stream, each after its length.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

pub const MAX_BYTES: usize = 4 << 20;

const SEND_TIMEOUT: Duration = Duration::from_secs(10);

const READ_BYTES: usize = 4 << 10;

pub struct Framed<S> {
    pub stream: S,
    received: BytesMut,
    limit: usize,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Framed<S> {
    pub fn new(stream: S, limit: usize) -> Self {
        Self { stream, received: BytesMut::new(), limit }
    }

    /// Goes on from another reader of the stream, which had this [`Self::unread`].
    pub fn after(self, unread: &[u8]) -> Self {
        Self { received: unread.into(), ..self }
    }

    /// What it has taken from the stream, and not yet given as a message.
    pub fn unread(&self) -> &[u8] {
        &self.received
    }

    /// Loses nothing if it is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let length =
                self.received.first_chunk().map(|prefix| u32::from_be_bytes(*prefix) as usize);
            if let Some(length) = length {
                ensure!(
                    length <= self.limit,
                    "a message of {length} bytes is over the limit of {}",
                    self.limit
                );
                if self.received.len() >= 4 + length {
                    let message = self.received.split_to(4 + length);
                    // An idle connection keeps no large buffer.
                    self.received = BytesMut::from(&self.received[..]);
                    // The parser's own words could quote a secret.
                    return serde_json::from_slice(&message[4..]).ok().context(
                        "a message makes no sense here; check that both ends run a recent qshield",
                    );
                }
            }
            self.received.reserve(READ_BYTES + length.unwrap_or(0).min(32 << 10));
            if self.stream.read_buf(&mut self.received).await? == 0 {
                bail!("the connection was closed");
            }
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_framed(&frame(message)?).await
    }

    pub async fn send_framed(&mut self, frame: &[u8]) -> Result<()> {
        let sent = async {
            self.stream.write_all(frame).await?;
            self.stream.flush().await
        };
        Ok(timeout(SEND_TIMEOUT, sent).await.context("the other end has stopped reading")??)
    }

    /// Closing with bytes unread would reset the peer before it had our last message.
    pub async fn close(mut self) {
        let linger = async {
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream.take(MAX_BYTES as u64), &mut tokio::io::sink()).await
        };
        let _ = timeout(Duration::from_secs(1), Box::pin(linger)).await;
    }
}

pub fn frame(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = frame.len() - 4;
    ensure!(length <= MAX_BYTES, "a message of {length} bytes is over the limit of {MAX_BYTES}");
    frame[..4].copy_from_slice(&u32::try_from(length)?.to_be_bytes());
    Ok(frame)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// What is read when `bytes` come through a pipe that holds `width` at a time.
    fn received(bytes: &[u8], width: usize) -> (Vec<String>, String) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let (mut near, far) = tokio::io::duplex(width);
        let write = async move { drop(near.write_all(bytes).await) };
        let read = async {
            let (mut framed, mut messages) = (Framed::new(far, 100), Vec::new());
            loop {
                match framed.receive().await {
                    Ok(message) => messages.push(message),
                    Err(error) => return (messages, error.to_string()),
                }
            }
        };
        runtime.block_on(async { tokio::join!(write, read).1 })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_come_whole_however_they_are_cut_until_one_is_too_long(
            messages in prop::collection::vec("\\PC{0,9}", 0..5), width in 1..50usize, length in 101..=u32::MAX,
        ) {
            let mut bytes: Vec<u8> = messages.iter().flat_map(|one| frame(one).unwrap()).collect();
            bytes.extend(length.to_be_bytes());
            let (read, error) = received(&bytes, width);
            prop_assert_eq!(read, messages);
            prop_assert!(error.contains("over the limit of 100"), "{}", error);
        }
    }
}
