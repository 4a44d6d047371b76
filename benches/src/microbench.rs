//! `microbench MODE [NAME]...` prints what one turn of each operation costs, as lines of
//! `NAME ticks=T exits=E msr_accesses=M`. Only the lab counts the last two.

use std::sync::Barrier;
use std::thread;

use anyhow::{Context, Result, bail};
use benches::{Guest, OPERATIONS, Operation, PMI_ROUND_TRIP, Switcher, VCPU_SWITCH};
use lab_probe::{ALL_EXITS, CLOSE_PROFILE, MSR_ACCESSES, OPEN_PROFILE, ask};
use vpmu_core::{Mode, Request};
use vpmu_selftest::scheduling::{join, pin_this_thread, usable_cpus};

const TURNS: u32 = 200;
/// The least of so many is taken, as it is the one that no timer has disturbed.
const ATTEMPTS: usize = 3;

/// Ticks, exits and MSR accesses.
type Cost = [u64; 3];

fn cost_of(mut work: impl FnMut() -> Result<()>) -> Result<Cost> {
    // SAFETY: every x86-64 CPU has RDTSC.
    let now = || [unsafe { x86::time::rdtsc() }, ask(ALL_EXITS), ask(MSR_ACCESSES)];
    let mut least = [u64::MAX; 3];
    for _ in 0..ATTEMPTS {
        ask(OPEN_PROFILE);
        let start = now();
        work()?;
        let end = now();
        ask(CLOSE_PROFILE);
        least = least.min(std::array::from_fn(|index| end[index] - start[index]));
    }
    Ok(least)
}

fn report(name: &str, cost: Cost, turns: u32) {
    let [ticks, exits, accesses] = cost.map(|total| total as f64 / f64::from(turns));
    println!("{name} ticks={ticks:.1} exits={exits:.2} msr_accesses={accesses:.2}");
}

/// A run of one turn is taken off, and with it the way in from the VMM and back.
fn measure_turns(mode: Mode, operation: Operation) -> Result<()> {
    let mut guest = Guest::new(mode, operation)?;
    let (one, many) = (cost_of(|| guest.run(1))?, cost_of(|| guest.run(1 + TURNS))?);
    report(
        operation.name,
        std::array::from_fn(|index| many[index].saturating_sub(one[index])),
        TURNS,
    );
    Ok(())
}

fn measure_cr3_writes(mode: Mode, name: &str, traced: bool) -> Result<()> {
    let mut guest = Switcher::new(mode)?;
    let _trace = traced.then(|| guest.trace()).transpose()?;
    let mut cost_of_run = |writes| cost_of(|| guest.run(writes).map(drop));
    let (few, many) = (cost_of_run(2)?, cost_of_run(2 + TURNS)?);
    report(name, std::array::from_fn(|index| many[index].saturating_sub(few[index])), TURNS);
    Ok(())
}

fn measure_switch(mode: Mode) -> Result<()> {
    const SWITCHES: u32 = 40;
    let mut guests = [Guest::new(mode, VCPU_SWITCH)?, Guest::new(mode, VCPU_SWITCH)?];
    let cost = cost_of(|| (0..SWITCHES as usize).try_for_each(|turn| guests[turn % 2].run(1)))?;
    report(VCPU_SWITCH.name, cost, SWITCHES);
    Ok(())
}

/// Each VM has a thread, which yields the one CPU after every slice of 100 PMIs.
fn measure_crowd(mode: Mode, name: &str, vms: u32) -> Result<()> {
    const SLICES: u32 = 4;
    const PMIS_PER_SLICE: u32 = 100;
    let barrier = Barrier::new(vms as usize + 1);
    let take_part = || {
        // Whatever fails, the others must not be left waiting.
        let mut guest = Guest::new(mode, PMI_ROUND_TRIP);
        barrier.wait();
        for _ in 0..ATTEMPTS {
            barrier.wait();
            for _ in 0..SLICES {
                guest = guest.and_then(|mut guest| guest.run(PMIS_PER_SLICE).map(|()| guest));
                thread::yield_now();
            }
            barrier.wait();
        }
        barrier.wait();
        guest.map(drop)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..vms).map(|_| scope.spawn(take_part)).collect();
        barrier.wait();
        let cost = cost_of(|| {
            barrier.wait();
            barrier.wait();
            Ok(())
        });
        barrier.wait();
        threads.into_iter().try_for_each(join)?;
        report(name, cost?, vms * SLICES * PMIS_PER_SLICE);
        Ok(())
    })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (mode, names) = arguments.split_first().context("usage: microbench MODE [NAME]...")?;
    let Request::Exactly(mode) = mode.parse()? else { bail!("name a mode") };
    pin_this_thread(usable_cpus()?[0])?;

    let consider = |name: &str, measure: &dyn Fn() -> Result<()>| {
        if (names.is_empty() || names.iter().any(|wanted| wanted == name))
            && let Err(reason) = measure()
        {
            eprintln!("skipping {name}: {reason:#}");
        }
    };
    for &operation in OPERATIONS {
        consider(operation.name, &|| measure_turns(mode, operation));
    }
    consider(VCPU_SWITCH.name, &|| measure_switch(mode));
    for (name, traced) in [("cr3_write", false), ("cr3_write_traced", true)] {
        consider(name, &|| measure_cr3_writes(mode, name, traced));
    }
    for vms in [1, 2, 4, 8] {
        let name = format!("pmi_among_{vms}");
        consider(&name, &|| measure_crowd(mode, &name, vms));
    }
    Ok(())
}
