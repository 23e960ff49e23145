//! Turns the bytes of a reply into text that never has to be taken back.

/// Holds back the start of a character, and anything that may turn out to be a marker.
#[derive(Debug, Default)]
pub struct Writer {
    bytes: Vec<u8>,
    held: String,
}

impl Writer {
    /// Adds `bytes`, and gives the text that is now certain. If one of `markers` has appeared, the
    /// text ends before it, and its index comes too.
    pub fn write(&mut self, bytes: &[u8], markers: &[String]) -> (String, Option<usize>) {
        self.bytes.extend(bytes);
        let last = self
            .bytes
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.bytes.len() - usize::from(unfinished) * last.len();
        self.held += &String::from_utf8_lossy(self.bytes.drain(..whole).as_slice());

        let find = |(index, marker): (usize, &String)| Some((self.held.find(marker)?, index));
        let found = markers.iter().enumerate().filter_map(find).min();
        let may_start = |&at: &usize| markers.iter().any(|m| m.starts_with(&self.held[at..]));
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let end = found.map(|(at, _)| at).or_else(|| starts.find(may_start));
        let text = self.held.drain(..end.unwrap_or(self.held.len())).collect();
        (text, found.map(|(_, index)| index))
    }

    /// Adds `bytes`, and gives nothing yet.
    pub fn hold(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    /// All that was held back.
    pub fn finish(&mut self) -> String {
        let Writer { bytes, held } = std::mem::take(self);
        held + &String::from_utf8_lossy(&bytes)
    }
}
