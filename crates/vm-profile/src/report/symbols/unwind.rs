//! Finds the callers in a copy of a stack, from the call frame information of each file.

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use object::{Object, ObjectSection};
use perf_data::UserStack;

use super::files::Elf;

/// A file's `.eh_frame`, or else its `.debug_frame`, by the addresses that the linker gave.
pub struct CallFrames {
    unwinder: UnwinderX86_64<Vec<u8>>,
}

impl CallFrames {
    pub fn new(file: &Elf, debug_file: Option<Elf>) -> Self {
        let bytes = |file: &Elf, name| {
            Some(file.section_by_name(name)?.uncompressed_data().ok()?.into_owned())
        };
        let range = |name| {
            let section = file.section_by_name(name)?;
            Some(section.address()..section.address().checked_add(section.size())?)
        };
        let sections = ExplicitModuleSectionInfo {
            text_svma: range(".text"),
            got_svma: range(".got"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: bytes(file, ".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: bytes(file, ".eh_frame_hdr"),
            debug_frame: bytes(debug_file.as_ref().unwrap_or(file), ".debug_frame"),
            ..ExplicitModuleSectionInfo::default()
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(Module::new(String::new(), 0..u32::MAX.into(), 0, sections));
        Self { unwinder }
    }
}

#[derive(Default)]
pub struct StackWalker {
    cache: CacheX86_64,
    /// It knows no file, and so follows frame pointers.
    blind: UnwinderX86_64<Vec<u8>>,
}

pub struct Walk<'a> {
    stack: UserStack<'a>,
    registers: UnwindRegsX86_64,
    is_innermost: bool,
}

impl<'a> Walk<'a> {
    pub fn new(stack: UserStack<'a>) -> Self {
        Self {
            stack,
            registers: UnwindRegsX86_64::new(stack.ip, stack.sp, stack.bp),
            is_innermost: true,
        }
    }
}

impl StackWalker {
    /// Leaves the frame at `address` of that file, and returns where it returns to.
    pub fn step(
        &mut self,
        walk: &mut Walk,
        file: Option<&CallFrames>,
        address: u64,
    ) -> Option<u64> {
        let UserStack { sp, bytes, .. } = walk.stack;
        let word_at = |address: u64| {
            let rest = bytes.get(usize::try_from(address.checked_sub(sp)?).ok()?..)?;
            rest.first_chunk().map(|&word| u64::from_le_bytes(word))
        };
        let address = match std::mem::take(&mut walk.is_innermost) {
            true => FrameAddress::from_instruction_pointer(address),
            false => FrameAddress::from_return_address(address)?,
        };
        let unwinder = file.map_or(&self.blind, |file| &file.unwinder);
        let mut read = |address| word_at(address).ok_or(());
        unwinder.unwind_frame(address, &mut walk.registers, &mut self.cache, &mut read).ok()?
    }
}
