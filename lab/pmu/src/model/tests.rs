use std::collections::BTreeSet;

use super::Register::*;
use super::{
    Branch, BranchKind, COUNTER_MASK, Disturbance, GeneralProtection, LbrRegister, Pmu, Register,
    Shape, Tick, Variation,
};

const USER: u64 = 1 << 16;
const KERNEL: u64 = 1 << 17;
const EDGE: u64 = 1 << 18;
const INTERRUPT: u64 = 1 << 20;
const ENABLE: u64 = 1 << 22;
const INVERT: u64 = 1 << 23;
const BRANCHES: u64 = 0xc4;

fn user_branch() -> Tick {
    Tick { user: true, retired: true, branch: true, ..Tick::default() }
}

fn pmu_with(selector: u64, start: u64, skid: u32) -> Pmu {
    let mut pmu = Pmu::new(Shape::SKYLAKE, skid);
    pmu.write(FullWidthCounter(0), start).unwrap();
    pmu.write(Selector(0), selector).unwrap();
    pmu
}

#[test]
fn counter_needs_its_selector_its_global_bit_and_its_ring() {
    for (selector, global, expected) in [
        (BRANCHES | USER | ENABLE, 1, 1),
        (BRANCHES | USER, 1, 0),
        (BRANCHES | USER | ENABLE, 2, 0),
        (BRANCHES | KERNEL | ENABLE, 1, 0),
    ] {
        let mut pmu = pmu_with(selector, 0, 0);
        pmu.write(GlobalCtrl, global).unwrap();
        pmu.tick(&user_branch());
        assert_eq!(pmu.rdpmc(0), Ok(expected), "{selector:#x} {global}");
    }
}

#[test]
fn overflow_sets_status_and_interrupts_only_when_asked() {
    for interrupt in [0, INTERRUPT] {
        let mut pmu = pmu_with(BRANCHES | USER | ENABLE | interrupt, COUNTER_MASK, 0);
        assert_eq!(pmu.tick(&user_branch()), interrupt != 0);
        assert_eq!(pmu.read(Counter(0)), Ok(0));
        assert_eq!(pmu.read(GlobalStatus), Ok(1));
        pmu.write(GlobalStatusReset, 1).unwrap();
        assert_eq!(pmu.read(GlobalStatus), Ok(0));
    }
}

#[test]
fn skidding_pmi_arrives_even_after_the_counters_stop() {
    let mut pmu = pmu_with(BRANCHES | USER | ENABLE | INTERRUPT, COUNTER_MASK, 3);
    assert!(!pmu.tick(&user_branch()));
    pmu.write(GlobalCtrl, 0).unwrap();
    assert_eq!(pmu.ticks_to_coast(), 0);
    let arrivals: Vec<_> = (0..4).map(|_| pmu.tick(&user_branch())).collect();
    assert_eq!(arrivals, [false, false, true, false]);
}

#[test]
fn legacy_writes_sign_extend_and_full_width_writes_do_not() {
    let mut pmu = pmu_with(0, 0x8000_0000, 0);
    assert_eq!(pmu.read(Counter(0)), Ok(0x8000_0000));
    pmu.write(Counter(0), 0x1234_8000_0000).unwrap();
    assert_eq!(pmu.read(Counter(0)), Ok(0xffff_8000_0000));
}

#[test]
fn reserved_bits_read_only_registers_and_absent_counters_fault() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    for (register, value) in [
        (FullWidthCounter(0), 1 << 48),
        (FixedCounter(0), 1 << 48),
        (Selector(0), 1 << 32),
        (FixedCtrl, 1 << 12),
        (GlobalCtrl, 1 << 4),
        (GlobalCtrl, 1 << 35),
        (GlobalStatusSet, 1 << 63),
        (GlobalStatusReset, 1 << 48),
        (GlobalStatus, 0),
        (Capabilities, 0),
        (Selector(4), 0),
        (FixedCounter(3), 0),
        (Metrics, 0),
    ] {
        assert_eq!(pmu.write(register, value), Err(GeneralProtection), "{register:?}");
    }
    for ecx in [4, 0x4000_0003, 0x2000_0000, 0x8000_0000] {
        assert_eq!(pmu.rdpmc(ecx), Err(GeneralProtection), "{ecx:#x}");
    }
}

