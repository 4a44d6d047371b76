//! Random values for every PMU register and LVTPC.

use std::collections::BTreeSet;

use anyhow::Result;
use fastrand::Rng;
use vmm_sys_util::signal::register_signal_handler;
use vpmu_core::{Feature, Mode, Plan, Scope};
use vpmu_selftest::guest::registers::*;
use vpmu_selftest::guest::{Field, Op, TestVm};

const PROGRAMS: usize = 40;
const OPS_PER_PROGRAM: usize = 250;
/// Many times what a program takes. A guest that has sent itself INIT never ends.
const PATIENCE_US: libc::suseconds_t = 10_000;

/// Those that a guest has, those that the hardware hides from it, and their neighbours.
fn pmu_msrs() -> Vec<u32> {
    if is_intel() { intels_msrs() } else { amds_msrs() }
}

fn amds_msrs() -> Vec<u32> {
    let of_cache_fabric_and_ibs = [0xc001_0230, 0xc001_0231, 0xc001_0240, 0xc001_0241, 0xc001_1030];
    (AMD_SELECTOR..AMD_SELECTOR + 14)
        .chain(AMD_LEGACY_SELECTOR..AMD_LEGACY_COUNTER + 5)
        .chain(AMD_GLOBAL_STATUS..AMD_GLOBAL_STATUS + 5)
        .chain([0, 1, 31, 32].map(|index| AMD_LBR_STACK + index))
        .chain([AMD_LBR_SELECT, AMD_LBR_CTL, DEBUGCTL, GLOBAL_CTRL, LVTPC])
        .chain(of_cache_fabric_and_ibs)
        .collect()
}

fn intels_msrs() -> Vec<u32> {
    let banks = [LEGACY_COUNTER, counter(0), selector(0), FIXED_COUNTER]
        .into_iter()
        .flat_map(|first| first..first + 9);
    let capabilities_and_load_latency = [0x345, 0x3f6];
    let lbr = [LBR_FROM, LBR_TO, LBR_INFO, ARCH_LBR_FROM, ARCH_LBR_TO, ARCH_LBR_INFO]
        .into_iter()
        .flat_map(|first| [first, first + 31, first + 32]);
    banks
        .chain(lbr)
        .chain([LBR_SELECT, LBR_TOP, ARCH_LBR_CTL, ARCH_LBR_DEPTH, DEBUGCTL])
        .chain(FIXED_CTRL..=0x393)
        .chain([OFFCORE, OFFCORE + 1, FRONTEND, METRICS, PEBS_ENABLE, PEBS_DATA_CFG, DS_AREA])
        .chain(capabilities_and_load_latency)
        .chain([LVTPC])
        .collect()
}

/// Uniform values would nearly all fault on their reserved bits.
fn value(rng: &mut Rng) -> u64 {
    match rng.u8(..8) {
        0 => rng.u64(..),
        1 => 1 << rng.u32(..64),
        2 => rng.u32(..).into(),
        3 => WRAP - rng.u64(1..200),
        4 => user_branches() | INTERRUPT | rng.u64(..) & 0xff8e_0000,
        5 => rng.u64(..) & 0x1_000f_0000_00ff,
        6 => rng.u64(..) & 0xbbb,
        _ => AS_NMI,
    }
}

fn op(rng: &mut Rng, msrs: &[u32]) -> Op {
    let msr = msrs[rng.usize(..msrs.len())];
    match rng.u8(..20) {
        0 => Op::Read(msr),
        1 => Op::Rdpmc(rng.u32(..) & 0xe000_000f),
        2 | 3 => Op::Branches(rng.u64(1..300)),
        4 => Op::Cpuids(rng.u64(1..3)),
        5 => Op::Leave,
        // Random values seldom line up to a PMI by themselves.
        6 => Op::Write(counter(rng.u32(..2)), WRAP - rng.u64(1..100)),
        7 => Op::Write(selector(rng.u32(..2)), user_branches() | INTERRUPT),
        8 => Op::Write(LVTPC, if rng.u8(..8) == 0 { rng.u64(..0x2_0000) } else { AS_NMI }),
        9 if rng.bool() => Op::Write(DEBUGCTL, rng.u64(..) & (RECORD_BRANCHES | FREEZE_ON_PMI)),
        9 if !is_intel() && rng.bool() => Op::Write(AMD_LBR_CTL, rng.u64(..) & AMD_RECORD_BRANCHES),
        9 if !is_intel() => Op::Write(selector(rng.u32(..2)), AMD_MERGE),
        9 if rng.bool() => Op::Write(ARCH_LBR_CTL, rng.u64(..) & 0x7f_000f),
        9 => Op::Write([PEBS_ENABLE, PEBS_DATA_CFG][rng.usize(..2)], rng.u64(..16)),
        _ => Op::Write(msr, value(rng)),
    }
}

extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

fn set_alarm(tv_usec: libc::suseconds_t) {
    let interval = libc::timeval { tv_sec: 0, tv_usec };
    // SAFETY: the call only reads the timer's setting.
    unsafe {
        libc::setitimer(
            libc::ITIMER_REAL,
            &libc::itimerval { it_interval: interval, it_value: interval },
            std::ptr::null_mut(),
        )
    };
}

pub fn registers(mode: Mode, seed: u64) -> Result<()> {
    register_signal_handler(libc::SIGALRM, interrupt_only)?;
    // It keeps the shim from winding down between the other VMs.
    let _bystander = TestVm::new(mode)?;
    let (mut rng, msrs) = (Rng::with_seed(seed), pmu_msrs());
    let (mut written, mut faults, mut pmis, mut guests_lost) = (BTreeSet::new(), 0, 0, 0);
    for _ in 0..PROGRAMS {
        let program: Vec<_> = (0..OPS_PER_PROGRAM).map(|_| op(&mut rng, &msrs)).collect();
        let (lbr, domain) = (rng.bool(), mode != Mode::Mediated && rng.u8(..4) == 0);
        let (_vm, mut vcpu) = TestVm::with(mode, |plan| {
            let plan = plan.with_scope(if domain { Scope::Domain } else { Scope::Guest })?;
            let features = [Feature::Pebs, Feature::TopDown, Feature::Offcore];
            let plan =
                features.into_iter().filter(|_| rng.u8(..4) != 0).fold(plan, Plan::with_available);
            if lbr && pmu() != Pmu::Zen2 { plan.with_lbr() } else { Ok(plan) }
        })?;
        vcpu.mailbox.set(Field::RearmWith, if rng.bool() { AS_NMI } else { 0 });
        set_alarm(PATIENCE_US);
        let outcomes = vcpu.try_run(&program);
        set_alarm(0);

        pmis += vcpu.mailbox.get(Field::Samples) + vcpu.mailbox.get(Field::Unexplained);
        guests_lost += u32::from(outcomes.is_err());
        for (op, outcome) in program.iter().zip(outcomes.unwrap_or_default()) {
            faults += u32::from(outcome.is_none());
            written.extend(if let Op::Write(msr, _) = op { Some(*msr) } else { None });
        }
    }
    println!(
        "registers_missed={} faults={faults} pmis={pmis} guests_lost={guests_lost}",
        msrs.len() - written.len()
    );
    Ok(())
}
