//! The time and the memory of a report of a `perf.data` with stacks, beside those of `perf report`.
//!
//! The recording is made up, with addresses in this program. `PERF` names the perf to run.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;
use std::{env, mem};

use guest_processes::{Mapping, executable_mappings};
use perf_data::kind;
use vm_profile::{Report, SymbolSources};

const STACKS: usize = 10_000;
const DEPTH: usize = 12;
const SAMPLES_PER_ROUND: u64 = 4000;
/// The process's ID and the thread's, as one word.
const TASK: u64 = 7 << 32 | 7;

fn write_record(out: &mut impl Write, kind: u32, words: &[u64], text: &[u8]) -> io::Result<()> {
    const IN_USER_MODE: u64 = 2;
    let mut body = Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    body.extend(text);
    body.resize((body.len() + usize::from(!text.is_empty())).next_multiple_of(8), 0);
    let header = u64::from(kind) | IN_USER_MODE << 32 | (8 + body.len() as u64) << 48;
    out.write_all(&header.to_le_bytes()).and_then(|()| out.write_all(&body))
}

fn write_recording(path: &Path, samples: u64) -> io::Result<()> {
    /// IP, TID, TIME, CALLCHAIN and PERIOD.
    const FIELDS: u64 = 0x127;
    const CONTEXT_USER: u64 = 512_u64.wrapping_neg();
    let Mapping { start, length, file_offset, path: program, .. } =
        executable_mappings("self").remove(0);
    let mut out = BufWriter::new(File::create(path)?);
    out.write_all(&[perf_data::MAGIC, &16_u64.to_le_bytes()].concat())?;
    // The event is the software PMU's cpu-clock.
    write_record(
        &mut out,
        kind::HEADER_ATTR,
        &[64 << 32 | 1, 0, 1000, FIELDS, 0, 0, 0, 0, 1],
        b"",
    )?;
    write_record(&mut out, kind::COMM, &[TASK], b"program")?;
    write_record(
        &mut out,
        kind::MMAP,
        &[TASK, start, length, file_offset],
        program.as_os_str().as_bytes(),
    )?;

    // Each stack shares its outer frames with an earlier one, as in a tree of calls.
    let mut random = fastrand::Rng::with_seed(1);
    let mut stacks = vec![[start; DEPTH]];
    while stacks.len() < STACKS {
        let mut stack = stacks[random.usize(..stacks.len())];
        stack[..random.usize(1..=DEPTH)].fill_with(|| start + random.u64(..length));
        stacks.push(stack);
    }
    for time in 1..=samples {
        let stack = &stacks[random.usize(..STACKS)];
        let fields = [stack[0], TASK, time, 1000, DEPTH as u64 + 1, CONTEXT_USER];
        write_record(&mut out, kind::SAMPLE, &[&fields[..], stack].concat(), b"")?;
        if time % SAMPLES_PER_ROUND == 0 {
            write_record(&mut out, kind::FINISHED_ROUND, &[], b"")?;
        }
    }
    out.flush()
}

/// Prints and returns the seconds, and the most MiB that were resident.
fn measure(name: &str, command: &mut Command) -> io::Result<[f64; 2]> {
    let (start, child) =
        (Instant::now(), command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
    // SAFETY: zeroes are a valid `rusage`, and the call only fills it and the status in.
    let (status, usage) = unsafe {
        let (mut status, mut usage) = (-1, mem::zeroed());
        libc::wait4(child.id().cast_signed(), &mut status, 0, &mut usage);
        (status, usage)
    };
    assert_eq!(status, 0, "{name} failed");
    let costs = [start.elapsed().as_secs_f64(), usage.ru_maxrss as f64 / 1024.0];
    println!("{name:<32}{:>8.2} s{:>8.1} MiB", costs[0], costs[1]);
    Ok(costs)
}

fn main() -> io::Result<ExitCode> {
    if let Some(path) = env::var_os("RECORDING") {
        let report = Report::read(&[path], &SymbolSources::default()).map_err(io::Error::other)?;
        return report.write_table(usize::MAX, io::stdout()).map(|()| ExitCode::SUCCESS);
    }
    let folder = tempfile::tempdir()?;
    let (path, mut ours) = (folder.path().join("perf.data"), Command::new(env::current_exe()?));
    let mut perf = Command::new(env::var_os("PERF").unwrap_or("perf".into()));
    // Perf is spared its graphs of callers, which take it far longer.
    perf.args(["report", "--stdio", "--no-children", "-g", "none", "--no-inline", "-i"]).arg(&path);

    write_recording(&path, 1_000_000)?;
    let million = measure("report, a million samples", ours.env("RECORDING", &path))?;
    let perfs = measure("perf report, a million samples", &mut perf)?;
    fs::remove_file(&path).and_then(|()| write_recording(&path, 10_000_000))?;
    let ten_million = measure("report, ten million samples", &mut ours)?;
    let meets_targets = (0..2)
        .all(|cost| million[cost] <= perfs[cost] && ten_million[cost] <= 10.0 * million[cost]);
    Ok(if meets_targets { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
