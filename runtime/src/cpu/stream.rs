//! Prefetching, spread evenly through a microkernel's arithmetic.

use super::features::prefers_near_prefetches;

pub const LINE: usize = 64;
const PAGE: usize = 4096;
/// How many runs of memory are fetched side by side. A core reads four pages at once about 1.5
/// times as fast as it reads one after the other.
const WAYS: usize = 4;

/// Memory that is about to be read. Its addresses are only ever hints.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// The next line of the first run, and where that run stops.
    next: usize,
    stop: usize,
    /// The distance to the second run, and to the third.
    gaps: [usize; 2],
    /// Further runs follow the last one, up to here.
    end: usize,
    /// How many bytes are overdue, and how many more fall due at each tick.
    due: isize,
    pace: isize,
    /// Whether lines go to the first cache, or only to the second.
    near: bool,
}

impl Stream {
    /// Four runs of so many `bytes`, which are read once the present work is done.
    #[inline]
    pub fn runs<T>(start: *const T, bytes: usize, gaps: [usize; 2]) -> Self {
        Stream {
            next: start.addr(),
            stop: start.addr() + bytes,
            gaps,
            end: 0,
            due: 0,
            pace: 0,
            near: prefers_near_prefetches(),
        }
    }

    /// One range of memory. A reader that is already within it calls [`reach`](Self::reach).
    #[inline]
    pub fn range(start: *const u8, bytes: usize) -> Self {
        let mut stream = Stream::runs(start, 0, [0; 2]);
        stream.end = start.addr() + bytes;
        stream.turn();
        stream
    }

    /// Moves on to the next four runs.
    #[inline(always)]
    fn turn(&mut self) {
        self.next = self
            .stop
            .wrapping_add(self.gaps[0])
            .wrapping_add(self.gaps[1]);
        let left = self.end.saturating_sub(self.next);
        let run = (left.div_ceil(WAYS * LINE) * LINE).min(PAGE);
        (self.stop, self.gaps) = (self.next.wrapping_add(run), [run, 2 * run]);
        if left == 0 {
            self.due = isize::MIN;
        }
    }

    /// Stays four pages ahead of a reader at `address`.
    #[inline]
    pub fn reach(&mut self, address: *const u8) {
        if self.next < self.end {
            let fetched = self.next + (WAYS - 1) * (self.next + self.gaps[0] - self.stop);
            self.due = (address.addr() + WAYS * PAGE) as isize - fetched as isize;
        }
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
            let [first, third] = [self.next, self.next.wrapping_add(self.gaps[1])];
            let [second, fourth] = [
                first.wrapping_add(self.gaps[0]),
                third.wrapping_add(self.gaps[0]),
            ];
            match self.near {
                true => fetch::<true>(&[first, second, third, fourth]),
                false => fetch::<false>(&[first, second, third, fourth]),
            }
            self.due -= (WAYS * LINE) as isize;
            self.next += LINE;
            if self.next >= self.stop {
                std::hint::cold_path();
                self.turn();
            }
        }
    }
}

#[inline(always)]
pub fn prefetch(address: usize) {
    fetch::<false>(&[address]);
}

/// Fetches some lines into the first cache if they are `NEAR`, or else into the second.
#[inline(always)]
pub fn fetch<const NEAR: bool>(_addresses: &[usize]) {
    #[cfg(target_arch = "x86_64")]
    for &address in _addresses {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = std::ptr::without_provenance(address);
        // SAFETY: a prefetch never faults.
        unsafe {
            match NEAR {
                true => _mm_prefetch::<_MM_HINT_T0>(address),
                false => _mm_prefetch::<_MM_HINT_T1>(address),
            }
        }
    }
}
