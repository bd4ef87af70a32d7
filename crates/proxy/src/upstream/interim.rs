//! Noticing an HTTP/1.1 service's interim (1xx) responses, which hyper skips.
//!
//! hyper's own callback costs every request four allocations. This costs a look at one byte, and only
//! watches: hyper still decides where each response ends.

use std::sync::Weak;

use hyper::Response;

/// For all of one request's interim responses, of which each counts for at least `LEAST_BYTES`.
const MAX_BYTES: usize = 64 << 10;
const LEAST_BYTES: usize = 256;
const MAX_HEADERS: usize = 100;
const STATUS_AT: usize = "HTTP/1.1 ".len();

pub(crate) trait InterimSink: Send + Sync {
    fn receive(&self, interim: Response<()>);
}

/// Watches the bytes that answer one request.
pub(crate) struct InterimWatch {
    sink: Weak<dyn InterimSink>,
    unparsed: Vec<u8>,
    room: usize,
}

impl InterimWatch {
    pub(crate) fn new(sink: Weak<dyn InterimSink>) -> Self {
        Self { sink, unparsed: Vec::new(), room: MAX_BYTES }
    }

    /// Gives nothing once there is no more to watch for.
    pub(crate) fn after(mut self, bytes: &[u8]) -> Option<Self> {
        if self.unparsed.is_empty() && bytes.get(STATUS_AT).is_some_and(|digit| *digit != b'1') {
            return None;
        }
        self.unparsed.extend_from_slice(bytes);
        loop {
            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(length) = head.parse(&self.unparsed).ok()? else {
                return (self.unparsed.len() < self.room).then_some(self);
            };
            let code = head.code.filter(|code| matches!(code, 100 | 102..200))?;
            self.room = self.room.checked_sub(length.max(LEAST_BYTES))?;
            let mut interim = Response::builder().status(code);
            for header in head.headers {
                interim = interim.header(header.name, header.value);
            }
            self.sink.upgrade()?.receive(interim.body(()).ok()?);
            self.unparsed.drain(..length);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parking_lot::Mutex;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl InterimSink for Mutex<Vec<String>> {
        fn receive(&self, interim: Response<()>) {
            self.lock().push(format!("{} {:?}", interim.status().as_u16(), interim.headers()));
        }
    }

    fn noticed(wire: &str, read_bytes: usize) -> Vec<String> {
        let sink = Arc::<Mutex<Vec<String>>>::default();
        let watch = InterimWatch::new(Arc::<Mutex<Vec<String>>>::downgrade(&sink));
        wire.as_bytes().chunks(read_bytes).try_fold(watch, InterimWatch::after);
        sink.lock().clone()
    }

    #[test]
    fn a_request_gets_256_interim_responses_and_64_kib_of_them() {
        assert_eq!(noticed(&"HTTP/1.1 102 Processing\r\n\r\n".repeat(257), 999).len(), 256);
        let hint = |bytes: usize| format!("HTTP/1.1 103 \r\nl: {}\r\n\r\n", "a".repeat(bytes - 22));
        assert_eq!(noticed(&hint(64 << 10), 9999).len(), 1);
        assert_eq!(noticed(&hint((64 << 10) + 1), 9999).len(), 0);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_what_precedes_the_final_response_is_noticed(count in 0..3usize, code in "101|200|404", read_bytes in 1..200usize) {
            let hint = "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n";
            let wire = format!("{}HTTP/1.1 {code} X\r\n\r\n{hint}", hint.repeat(count));
            prop_assert_eq!(noticed(&wire, read_bytes), vec![r#"103 {"link": "</a>"}"#; count]);
        }
    }
}
