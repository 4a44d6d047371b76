//! Guests whose DS_AREA is not where it should be.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use perf_event::Builder;
use perf_event::events::Hardware;
use vpmu_core::{Feature, Mode};
use vpmu_selftest::guest::Op::{Branches, Write};
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::guest::{DebugStore, MEMORY_SIZE, TestVm};

const PERIOD: u64 = 1000;

/// A DS area, and from its second page on its buffer.
static IN_HOST: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

/// Makes it ready for a record, and returns its address.
fn prepare_area_in_host() -> u64 {
    let area = IN_HOST.as_ptr().addr() as u64;
    for (word, offset) in IN_HOST[4..8].iter().zip([4096, 4096, 8192, 8192]) {
        word.store(area + offset, Relaxed);
    }
    area
}

/// Each guest arms its counter, and the host's own event then overflows on the same CPU. Then the
/// guest goes on to its record. A neighbour takes proper records all the while.
pub fn misplace(mode: Mode) -> Result<()> {
    let new = || TestVm::with(mode, |plan| plan.with(Feature::Pebs));
    let mut sampler =
        Builder::new(Hardware::BRANCH_INSTRUCTIONS).sample_period(PERIOD).build()?.sampled(4096)?;
    let (_vm, mut neighbour) = new()?;
    let neighbours_store = DebugStore::new(&neighbour, PERIOD, u64::MAX)?;
    let [] = neighbour.run(&neighbours_store.start(0))?;

    let (mut refused, mut lost) = (0, 0);
    let places = [prepare_area_in_host(), 0xffff_ffff_8100_0000, MEMORY_SIZE as u64, 1 << 63];
    for place in places {
        let (_vm, mut vcpu) = new()?;
        let start = DebugStore::new(&vcpu, PERIOD, u64::MAX)?.start(REGISTER_GROUP);
        let outcomes =
            vcpu.try_run(&[&start[..], &[Write(DS_AREA, place), Branches(PERIOD - 1)]].concat())?;
        refused += outcomes.iter().filter(|outcome| outcome.is_none()).count();

        sampler.enable()?;
        (0..2 * PERIOD).for_each(|turn| _ = std::hint::black_box(turn));
        sampler.disable()?;

        lost += u32::from(vcpu.try_run(&[Branches(100)]).is_err());
        let [] = neighbour.run(&[Branches(PERIOD + 10)])?;
    }
    println!(
        "refused={refused} guests_lost={lost} words_in_host={} host_samples={} neighbours_records={}",
        IN_HOST[512..].iter().filter(|word| word.load(Relaxed) != 0).count(),
        std::iter::from_fn(|| sampler.next_record().map(drop)).count(),
        neighbours_store.records()?.len()
    );
    Ok(())
}
