//! An agent's end. This runs in the guest.

use std::arch::asm;
use std::fs::File;
use std::io::{self, IoSlice, PipeReader};
use std::os::unix::fs::FileExt;

use nix::fcntl::{SpliceFFlags, vmsplice};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::PAGE_SIZE;

pub struct Link {
    port: u16,
    page: &'static mut [u8],
    frame: u32,
    /// A pipe that holds a reference to the page, so that the kernel never moves it.
    _pin: PipeReader,
}

impl Link {
    pub fn open(port: u16) -> io::Result<Self> {
        // SAFETY: a fresh anonymous mapping, which is never unmapped and has no other reference.
        // It is shared so that a fork does not leave us with a copy elsewhere.
        let page = unsafe {
            let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
            let start = libc::mmap(
                std::ptr::null_mut(),
                PAGE_SIZE,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            std::slice::from_raw_parts_mut(start.cast::<u8>(), PAGE_SIZE)
        };
        let (pin, writer) = io::pipe()?;
        // SAFETY: the page is never freed, and nobody reads the pipe, so it may change freely.
        unsafe { vmsplice(&writer, &[IoSlice::new(page)], SpliceFFlags::empty()) }?;

        // SAFETY: this only changes which ports the process may use.
        if unsafe { libc::ioperm(port.into(), size_of::<u32>() as _, 1) } != 0 {
            return Err(io::Error::other(format!("ioperm: {}", io::Error::last_os_error())));
        }
        Ok(Self { port, frame: frame_of(page)?, page, _pin: pin })
    }

    pub fn call<R: DeserializeOwned>(&mut self, request: &impl Serialize) -> io::Result<R> {
        postcard::to_slice(request, self.page).map_err(io::Error::other)?;
        // SAFETY: the port is ours, and the VMM touches only the page, whose address the block is
        // given so that the compiler expects that.
        unsafe {
            asm!("out dx, eax /* {0} */", in(reg) self.page.as_mut_ptr(), in("dx") self.port, in("eax") self.frame, options(nostack, preserves_flags));
        }
        postcard::from_bytes(self.page).map_err(io::Error::other)
    }
}

/// See `Documentation/admin-guide/mm/pagemap.rst`.
fn frame_of(page: &[u8]) -> io::Result<u32> {
    const FRAME_BITS: u64 = (1 << 55) - 1;
    let mut entry = [0; size_of::<u64>()];
    let offset = page.as_ptr().addr() / PAGE_SIZE * entry.len();
    File::open("/proc/self/pagemap")
        .and_then(|pagemap| pagemap.read_exact_at(&mut entry, offset as u64))
        .map_err(|error| io::Error::other(format!("/proc/self/pagemap: {error}")))?;
    (u64::from_ne_bytes(entry) & FRAME_BITS).try_into().map_err(io::Error::other)
}
