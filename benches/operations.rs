//! What single operations cost a guest in each PMU mode. What the host lacks is skipped, with the
//! reason.

use std::time::{Duration, Instant};

use anyhow::Result;
use benches::{Guest, MAX_TURNS, OPERATIONS, Operation, VCPU_SWITCH};
use criterion::Criterion;
use vpmu_core::Mode;
use vpmu_selftest::scheduling::{pin_this_thread, usable_cpus};

/// The loop is the guest's, so a return to user space is spread over many turns.
fn time_turns(guest: &mut Guest, mut turns: u64) -> Result<Duration> {
    let mut elapsed = Duration::ZERO;
    while turns > 0 {
        let batch = u32::try_from(turns).map_or(MAX_TURNS, |turns| turns.min(MAX_TURNS));
        guest.pardon()?;
        let start = Instant::now();
        guest.run(batch)?;
        elapsed += start.elapsed();
        turns -= u64::from(batch);
    }
    Ok(elapsed)
}

fn bench_operation(criterion: &mut Criterion, mode: Mode, operation: Operation) -> Result<()> {
    let mut guest = Guest::new(mode, operation)?;
    criterion.bench_function(&format!("{}/{mode}", operation.name), |bencher| {
        bencher.iter_custom(|turns| time_turns(&mut guest, turns).expect("running the guest"));
    });
    Ok(())
}

/// Two VMs take turns on this thread, so each turn puts one vCPU and loads the other.
fn bench_switch(criterion: &mut Criterion, mode: Mode) -> Result<()> {
    let mut guests = [Guest::new(mode, VCPU_SWITCH)?, Guest::new(mode, VCPU_SWITCH)?];
    let mut next = 0;
    criterion.bench_function(&format!("{}/{mode}", VCPU_SWITCH.name), |bencher| {
        bencher.iter(|| {
            next ^= 1;
            guests[next].run(1).expect("running the guest");
        });
    });
    Ok(())
}

fn main() -> Result<()> {
    pin_this_thread(usable_cpus()?[0])?;
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for &mode in Mode::ALL {
        if let Err(reason) = bench_switch(&mut criterion, mode) {
            eprintln!("skipping {mode}: {reason:#}");
            continue;
        }
        for &operation in OPERATIONS {
            if let Err(reason) = bench_operation(&mut criterion, mode, operation) {
                eprintln!("skipping {}/{mode}: {reason:#}", operation.name);
            }
        }
    }
    criterion.final_summary();
    Ok(())
}
