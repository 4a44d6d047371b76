//! Counts every instruction by its address, without disturbing the machine.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use super::cpu::Cpu;
use super::die;

pub struct Profile {
    /// By whether a guest ran, and where.
    ticks: HashMap<(bool, u64), u64>,
    output: File,
}

impl Profile {
    /// Begins a window, whose counts will replace those of the last.
    pub fn open() -> Option<Self> {
        let path = std::env::var_os("LAB_PROFILE")?;
        let output = File::create(&path)
            .unwrap_or_else(|error| die(format!("cannot create {path:?}: {error}")));
        Some(Self { ticks: HashMap::new(), output })
    }

    #[cold]
    pub fn count(&mut self, cpu: Cpu) {
        *self.ticks.entry((cpu.in_guest(), cpu.rip())).or_default() += 1;
    }

    /// Writes lines of `host|guest ADDRESS TICKS`.
    pub fn close(self) {
        let write = || -> io::Result<()> {
            let mut output = BufWriter::new(&self.output);
            for (&(in_guest, address), ticks) in &self.ticks {
                let side = if in_guest { "guest" } else { "host" };
                writeln!(output, "{side} {address:x} {ticks}")?;
            }
            output.flush()
        };
        write().unwrap_or_else(|error| die(format!("cannot write the profile: {error}")));
    }
}
