//! The two outputs of `vmm-passthrough trace`.

use std::fmt::Display;
use std::io::{self, BufWriter, Read, Write};

use super::{Error, Source, Summary, read, read_runs};
use crate::Run;

/// Prints a heading and a line for each run of a recording that [`read_runs`] can read.
pub fn print_timeline(input: impl Read, out: impl Write) -> Result<Summary, Error> {
    let mut out = BufWriter::new(out);
    let mut has_heading = false;
    let summary = read_runs(input, |source, run| {
        // It waits for the first run, so that input that is refused prints nothing.
        if !std::mem::replace(&mut has_heading, true) {
            print_row(&mut out, [&"CPU", &"MODE", &"CR3", &"VMCS", &"START", &"END", &"CYCLES"])?;
        }
        print_run(&mut out, source, run)
    })?;
    out.flush().map_err(Error::Write)?;
    Ok(summary)
}

/// Prints `NAME=N` for each kind of packet in a recording, and then their sum as `ALL=N`.
pub fn print_counts(input: impl Read, mut out: impl Write) -> Result<Summary, Error> {
    let summary = read(input, None)?;
    let counts = summary.counts();
    let lines = counts.iter().chain([("ALL", counts.total())]);
    let text: String = lines.map(|(name, count)| format!("{name}={count}\n")).collect();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(Error::Write)?;
    Ok(summary)
}

fn print_run(out: &mut impl Write, source: Source, run: Run) -> io::Result<()> {
    let mode = if run.non_root { "guest" } else { "host" };
    let cr3 = format!("{:#x}", run.cr3);
    let vmcs = run.vmcs.map_or_else(|| "-".into(), |vmcs| format!("{vmcs:#x}"));
    let cycles = run.cycles.map_or_else(|| "-".into(), |cycles| cycles.to_string());
    print_row(out, [&source, &mode, &cr3, &vmcs, &run.start, &run.end, &cycles])
}

fn print_row(out: &mut impl Write, row: [&dyn Display; 7]) -> io::Result<()> {
    let [cpu, mode, cr3, vmcs, start, end, cycles] = row;
    writeln!(out, "{cpu:<4} {mode:<5} {cr3:>13} {vmcs:>13} {start:>17} {end:>17} {cycles:>10}")
}
