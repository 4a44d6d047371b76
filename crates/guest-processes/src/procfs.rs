//! What `/proc` says of the processes that exist, and of the kernel.

use std::fs;

use crate::update::{path, text};
use crate::{Event, Mapping, Update};

/// So that any update fits a page.
const SYMBOLS_PER_UPDATE: usize = 3000;

/// Of a PID, or of `self`.
pub fn executable_mappings(process: &str) -> Vec<Mapping> {
    let parse = |line: &[u8]| {
        let number = |digits| u64::from_str_radix(digits, 16).ok();
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut word = || str::from_utf8(fields.next()?).ok();
        let (range, permissions, offset) = (word()?, word()?, word()?);
        let (start, end) = range.split_once('-').filter(|_| permissions.contains('x'))?;
        Some(Mapping {
            start: number(start)?,
            length: number(end)?.checked_sub(number(start)?)?,
            file_offset: number(offset)?,
            path: path(fields.nth(2)?.trim_ascii_start()),
            build_id: Vec::new(),
        })
    };
    // It may have ended.
    let maps = fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
    maps.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

pub fn existing_processes() -> Vec<Event> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut events = Vec::new();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()) {
        let Ok(name) = fs::read(format!("/proc/{pid}/comm")) else { continue };
        events.push(Event::Named { pid, name: text(name.trim_ascii_end()), by_exec: true });
        let mappings = executable_mappings(&pid.to_string());
        events.extend(mappings.into_iter().map(|mapping| Event::Mapped { pid, mapping }));
    }
    events
}

/// The modules that are loaded, each as the tag that ends its symbols' lines.
pub fn module_tags() -> Vec<String> {
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    modules.lines().filter_map(|line| Some(format!("[{}]", line.split(' ').next()?))).collect()
}

/// The kernel's functions whose lines are wanted.
pub fn kernel_symbols(is_wanted: impl Fn(&str) -> bool) -> Vec<Update> {
    let is_code = |line: &&str| matches!(line.split(' ').nth(1), Some("t" | "T" | "w" | "W"));
    let symbols = fs::read_to_string("/proc/kallsyms").unwrap_or_default();
    let lines = symbols.lines().filter(is_code).filter(|line| is_wanted(line));
    in_chunks(lines).into_iter().map(Update::KernelSymbols).collect()
}

/// Joins lines into as few texts as will each fit an update.
pub fn in_chunks(lines: impl Iterator<Item: AsRef<str>>) -> Vec<String> {
    let mut chunks = Vec::<String>::new();
    for line in lines {
        let line = line.as_ref();
        match chunks.last_mut().filter(|chunk| chunk.len() + line.len() < SYMBOLS_PER_UPDATE) {
            Some(chunk) => chunk.extend([line, "\n"]),
            None => chunks.push(format!("{line}\n")),
        }
    }
    chunks
}
