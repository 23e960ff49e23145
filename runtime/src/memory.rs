//! Host memory: a program's mapped weights, and a context's buffers.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapRaw};
use tensorkiln_ir::Plan;

use crate::{Error, system};

/// The bytes of a program's constants, laid out as its plan says.
#[derive(Clone, Debug)]
pub struct Weights {
    map: Arc<Mmap>,
    range: Range<usize>,
    file_backed: bool,
}

impl Weights {
    /// The part `range` of an anonymous mapping. It starts at a multiple of [`Plan::ALIGNMENT`].
    pub fn in_memory(map: Arc<Mmap>, range: Range<usize>) -> Self {
        Weights {
            map,
            range,
            file_backed: false,
        }
    }

    /// The part `range` of a mapped file, whose pages are let go once a GPU has them.
    pub fn in_file(map: Arc<Mmap>, range: Range<usize>) -> Self {
        Weights {
            map,
            range,
            file_backed: true,
        }
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        self.map.get(self.range.clone()).unwrap_or_default()
    }

    /// Says that `range` will not be read again soon.
    pub(crate) fn release(&self, range: Range<usize>) {
        if self.file_backed {
            system::forget(&self.map, self.range.start + range.start, range.len());
        }
    }
}

/// Zeroed memory, aligned as a file's pages are. Pages that are never touched cost nothing.
pub(crate) fn anonymous(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapMut::map_anon(bytes)?;
    // Small buffers would waste most of a huge page.
    if bytes >= 8 << 20 {
        system::prefer_huge_pages(&map);
    }
    Ok(map)
}

/// Zeroed memory that kernels reach by address.
#[derive(Debug)]
pub(crate) struct Memory {
    address: *mut u8,
    bytes: usize,
    /// Unless the memory is a GPU's.
    _map: Option<MmapRaw>,
}

impl Memory {
    pub(crate) fn new(bytes: usize) -> Result<Self, Error> {
        // Vector loads may run past the end of a buffer.
        let map = anonymous(bytes + Plan::ALIGNMENT).map(MmapRaw::from);
        let map =
            map.map_err(|error| Error::Memory(format!("{bytes} bytes on the host: {error}")))?;
        Ok(Memory {
            address: map.as_mut_ptr(),
            bytes,
            _map: Some(map),
        })
    }

    /// # Safety
    /// The memory outlives every use of this, and is zeroed, aligned and padded as `new` has it.
    pub(crate) unsafe fn borrowed(address: *mut u8, bytes: usize) -> Self {
        Memory {
            address,
            bytes,
            _map: None,
        }
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.address
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is this long, and kernels write it only while its context is
        // borrowed mutably.
        unsafe { std::slice::from_raw_parts(self.address(), self.bytes) }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.bytes) }
    }
}
