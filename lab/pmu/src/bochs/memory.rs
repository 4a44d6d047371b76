//! The emulated machine's physical memory.

use super::binary::Function;
use crate::model::trace::Memory;

// SAFETY: the signature is that of the mangled name. The memory's methods are static.
static DMA_READ: Function<unsafe extern "C" fn(u64, u32, *mut u8)> =
    unsafe { Function::new(c"_ZN8BX_MEM_C19dmaReadPhysicalPageEmjPh") };
// SAFETY: as above.
static DMA_WRITE: Function<unsafe extern "C" fn(u64, u32, *const u8)> =
    unsafe { Function::new(c"_ZN8BX_MEM_C20dmaWritePhysicalPageEmjPh") };

pub fn resolve() {
    DMA_READ.resolve();
    DMA_WRITE.resolve();
}

/// Accesses memory as a device does. That involves no CPU, so it cannot fault or reach a hook.
pub struct Dma;

impl Memory for Dma {
    fn read(&mut self, address: u64) -> u64 {
        let mut bytes = [0; 8];
        // SAFETY: the buffer has that length.
        unsafe { DMA_READ.original()(address, 8, bytes.as_mut_ptr()) };
        u64::from_le_bytes(bytes)
    }

    fn write(&mut self, address: u64, byte: u8) {
        // SAFETY: Bochs only reads the one byte.
        unsafe { DMA_WRITE.original()(address, 1, &raw const byte) };
    }
}
