//! Multiboot 1, for 32-bit ELF kernels such as those of kvm-unit-tests.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestAddress, GuestMemoryError, GuestMemoryMmap};

use super::layout;

const HEADER_MAGIC: u32 = 0x1bad_b002;
/// The value of EAX at the entry, when EBX points to the information.
pub const LOADER_MAGIC: u32 = 0x2bad_b002;
const SEARCHED_BYTES: usize = 8192;

/// The low half of a header's flags is what a loader must do or refuse. These are the aligning of
/// modules and the sizes of memory.
const SUPPORTED_DEMANDS: u32 = 0b11;

pub fn check_header(file: &File) -> Result<(), &'static str> {
    let mut start = [0; SEARCHED_BYTES];
    file.read_at(&mut start, 0).map_err(|_| "it cannot be read")?;
    let words: Vec<_> = start.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let is_header = |words: &&[u32]| {
        words[0] == HEADER_MAGIC
            && words.iter().fold(0, |sum: u32, &word| sum.wrapping_add(word)) == 0
    };
    let header = words
        .windows(3)
        .find(is_header)
        .ok_or("it is a 32-bit ELF file with no Multiboot 1 header")?;
    if header[1] & 0xffff & !SUPPORTED_DEMANDS != 0 {
        return Err("its Multiboot header demands a video mode, or something unknown");
    }
    Ok(())
}

/// Fills in the information, at [`layout::ZERO_PAGE`]. The initramfs, if any, is the one module.
pub fn write_information(
    memory: &GuestMemoryMmap,
    memory_size: u64,
    module: Range<u64>,
) -> Result<(), GuestMemoryError> {
    const HAS_MEMORY_CMDLINE_AND_MODULES: u64 = 1 << 0 | 1 << 2 | 1 << 3;
    const MODULES: u64 = layout::ZERO_PAGE + 0x100;

    let write = |address: u64, words: &[u64]| {
        let bytes =
            words.iter().flat_map(|word| word.to_le_bytes().into_iter().take(size_of::<u32>()));
        memory.write_slice(&bytes.collect::<Vec<_>>(), GuestAddress(address))
    };
    let (lower_kib, upper_kib) =
        (layout::FIRMWARE >> 10, (memory_size.min(layout::DEVICE_GAP) - layout::KERNEL) >> 10);
    let (boot_device, module_count) = (0, (!module.is_empty()).into());
    write(MODULES, &[module.start, module.end])?;
    write(
        layout::ZERO_PAGE,
        &[
            HAS_MEMORY_CMDLINE_AND_MODULES,
            lower_kib,
            upper_kib,
            boot_device,
            layout::CMDLINE,
            module_count,
            MODULES,
        ],
    )
}
