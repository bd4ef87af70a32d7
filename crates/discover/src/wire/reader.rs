//! A cursor over bytes, whose every step fails rather than pass their end.

#[derive(Clone, Copy)]
pub(crate) struct ByteReader<'a>(pub(crate) &'a [u8]);

impl<'a> ByteReader<'a> {
    pub(crate) fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// As many of `count` as there are.
    pub(crate) fn take_some(&mut self, count: usize) -> &'a [u8] {
        self.take(count.min(self.0.len())).unwrap_or_default()
    }

    /// A big-endian number of `width` bytes, at most four.
    pub(crate) fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |high, low| high << 8 | usize::from(*low)))
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes([self.u8()?, self.u8()?]))
    }

    /// The bytes that follow a length of `width` bytes.
    pub(crate) fn sized(&mut self, width: usize) -> Option<Self> {
        let length = self.number(width)?;
        self.take(length).map(Self)
    }

    /// The content of a sequence in BER. Takes nothing unless all of it is there.
    pub(crate) fn ber_sequence(&mut self) -> Option<&'a [u8]> {
        let mut rest = *self;
        let length = match *rest.take(2)? {
            [0x30, short @ ..=0x7f] => short.into(),
            [0x30, long @ 0x81..=0x84] => rest.number((long & 7).into())?,
            _ => return None,
        };
        rest.take(length).inspect(|_| *self = rest)
    }

    /// QUIC's variable-length integer.
    pub(crate) fn varint(&mut self) -> Option<u64> {
        let first = self.u8()?;
        let rest = self.take((1 << (first >> 6)) - 1)?;
        Some(rest.iter().fold(u64::from(first & 0x3f), |high, low| high << 8 | u64::from(*low)))
    }

    pub(crate) fn codes(mut self) -> impl Iterator<Item = u16> + 'a {
        std::iter::from_fn(move || self.u16())
    }
}
