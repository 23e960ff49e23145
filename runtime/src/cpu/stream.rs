//! Prefetching, spread evenly through a microkernel's arithmetic.

const LINE: usize = 64;
const PAGE: usize = 4096;
/// How many runs of memory are fetched side by side. A core reads four pages at once about 1.5
/// times as fast as it reads one after the other.
const WAYS: usize = 4;

/// Memory that is about to be read. Its addresses are only ever hints.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream {
    /// The next line of the first run, and where that run ends.
    next: usize,
    stop: usize,
    /// The distance between runs.
    gap: usize,
    /// Nothing from here on is fetched.
    end: usize,
    /// How many bytes are overdue, and how many more fall due at each tick.
    due: isize,
    pace: isize,
}

impl Stream {
    /// What is read once the present work is done: up to four `runs` of so many `bytes`.
    #[inline]
    pub fn next(start: *const u8, bytes: usize, runs: usize, stride: usize) -> Self {
        Stream {
            next: start.addr(),
            stop: usize::MAX,
            gap: if runs == 1 { bytes / WAYS } else { stride },
            end: start.addr() + (runs - 1) * stride + bytes,
            ..Stream::default()
        }
    }

    /// Memory that is read from now on, in order. The stream stays four pages ahead.
    pub fn ahead(start: *const u8, bytes: usize) -> Self {
        let next = start.addr() / PAGE * PAGE;
        Stream {
            next,
            stop: next + PAGE,
            gap: PAGE,
            end: start.addr() + bytes,
            ..Stream::default()
        }
    }

    /// Notes that the reader of a stream that stays ahead is at `address`.
    #[inline]
    pub fn reach(&mut self, address: *const u8) {
        let fetched = self.stop - PAGE + WAYS * (PAGE - (self.stop - self.next));
        self.due = (address.addr() + WAYS * PAGE) as isize - fetched as isize;
    }

    /// Spreads the next `bytes` over so many `ticks`.
    #[inline]
    pub fn spread(&mut self, bytes: usize, ticks: usize) {
        self.pace = (bytes as u32).div_ceil(ticks.max(1) as u32) as isize;
    }

    /// Fetches what has fallen due.
    #[inline(always)]
    pub fn tick(&mut self) {
        self.due += self.pace;
        while self.due > 0 {
            for way in 0..WAYS {
                prefetch((self.next + way * self.gap).min(self.end - 1));
            }
            self.due -= (WAYS * LINE) as isize;
            self.next += LINE;
            if self.next == self.stop {
                self.next += (WAYS - 1) * PAGE;
                self.stop += WAYS * PAGE;
            }
        }
    }
}

#[inline(always)]
fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_address));
    }
}