#[test]
fn icelake_has_more_counters_and_metrics() {
    let mut pmu = Pmu::new(Shape::ICELAKE, 0);
    pmu.write(FixedCtrl, 0x2000).unwrap();
    pmu.write(GlobalCtrl, 1 << 7 | 1 << 35 | 1 << 48).unwrap();
    pmu.tick(&user_branch());
    assert_eq!(pmu.rdpmc(0x4000_0003), Ok(4));
    assert_eq!(pmu.rdpmc(0x2000_0000), Ok(0xff), "every slot retired");
    assert_eq!(pmu.read(GlobalInUse), Ok(1 << 35));
    assert_eq!(Shape::ICELAKE.cpuid_leaf(), [0x0830_0805, 0, 0xf, 0x8604]);
    assert_eq!(Shape::SKYLAKE.cpuid_leaf(), [0x0730_0404, 0, 0, 0x0603]);
}

#[test]
fn step_of_a_repeated_instruction_is_a_cycle_but_no_instruction() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    pmu.write(FixedCtrl, 0x33).unwrap();
    pmu.write(GlobalCtrl, 3 << 32).unwrap();
    pmu.tick(&Tick::default());
    assert_eq!((pmu.read(FixedCounter(0)), pmu.read(FixedCounter(1))), (Ok(0), Ok(1)));
}

#[test]
fn threshold_invert_and_edge_shape_what_counts() {
    let threshold_of_one = 1 << 24;
    for (flags, expected) in [(0, 3), (INVERT, 1), (EDGE, 2)] {
        let mut pmu = pmu_with(BRANCHES | USER | ENABLE | threshold_of_one | flags, 0, 0);
        for branch in [true, true, false, true] {
            pmu.tick(&Tick { branch, ..user_branch() });
        }
        assert_eq!(pmu.rdpmc(0), Ok(expected), "{flags:#x}");
    }
}

#[test]
fn setting_status_raises_no_pmi() {
    let mut pmu = pmu_with(BRANCHES | USER | ENABLE | INTERRUPT, 0, 0);
    pmu.write(GlobalStatusSet, 1).unwrap();
    assert!(!pmu.tick(&user_branch()));
    assert_eq!(pmu.read(GlobalStatus), Ok(1));
}

#[test]
fn msr_numbers_decode_to_their_registers() {
    assert_eq!(Register::from_msr(0x4c8), Some(FullWidthCounter(7)));
    assert_eq!(Register::from_msr(0x30c), Some(FixedCounter(3)));
    assert_eq!(Register::from_msr(0x18e), None);
}

fn take(pmu: &mut Pmu, kind: BranchKind, from: u64, ends_in_user: bool) {
    pmu.take_branch(&Branch {
        kind,
        from,
        to: from + 100,
        begins_in_user: ends_in_user,
        ends_in_user,
        mispredicted: false,
    });
    pmu.tick(&user_branch());
}

/// The source of the latest record.
fn latest(pmu: &Pmu) -> u64 {
    let top = pmu.read(Lbr(LbrRegister::Top)).unwrap().try_into().unwrap();
    pmu.read(Lbr(LbrRegister::From(top))).unwrap()
}

#[test]
fn lbr_records_only_while_enabled_and_wraps_after_32() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    take(&mut pmu, BranchKind::Jump, 7, true);
    assert_eq!(latest(&pmu), 0);
    pmu.write(DebugCtl, 1).unwrap();
    (1..=33).for_each(|from| take(&mut pmu, BranchKind::Jump, from, true));
    let entry = [LbrRegister::Top, LbrRegister::From(1), LbrRegister::To(1), LbrRegister::Info(1)];
    assert_eq!(entry.map(|register| pmu.read(Lbr(register)).unwrap()), [1, 33, 133, 1]);
}

