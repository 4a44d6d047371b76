//! The functions of one program or library, inlined ones too.

use std::cell::OnceCell;
use std::collections::HashMap;

use addr2line::Loader;
use object::{
    Object, ObjectSection, ObjectSegment, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
    SectionFlags, SymbolKind, SymbolScope, elf,
};

use super::files::{Elf, MappedFile};
use super::table::{Binding, Symbol, SymbolTable, demangle};
use super::unwind::CallFrames;

pub struct Binary {
    file: MappedFile,
    debug_file: Option<MappedFile>,
    /// The offset, the size and the address of each segment.
    segments: Vec<[u64; 3]>,
    // A sample may need one of these and not the others.
    symbols: OnceCell<SymbolTable>,
    dwarf: OnceCell<Option<Loader>>,
    call_frames: OnceCell<Option<CallFrames>>,
}

/// The symbols of a file's code, from both of its tables.
pub fn functions<'a>(file: &'a Elf) -> impl Iterator<Item = Symbol> + 'a {
    file.symbols().chain(file.dynamic_symbols()).filter_map(|symbol| {
        let flags = file.section_by_index(symbol.section_index()?).ok()?.flags();
        let is_code = matches!(flags, SectionFlags::Elf { sh_flags, .. } if sh_flags.contains(elf::SHF_EXECINSTR));
        let is_wanted = match symbol.kind() {
            SymbolKind::Text | SymbolKind::Data => true,
            // These are the labels of assembly code.
            SymbolKind::Unknown | SymbolKind::Label => symbol.scope() != SymbolScope::Linkage,
            _ => false,
        };
        let name = symbol.name_bytes().ok().filter(|name| is_code && is_wanted && !name.is_empty())?;
        let binding = match (symbol.is_weak(), symbol.is_global()) {
            (true, _) => Binding::Weak,
            (_, true) => Binding::Global,
            _ => Binding::Local,
        };
        let name = String::from_utf8_lossy(name).into();
        Some(Symbol { start: symbol.address(), size: symbol.size(), binding, name })
    })
}

/// The stubs through which a file calls others, each named for the slot that it jumps through.
fn stubs(file: &Elf, functions: &[Symbol]) -> Vec<Symbol> {
    const JUMP: [u8; 2] = [0xff, 0x25];
    const JUMP_SIZE: usize = 6;
    let slots: HashMap<_, _> = file.dynamic_relocations().into_iter().flatten().collect();
    let target_of = |slot| -> Option<String> {
        let relocation = slots.get(&slot)?;
        if let RelocationTarget::Symbol(index) = relocation.target() {
            return Some(
                file.dynamic_symbol_table()?.symbol_by_index(index).ok()?.name().ok()?.into(),
            );
        }
        let resolvers =
            functions.iter().filter(|symbol| symbol.start == relocation.addend().cast_unsigned());
        resolvers
            .rev()
            .max_by_key(|symbol| symbol.merit())
            .map(|symbol| symbol.name.as_ref().into())
    };
    let mut stubs = Vec::new();
    for name in [".plt", ".plt.sec", ".plt.got"] {
        let Some(section) = file.section_by_name(name) else { continue };
        let code = section.data().unwrap_or_default();
        // Only a stub with no ENDBR64 and no lazy half is short.
        let size = if code.starts_with(&JUMP) { 8 } else { 16 };
        for (index, stub) in code.chunks(size).enumerate() {
            let start = section.address().wrapping_add((index * size) as u64);
            let target = stub.windows(JUMP_SIZE).enumerate().find_map(|(offset, bytes)| {
                let distance = i32::from_le_bytes(bytes.strip_prefix(&JUMP)?.try_into().ok()?);
                target_of(
                    start
                        .wrapping_add((offset + JUMP_SIZE) as u64)
                        .wrapping_add_signed(distance.into()),
                )
            });
            let name = target.map_or(name.into(), |target| format!("{target}@plt").into());
            stubs.push(Symbol { start, size: size as u64, binding: Binding::Global, name });
        }
    }
    stubs
}

impl Binary {
    pub fn new(file: MappedFile, debug_file: Option<MappedFile>) -> Option<Self> {
        let segments = (file.elf()?.segments())
            .map(|segment| [segment.file_range().0, segment.file_range().1, segment.address()])
            .collect();
        let (symbols, dwarf, call_frames) = Default::default();
        Some(Self { file, debug_file, segments, symbols, dwarf, call_frames })
    }

    /// The address that the linker gave to this offset in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|&[start, size, address]| {
            offset.checked_sub(start).filter(|&within| within < size)?.checked_add(address)
        })
    }

    pub fn function_at(&self, address: u64) -> Option<String> {
        let read = || {
            let files = Vec::from_iter(
                self.debug_file.iter().chain([&self.file]).filter_map(MappedFile::elf),
            );
            let mut symbols = Vec::from_iter(files.iter().flat_map(functions));
            symbols.extend(files.last().map(|file| stubs(file, &symbols)).unwrap_or_default());
            SymbolTable::new(symbols)
        };
        self.symbols.get_or_init(read).name_at(address).map(demangle)
    }

    /// The functions that were inlined at an address, from the innermost.
    pub fn inlined_at(&self, address: u64) -> Vec<String> {
        let load = || {
            let has_dwarf =
                |file: &&MappedFile| file.elf().is_some_and(|elf| elf.has_debug_symbols());
            Loader::new(&self.debug_file.iter().chain([&self.file]).find(has_dwarf)?.path).ok()
        };
        let dwarf = self.dwarf.get_or_init(load).as_ref();
        let Some(mut frames) = dwarf.and_then(|dwarf| dwarf.find_frames(address).ok()) else {
            return Vec::new();
        };
        let mut names = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            names.push(
                frame.function.and_then(|function| Some(demangle(&function.raw_name().ok()?))),
            );
        }
        // The last is the function that holds them all.
        names.pop();
        names.into_iter().flatten().collect()
    }

    pub fn call_frames(&self) -> Option<&CallFrames> {
        let read = || {
            Some(CallFrames::new(
                &self.file.elf()?,
                self.debug_file.as_ref().and_then(MappedFile::elf),
            ))
        };
        self.call_frames.get_or_init(read).as_ref()
    }
}
