//! HTTP/2 written frame by frame, since a library's client keeps to the server's limits.

use std::io::{self, Read, Write};

use crate::support::client::Tls;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const FLOW_CONTROL_ERROR: u32 = 3;
pub const REFUSED_STREAM: u32 = 7;

pub struct Frames {
    stream: Tls,
    unsent: Vec<u8>,
}

impl Frames {
    pub fn new(stream: Tls) -> Self {
        let mut frames = Self { stream, unsent: b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec() };
        frames.queue(SETTINGS, 0, 0, &[]);
        frames
    }

    pub fn queue(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        self.unsent.extend([&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat());
    }

    pub fn acknowledge_settings(&mut self) {
        self.queue(SETTINGS, ACK, 0, &[]);
    }

    /// Names and values are under 127 bytes.
    pub fn open(&mut self, stream: u32, headers: &[(&str, &str)], has_body: bool) {
        let sized = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let literals =
            headers.iter().flat_map(|(name, value)| [vec![0], sized(name), sized(value)]);
        let flags = if has_body { END_HEADERS } else { END_HEADERS | END_STREAM };
        self.queue(HEADERS, flags, stream, &Vec::from_iter(literals.flatten()));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all(&std::mem::take(&mut self.unsent))?;
        self.stream.flush()
    }

    /// Returns once the server has read all that was queued.
    pub fn ping(&mut self) -> io::Result<()> {
        self.queue(PING, 0, 0, b"own ping");
        self.flush()?;
        while self.next(PING)?.1 != b"own ping" {}
        Ok(())
    }

    /// The stream, and the error's code.
    pub fn next_reset(&mut self) -> (u32, u32) {
        self.flush().unwrap();
        let (stream, code) = self.next(RST_STREAM).unwrap();
        (stream, u32::from_be_bytes(code.try_into().unwrap()))
    }

    fn next(&mut self, kind: u8) -> io::Result<(u32, Vec<u8>)> {
        loop {
            let mut head = [0; 9];
            self.stream.read_exact(&mut head)?;
            let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            self.stream.read_exact(&mut payload)?;
            if head[3] == kind {
                return Ok((u32::from_be_bytes(*head.last_chunk().unwrap()), payload));
            }
        }
    }
}
