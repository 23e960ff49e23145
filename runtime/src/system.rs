//! The calls that only some operating systems have. Elsewhere they do nothing.
#![cfg_attr(not(target_os = "linux"), allow(unused_variables))]

use memmap2::Mmap;

/// Lets the system take back some pages of a mapped file.
pub(crate) fn forget(file: &Mmap, start: usize, bytes: usize) {
    // SAFETY: the mapping is read-only and of a file, so the pages read back unchanged. The advice
    // only saves memory, so its failure does not matter.
    #[cfg(unix)]
    let _ =
        unsafe { file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, bytes) };
}

/// Asks for huge pages behind all of a mapping. The advice may fail without harm.
pub(crate) fn prefer_huge_pages(mapping: &[u8]) {
    // SAFETY: this advice changes no contents.
    #[cfg(target_os = "linux")]
    unsafe {
        let start = mapping.as_ptr().cast_mut().cast();
        libc::madvise(start, mapping.len(), libc::MADV_HUGEPAGE);
    }
}

/// Asks to use the tiles of AMX, and says whether this process may.
#[cfg(target_arch = "x86_64")]
pub(crate) fn grants_tiles() -> bool {
    cfg_select! {
        target_os = "linux" => {
            const REQUEST_PERMISSION: libc::c_long = 0x1023;
            const TILE_DATA: libc::c_long = 18;
            // SAFETY: the request takes no memory of ours.
            unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
        }
        _ => false,
    }
}