#[test]
fn lbr_select_filters_by_kind_and_by_the_ring_of_the_target() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    pmu.write(DebugCtl, 1).unwrap();
    pmu.write(Lbr(LbrRegister::Select), 0b101).unwrap();
    take(&mut pmu, BranchKind::Far, 1, true);
    take(&mut pmu, BranchKind::Conditional, 2, true);
    take(&mut pmu, BranchKind::Far, 3, false);
    assert_eq!(latest(&pmu), 1);
}

#[test]
fn lbr_call_stack_forgets_a_call_at_its_return() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    pmu.write(DebugCtl, 1).unwrap();
    pmu.write(Lbr(LbrRegister::Select), 0x3c4).unwrap();
    take(&mut pmu, BranchKind::Call, 1, true);
    take(&mut pmu, BranchKind::Call, 2, true);
    take(&mut pmu, BranchKind::Return, 3, true);
    assert_eq!(latest(&pmu), 1);
}

#[test]
fn pmi_freezes_the_lbr_until_the_status_is_reset() {
    let mut pmu = pmu_with(BRANCHES | USER | ENABLE | INTERRUPT, COUNTER_MASK, 0);
    pmu.write(DebugCtl, 0x801).unwrap();
    take(&mut pmu, BranchKind::Jump, 1, true);
    take(&mut pmu, BranchKind::Jump, 2, true);
    assert_eq!((latest(&pmu), pmu.read(DebugCtl)), (1, Ok(0x801)));
    assert_eq!(pmu.read(GlobalStatus), Ok(1 << 58 | 1));
    pmu.write(GlobalStatusReset, 1 << 58).unwrap();
    take(&mut pmu, BranchKind::Jump, 3, true);
    assert_eq!(latest(&pmu), 3);
}

#[test]
fn lbr_faults_on_reserved_bits_and_addresses_that_are_not_canonical() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    for (register, value) in [
        (LbrRegister::Select, 1 << 10),
        (LbrRegister::Top, 32),
        (LbrRegister::From(0), 1 << 47),
        (LbrRegister::To(31), 1 << 63),
        (LbrRegister::Info(0), 1 << 16),
    ] {
        assert_eq!(pmu.write(Lbr(register), value), Err(GeneralProtection), "{register:?}");
    }
}

#[test]
fn full_trace_region_interrupts_with_its_own_status_bit() {
    let mut pmu = Pmu::new(Shape::SKYLAKE, 0);
    pmu.request_trace_pmi();
    assert!(pmu.ticks_to_coast() == 0 && pmu.tick(&user_branch()));
    assert_eq!(pmu.read(GlobalStatus), Ok(1 << 55));
    pmu.write(GlobalStatusReset, 1 << 55).unwrap();
    assert_eq!(pmu.read(GlobalStatus), Ok(0));
}

fn seeded(pmu: Pmu, seed: u64) -> Pmu {
    pmu.varying(Variation::new(seed, 0))
}

#[test]
fn skylake_spoils_counter_3_unless_transactions_abort() {
    for (shape, force_abort, expected) in
        [(Shape::SKYLAKE, false, 1), (Shape::SKYLAKE, true, 10), (Shape::ICELAKE, false, 10)]
    {
        let mut pmu = Pmu::new(shape, 0);
        assert_eq!(pmu.write(ForceAbort, force_abort.into()).is_ok(), shape == Shape::SKYLAKE);
        pmu.write(Selector(3), BRANCHES | USER | ENABLE).unwrap();
        (0..10).for_each(|_| _ = pmu.tick(&user_branch()));
        assert_eq!(pmu.rdpmc(3), Ok(expected));
    }
}

#[test]
fn smm_is_counted_unless_it_is_frozen_and_then_rsm_enables_every_counter() {
    let mut pmu = pmu_with(BRANCHES | KERNEL | ENABLE, 0, 0);
    pmu.write(GlobalCtrl, 1).unwrap();
    pmu.suffer(Disturbance::Smi(80), true);
    assert_eq!((pmu.rdpmc(0), pmu.read(GlobalCtrl)), (Ok(10), Ok(1)));

    pmu.write(DebugCtl, 1 << 14).unwrap();
    pmu.suffer(Disturbance::Smi(80), true);
    assert_eq!((pmu.rdpmc(0), pmu.read(GlobalCtrl)), (Ok(10), Ok(0x7_0000_000f)));
    assert_eq!(pmu.read(SmiCount), Ok(2));
}

