//! Turns the emulator's counts of instructions by address into counts by symbol.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, bail};
use object::{Object, ObjectSymbol, SymbolKind};
use tempfile::NamedTempFile;

use crate::Config;
use crate::build::{Kernel, Lending};
use crate::host_kernel::HostKernel;

/// Only these come over the slow serial port. The kernel's own are in its file.
pub const LIST_MODULE_SYMBOLS: &str = r"grep -E ' [tT] [^.].*\[' /proc/kallsyms";

const KERNEL_SPACE: u64 = 1 << 63;
const ROWS_SHOWN: usize = 40;

pub fn within_window(command: &str) -> String {
    format!(
        "lab-agent open-profile; ({command}\n); status=$?; lab-agent close-profile; exit $status"
    )
}

/// Exact counts of instructions. It displays as a table of the largest.
pub struct Profile {
    /// Ticks, and the side and the symbol that took them, from the most.
    pub rows: Vec<(u64, String)>,
}

pub struct Profiler {
    counts: NamedTempFile,
    host_kernel: PathBuf,
    guest_kernel: PathBuf,
}

type Symbols = BTreeMap<u64, String>;

impl Profiler {
    pub fn new(config: &Config, host: &HostKernel) -> Result<Self> {
        let HostKernel::Own(host) = host else { bail!("only the lab's own kernel is profiled") };
        Ok(Self {
            counts: NamedTempFile::new()?,
            host_kernel: host.vmlinux(config.lending()),
            guest_kernel: Kernel::build(config.guest_linux)?.vmlinux(Lending::Without),
        })
    }

    pub fn counts_file(&self) -> &Path {
        self.counts.path()
    }

    /// A guest's kernel is taken to be the lab's.
    pub fn read(&self, module_symbols: &str) -> Result<Profile> {
        let (mut host, guest) = (functions(&self.host_kernel)?, functions(&self.guest_kernel)?);
        for line in module_symbols.lines() {
            if let [address, _, name, module] = line.split_whitespace().collect::<Vec<_>>()[..] {
                host.insert(u64::from_str_radix(address, 16)?, format!("{name} {module}"));
            }
        }
        let mut totals = HashMap::<String, u64>::new();
        for line in fs::read_to_string(&self.counts)?.lines() {
            let [side, address, ticks] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            let address = u64::from_str_radix(address, 16)?;
            let symbols = if side == "host" { &host } else { &guest };
            let symbol = symbols.range(KERNEL_SPACE.min(address)..=address).next_back();
            let name = symbol.map_or("(user space)", |(_, name)| name);
            *totals.entry(format!("{side:5}  {name}")).or_default() += ticks.parse::<u64>()?;
        }
        let mut rows: Vec<_> = totals.into_iter().map(|(name, ticks)| (ticks, name)).collect();
        rows.sort_by(|first, second| second.cmp(first));
        Ok(Profile { rows })
    }
}

fn functions(kernel: &Path) -> Result<Symbols> {
    let bytes = fs::read(kernel).with_context(|| format!("cannot read {kernel:?}"))?;
    let file = object::File::parse(&*bytes)?;
    let code = file.symbols().filter(|symbol| symbol.kind() != SymbolKind::Data);
    Ok(code.filter_map(|symbol| Some((symbol.address(), symbol.name().ok()?.into()))).collect())
}

impl fmt::Display for Profile {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total: u64 = self.rows.iter().map(|(ticks, _)| ticks).sum();
        let host = self.rows.iter().filter(|(_, name)| name.starts_with("host"));
        let in_host: u64 = host.map(|(ticks, _)| ticks).sum();
        writeln!(out, "{total} emulated instructions, {in_host} of them outside guests")?;
        self.rows.iter().take(ROWS_SHOWN).try_for_each(|(ticks, name)| {
            writeln!(out, "{ticks:12} {:5.1}%  {name}", 100.0 * *ticks as f64 / total as f64)
        })
    }
}
