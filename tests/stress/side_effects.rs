//! Guests that would show it if something beside their own instructions changed their PMU.

use std::arch::x86_64::_rdtsc;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::Result;
use vpmu_core::{EventFilter, Mode};
use vpmu_selftest::guest::Op::{Branches, Cpuids, Leave, Rdpmc, Read, Spin, Write};
use vpmu_selftest::guest::TestVm;
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::scheduling::{join, pin_this_thread};

/// Counts ring 0's branches over 4,000 exits from ring 3. Only the interpreter's are its own.
pub fn count_kernel(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let [branches] = vcpu.run(&[Write(selector(0), kernel_branches()), Cpuids(2000), Rdpmc(0)])?;
    println!("branches={branches}");
    Ok(())
}

/// Times puts with LVTPC armed, before and after an overflow that brings no PMI.
pub fn leave_overflowed(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    vcpu.start_sampling(user_branches(), 1 << 30, AS_NMI)?;
    for start in [0, WRAP - 1] {
        let [] = vcpu.run(&[
            Write(counter(1), start),
            Write(selector(1), user_branches()),
            Branches(2),
        ])?;
        // SAFETY: every x86-64 CPU has the instruction.
        let now = || unsafe { _rdtsc() };
        let started = now();
        let [] = vcpu.run(&[Leave; 100])?;
        println!("ticks_per_put={}", (now() - started) / 100);
    }
    Ok(())
}

/// Waits for the hardware to set the flags that KVM calls reserved, and acknowledges them once its
/// counters are stopped and put away.
pub fn acknowledge_flags(mode: Mode) -> Result<()> {
    const FLAGS: u64 = 1 << 60 | 1 << 61;
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let [] = vcpu.run(&[Write(selector(0), user_branches())])?;
    let looks = vcpu.read_all(&[Spin(10_000), Read(GLOBAL_STATUS)].repeat(500))?;
    let flags = looks.into_iter().fold(0, |seen, status| seen | status & FLAGS);
    let [] = vcpu.run(&[Write(selector(0), 0), Leave, Write(STATUS_RESET, flags)])?;
    println!("flags={}", flags.count_ones());
    Ok(())
}

/// Runs the fixed counter that KVM never shows, and then looks for its count from the host.
pub fn run_hidden_counter(mode: Mode) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    // So that no first touch of a page adds an exit, which would stop the counter.
    let [] = vcpu.run(&[Branches(1)])?;
    let outcomes = vcpu.try_run(&[
        Write(selector(0), user_branches()),
        Write(FIXED_CTRL, FIXED_IN_RING_3 << 12),
        Write(GLOBAL_CTRL, FIRST_FIXED << 3),
        Branches(1000),
        Rdpmc(RDPMC_FIXED + 3),
    ])?;
    let mut left = [0; 8];
    File::open("/dev/cpu/0/msr")?.read_exact_at(&mut left, (FIXED_COUNTER + 3).into())?;
    println!("counted={} left={}", outcomes[4].unwrap_or(0), u64::from_le_bytes(left));
    Ok(())
}

/// Reads any counter by RDPMC, while it has the hardware. A fault gives zero.
pub fn read_counter(mode: Mode, number: u32) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let outcomes = vcpu.try_run(&[Write(selector(0), user_branches()), Rdpmc(number)])?;
    println!("value={}", outcomes[1].unwrap_or(0));
    Ok(())
}

/// Joins two of AMD's counters, and has the first carry into the second across a put.
pub fn merge_pair(mode: Mode) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    vm.pmu.set_filter(&vm.fd, &EventFilter::new(Some(&["branches".parse()?]), &[])?)?;
    let [low, high] = vcpu.run(&[
        Write(counter(0), WRAP - 500),
        Write(counter(1), 6),
        Write(selector(1), AMD_MERGE),
        Write(selector(0), user_branches()),
        Branches(300),
        Leave,
        Branches(700),
        Leave,
        Write(selector(0), 0),
        Write(selector(1), 0),
        Rdpmc(0),
        Rdpmc(1),
    ])?;
    println!("low={low} high={high}");
    Ok(())
}

/// Asks to count both threads of its core, and runs nothing in ring 3 while its sibling does.
pub fn watch_sibling(mode: Mode) -> Result<()> {
    pin_this_thread(1)?;
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let (spinning, done) = (AtomicBool::new(false), AtomicBool::new(false));
    let outcomes = thread::scope(|scope| {
        let sibling = scope.spawn(|| {
            let pinned = pin_this_thread(0);
            spinning.store(true, Relaxed);
            while !done.load(Relaxed) {
                std::hint::spin_loop();
            }
            pinned
        });
        while !spinning.load(Relaxed) {
            thread::yield_now();
        }
        let outcomes = vcpu.try_run(&[
            Write(selector(0), user_branches()),
            Write(selector(0), user_branches() | ANY_THREAD),
            Spin(100_000),
            Rdpmc(0),
        ]);
        done.store(true, Relaxed);
        join(sibling).and(outcomes)
    })?;
    println!("accepted={} branches={}", u8::from(outcomes[1].is_some()), outcomes[3].unwrap_or(0));
    Ok(())
}
