//! Putting pieces of a stream back in order, whatever order they come in and however often.

/// Of the bytes in order, and again of those that wait for a gap to fill.
pub(crate) const MAX_BYTES: usize = 128 << 10;
const MAX_EARLY_PIECES: usize = 256;

#[derive(Default)]
pub(crate) struct Reassembly {
    /// The position of the first of `bytes`. Positions wrap, as TCP's do.
    start: Option<u32>,
    /// Until then, a piece from before `start` moves it back.
    is_anchored: bool,
    bytes: Vec<u8>,
    early: Vec<(u32, Vec<u8>)>,
    early_bytes: usize,
}

impl Reassembly {
    pub(crate) fn from_zero() -> Self {
        Self { start: Some(0), is_anchored: true, ..Self::default() }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The position of the next byte that is due.
    pub(crate) fn end(&self) -> Option<u32> {
        Some(self.start?.wrapping_add(self.bytes.len() as u32))
    }

    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len().max(self.early_bytes) >= MAX_BYTES || self.early.len() >= MAX_EARLY_PIECES
    }

    pub(crate) fn weight(&self) -> usize {
        self.bytes.capacity() + self.early_bytes + 32 * self.early.capacity()
    }

    /// Says where the stream begins.
    pub(crate) fn anchor(&mut self, start: u32) {
        if !std::mem::replace(&mut self.is_anchored, true) && self.start != Some(start) {
            self.restart_at(start);
        }
    }

    /// What doesn't fit is dropped. Says whether the bytes in order have changed.
    pub(crate) fn add(&mut self, position: u32, piece: &[u8]) -> bool {
        let before = (self.start, self.bytes.len());
        let back = self.start.get_or_insert(position).wrapping_sub(position) as usize;
        // A keepalive is one byte from before the start.
        if !self.is_anchored && (1..MAX_BYTES).contains(&back) && piece.len() > 1 {
            self.restart_at(position);
        }
        if self.append(position, piece) {
            self.append_early();
        } else if !self.is_full()
            && !self.early.iter().any(|(at, old)| *at == position && old.len() >= piece.len())
        {
            self.early_bytes += piece.len();
            self.early.push((position, piece.to_vec()));
        }
        before != (self.start, self.bytes.len())
    }

    /// Forgets all but the last `kept` bytes.
    pub(crate) fn discard(&mut self, kept: usize) {
        let count = self.bytes.len().saturating_sub(kept);
        self.start = self.start.map(|start| start.wrapping_add(count as u32));
        (self.bytes, self.is_anchored) = (self.bytes[count..].to_vec(), true);
    }

    /// Gives up on the first gap, and on the bytes before it. Says whether there was one.
    pub(crate) fn skip_gap(&mut self) -> bool {
        let end = self.end().unwrap_or_default();
        let next = self.early.iter().map(|(at, _)| *at).min_by_key(|at| at.wrapping_sub(end));
        let Some(next) = next else { return false };
        (self.start, self.is_anchored) = (Some(next), true);
        self.bytes.clear();
        self.append_early();
        true
    }

    fn restart_at(&mut self, start: u32) {
        if let Some(old) = self.start.replace(start).filter(|_| !self.bytes.is_empty()) {
            self.early_bytes += self.bytes.len();
            self.early.push((old, std::mem::take(&mut self.bytes)));
        }
    }

    /// Says whether it is done with, which it isn't if a gap comes first.
    fn append(&mut self, position: u32, piece: &[u8]) -> bool {
        let overlap = self.end().unwrap_or(position).wrapping_sub(position).cast_signed();
        let Ok(overlap) = usize::try_from(overlap) else { return false };
        if self.bytes.len() < MAX_BYTES {
            self.bytes.extend_from_slice(piece.get(overlap..).unwrap_or_default());
        }
        true
    }

    fn append_early(&mut self) {
        let end = self.end().unwrap_or_default();
        let mut early = std::mem::take(&mut self.early);
        early.sort_by_key(|(at, _)| at.wrapping_sub(end).cast_signed());
        early.retain(|(at, piece)| !self.append(*at, piece));
        self.early_bytes = early.iter().map(|(_, piece)| piece.len()).sum();
        self.early = early;
    }
}
