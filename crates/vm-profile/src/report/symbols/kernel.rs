//! The functions of a kernel, from a `kallsyms`, a `System.map` or an ELF file.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use super::binary::functions;
use super::files::MappedFile;
use super::table::{Binding, Symbol, SymbolTable, demangle, size_of_last};
use crate::format;

/// What `IA32_LSTAR` points at in Linux.
pub const SYSCALL_ENTRY: &str = "entry_SYSCALL_64";
/// The symbols by which a recording may say where its kernel was put.
const LANDMARKS: [&str; 3] = [SYSCALL_ENTRY, "_text", "_stext"];

pub struct Kernel {
    symbols: SymbolTable,
    landmarks: HashMap<Box<str>, u64>,
}

fn parse_list(text: &str) -> Vec<Symbol> {
    let mut symbols = Vec::from_iter(text.lines().filter_map(|line| {
        let mut words = line.split_ascii_whitespace();
        // A user who may not know the addresses is shown zeroes.
        let start = u64::from_str_radix(words.next()?, 16).ok().filter(|&start| start != 0)?;
        let binding = match words.next()? {
            "T" => Binding::Global,
            "t" => Binding::Local,
            "W" | "w" => Binding::Weak,
            _ => return None,
        };
        Some((Symbol { start, size: 0, binding, name: words.next()?.into() }, words.next()))
    }));
    // The last function of the kernel or of a module does not reach to the next module.
    symbols.sort_by_key(|(symbol, _)| symbol.start);
    for index in 1..symbols.len() {
        if symbols[index - 1].1 != symbols[index].1 {
            symbols[index - 1].0.size = size_of_last(symbols[index - 1].0.start);
        }
    }
    symbols.into_iter().map(|(symbol, _)| symbol).collect()
}

impl Kernel {
    /// Returns `None` if the file names no function.
    pub fn read(path: &Path) -> Option<Self> {
        let mapped = MappedFile::open(path.into());
        let symbols = match mapped.as_ref().and_then(MappedFile::elf) {
            Some(elf) => functions(&elf).collect(),
            None => {
                let mut text = Vec::new();
                format::open(path).ok()?.read_to_end(&mut text).ok()?;
                parse_list(&String::from_utf8_lossy(&text))
            }
        };
        let landmarks = symbols.iter().filter(|symbol| LANDMARKS.contains(&&*symbol.name));
        let landmarks = landmarks.map(|symbol| (symbol.name.clone(), symbol.start)).collect();
        (!symbols.is_empty()).then(|| Self { symbols: SymbolTable::new(symbols), landmarks })
    }

    /// How far KASLR has moved a kernel that had this symbol at this address.
    pub fn slide_to(&self, landmark: &str, address: u64) -> Option<u64> {
        self.landmarks.get(landmark).map(|&here| address.wrapping_sub(here))
    }

    pub fn function_at(&self, address: u64) -> Option<String> {
        self.symbols.name_at(address).map(demangle)
    }
}