#[test]
fn interrupt_adds_about_one_branch_and_no_cycle_and_only_on_a_seeded_machine() {
    let counts = |mut pmu: Pmu| {
        pmu.write(Selector(1), 0x3c | USER | ENABLE).unwrap();
        (0..1000).for_each(|_| pmu.take_interrupt(true));
        pmu.take_interrupt(false);
        [0, 1].map(|index| pmu.rdpmc(index).unwrap())
    };
    let plain = || pmu_with(BRANCHES | USER | ENABLE, 0, 0);
    assert_eq!(counts(plain()), [0, 0]);
    let [branches, cycles] = counts(seeded(plain(), 1));
    assert!((950..1050).contains(&branches) && cycles == 0, "{branches} {cycles}");
}

#[test]
fn only_an_any_thread_counter_counts_the_sibling() {
    const ANY_THREAD: u64 = 1 << 21;
    let mut pmu = pmu_with(BRANCHES | USER | ENABLE, 0, 0);
    assert!(!pmu.watches_sibling());
    pmu.write(Selector(1), BRANCHES | USER | ENABLE | ANY_THREAD).unwrap();
    assert!(pmu.watches_sibling());
    pmu.count_sibling(&user_branch());
    assert_eq!([0, 1].map(|index| pmu.rdpmc(index)), [Ok(0), Ok(1)]);
}

#[test]
fn status_flag_stands_until_it_is_cleared_and_raises_no_pmi() {
    for bit in [60, 61, 63] {
        let mut pmu = pmu_with(BRANCHES | USER | ENABLE | INTERRUPT, 0, 0);
        assert!(!pmu.suffer(Disturbance::StatusFlag(bit), true) && !pmu.tick(&user_branch()));
        assert_eq!(pmu.read(GlobalStatus), Ok(1 << bit));
        pmu.write(GlobalStatusReset, 1 << bit).unwrap();
        assert_eq!(pmu.read(GlobalStatus), Ok(0));
    }
}

#[test]
fn seed_decides_the_skid_and_twenty_seeds_cover_each_trait() {
    let skid = |seed| {
        let mut pmu = seeded(pmu_with(BRANCHES | USER | ENABLE | INTERRUPT, COUNTER_MASK, 0), seed);
        (0..=160).find(|_| pmu.tick(&user_branch())).unwrap()
    };
    let skids: Vec<_> = (1..=20).map(skid).collect();
    assert!((1..=20).map(skid).eq(skids.iter().copied()));
    assert!(skids.iter().min() < Some(&10) && skids.iter().max() > Some(&60), "{skids:?}");

    let traits = |seed| {
        let mut variation = Variation::new(seed, 0);
        (variation.raises_on_unmask(), (0..10).any(|_| variation.nmi_delay() > 0))
    };
    assert_eq!((1..=20).map(traits).collect::<BTreeSet<_>>().len(), 4);
}

#[test]
fn only_cycles_in_every_ring_are_counted_in_bulk_and_never_past_an_overflow() {
    const CYCLES: u64 = 0x3c | ENABLE;
    for selector in
        [CYCLES | USER, BRANCHES | USER | KERNEL | ENABLE, CYCLES | USER | KERNEL | EDGE]
    {
        assert_eq!(pmu_with(selector, 0, 0).ticks_to_coast(), 0, "{selector:#x}");
    }
    let mut pmu = pmu_with(CYCLES | USER | KERNEL | INTERRUPT, COUNTER_MASK - 100, 0);
    assert_eq!(pmu.ticks_to_coast(), 100);
    pmu.coast(100);
    assert_eq!(pmu.ticks_to_coast(), 0);
    assert!(pmu.tick(&user_branch()));
}
