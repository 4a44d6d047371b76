//! The decoder against a model of a CPU, against libipt, and against a real recording.

mod damage;
mod files;
mod guests;
mod libipt;
mod packets;
mod recorded;
#[path = "../support/mod.rs"]
mod support;
mod timeline;

use pt_decoder::{Error, Run, Source, Summary, read_runs};
use support::cpu::Cpu;

fn runs_of(cpu: &Cpu) -> Vec<Run> {
    support::decode(cpu.clocks, [&cpu.trace[..]]).0
}

/// The CR3 of each run, and its start and end counted from `origin`.
fn spans(runs: &[Run], origin: u64) -> Vec<(u64, u64, u64)> {
    runs.iter().map(|run| (run.cr3, run.start - origin, run.end - origin)).collect()
}

fn read(file: &[u8]) -> Result<(Vec<(Source, Run)>, Summary), Error> {
    let mut runs = Vec::new();
    let summary = read_runs(file, |source, run| {
        runs.push((source, run));
        Ok(())
    })?;
    Ok((runs, summary))
}

fn runs_from(wanted: Source, runs: &[(Source, Run)]) -> Vec<Run> {
    runs.iter().filter(|(source, _)| *source == wanted).map(|&(_, run)| run).collect()
}
