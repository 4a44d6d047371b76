//! How busy each of the host's CPUs has been, in ticks of the TSC, which is what the tracers count.

use std::fs;
use std::io;

use energy_shares::CpuUse;
use perf_event::events::Raw;
use perf_event::{Builder, Counter};

use super::rapl::read_number;
use crate::descriptors;
use vmm_error::{Context, Remedy, Result};

/// The unit of `/proc/stat`.
const USER_HZ: u64 = 100;

enum Source {
    /// Each CPU's MPERF and APERF. Neither takes one of the PMU's counters.
    Registers(Vec<[Counter; 2]>),
    /// The scheduler's idle time, which is coarse and knows nothing of frequency.
    Scheduler,
}

pub struct Cpus {
    /// The host's number of each online CPU, by our index.
    numbers: Vec<usize>,
    /// Our index of each CPU's package.
    pub packages: Vec<usize>,
    source: Source,
    last: Vec<[u64; 2]>,
    tsc_khz: u64,
}

/// Each online CPU's number and its idle time.
fn idle_times() -> io::Result<Vec<(usize, u64)>> {
    let parse = |line: &str| {
        let mut fields = line.strip_prefix("cpu")?.split(' ');
        let number = fields.next()?.parse().ok()?;
        // Idle, and waiting for I/O.
        Some((number, fields.skip(3).take(2).filter_map(|field| field.parse::<u64>().ok()).sum()))
    };
    Ok(fs::read_to_string("/proc/stat")?.lines().filter_map(parse).collect())
}

fn open_registers(cpu: usize) -> io::Result<[Counter; 2]> {
    const APERF: u64 = 1;
    const MPERF: u64 = 2;
    let kind = read_number("/sys/bus/event_source/devices/msr/type")?
        .try_into()
        .map_err(io::Error::other)?;
    let open = |register| {
        let mut builder = Builder::new(Raw::new(register));
        builder.attrs_mut().type_ = kind;
        builder.any_pid().one_cpu(cpu).include_kernel().include_hv().enabled(true).build()
    };
    Ok([open(MPERF)?, open(APERF)?])
}

impl Cpus {
    /// `packages` are those that have energy counters.
    pub fn open(packages: &[u64], tsc_khz: u32) -> Result<Self> {
        let numbers = Vec::from_iter(
            idle_times().cannot("list the host's CPUs")?.into_iter().map(|(cpu, _)| cpu),
        );
        let package_of = |cpu: &usize| {
            let package = read_number(format!(
                "/sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id"
            ))?;
            packages
                .binary_search(&package)
                .map_err(|_| io::Error::other(format!("CPU {cpu} has no energy counter")))
        };
        let packages = numbers.iter().map(package_of).collect::<io::Result<_>>();
        let source = match numbers.iter().map(|&cpu| open_registers(cpu)).collect() {
            Ok(registers) => Source::Registers(registers),
            Err(error) if descriptors::ran_out(&error) => {
                return Err(error).cannot("read how busy the host's CPUs are");
            }
            Err(_) => Source::Scheduler,
        };
        let mut cpus = Self {
            packages: packages
                .cannot("measure energy")
                .or_try("see dmesg for the RAPL driver's complaints")?,
            source,
            last: vec![[0; 2]; numbers.len()],
            numbers,
            tsc_khz: tsc_khz.into(),
        };
        cpus.advance(0)?;
        Ok(cpus)
    }

    /// Our index of the CPU that the host gives this number.
    pub fn index_of(&self, number: u32) -> Option<usize> {
        self.numbers.binary_search(&(number as usize)).ok()
    }

    /// What the CPUs have done in the `elapsed` ticks since the last call.
    pub fn advance(&mut self, elapsed: u64) -> Result<Vec<CpuUse>> {
        let now: io::Result<Vec<_>> = match &mut self.source {
            Source::Registers(cpus) => {
                cpus.iter_mut().map(|[busy, cycles]| Ok([busy.read()?, cycles.read()?])).collect()
            }
            Source::Scheduler => idle_times().map(|times| {
                let idle =
                    |number| times.iter().find(|(cpu, _)| cpu == number).map(|(_, idle)| *idle);
                // A CPU that has gone offline is idle.
                self.numbers.iter().map(|number| [idle(number).unwrap_or(u64::MAX), 0]).collect()
            }),
        };
        let last =
            std::mem::replace(&mut self.last, now.cannot("read how busy the host's CPUs are")?);
        let use_of = |(now, last): (&[u64; 2], [u64; 2])| {
            let [first, second] = [0, 1].map(|index| now[index].saturating_sub(last[index]));
            match self.source {
                Source::Registers(_) => CpuUse::new(first, second),
                Source::Scheduler if now[0] == u64::MAX => CpuUse::default(),
                Source::Scheduler => CpuUse::by_time(
                    elapsed.saturating_sub(first.saturating_mul(self.tsc_khz * 1000 / USER_HZ)),
                ),
            }
        };
        Ok(self.last.iter().zip(last).map(use_of).collect())
    }
}
