//! What Sapphire Rapids adds.

use std::collections::BTreeMap;

use super::Register::*;
use super::{
    ArchLbrRegister, Branch, BranchKind, COUNTER_MASK, LinearMemory, Pmu, Retirement, Shape, Tick,
};

const USER_BRANCHES: u64 = 1 << 22 | 1 << 16 | 0xc4;
const ADAPTIVE: u64 = 1 << 34;
const BUFFER: u64 = 0x1000;
/// Offsets in the DS area, which is at address 0.
const INDEX: u64 = 0x28;
const MAXIMUM: u64 = 0x30;
const THRESHOLD: u64 = 0x38;
const RELOAD: u64 = 0x40;

type Memory = BTreeMap<u64, u64>;

impl LinearMemory for Memory {
    fn read(&mut self, address: u64) -> u64 {
        self[&address]
    }

    fn write(&mut self, address: u64, value: u64) {
        self.insert(address, value);
    }
}

/// A counter with a period of 3, and a buffer of 96 bytes whose threshold is at 64.
fn sampling(counter: usize, selector: u64) -> (Pmu, Memory) {
    let mut pmu = Pmu::new(Shape::SAPPHIRE, 0);
    let start = COUNTER_MASK - 2;
    pmu.write(FullWidthCounter(counter), start).unwrap();
    pmu.write(Selector(counter), selector).unwrap();
    pmu.write(PebsEnable, 1 << counter).unwrap();
    let reload = (RELOAD + 8 * counter as u64, start);
    (pmu, [(INDEX, BUFFER), (MAXIMUM, BUFFER + 96), (THRESHOLD, BUFFER + 64), reload].into())
}

/// Retires a branch at each of the addresses from 1.
fn retire(pmu: &mut Pmu, memory: &mut Memory, branches: u64) {
    let tick = Tick { user: true, retired: true, branch: true, ..Tick::default() };
    for eventing_ip in 1..=branches {
        pmu.tick(&tick);
        if pmu.needs_assist() {
            let assist = pmu.begin_assist(&Retirement { eventing_ip, ..Retirement::default() });
            pmu.end_assist(&assist.store(memory));
        }
    }
}

#[test]
fn only_a_counter_with_precise_distribution_records_the_event_that_overflows_it() {
    for (counter, expected) in [(0, [3, 6]), (1, [4, 8])] {
        let (mut pmu, mut memory) = sampling(counter, USER_BRANCHES);
        retire(&mut pmu, &mut memory, 8);
        assert_eq!([memory[&(BUFFER + 8)], memory[&(BUFFER + 40)]], expected);
        assert_eq!(memory[&(BUFFER + 16)], 1 << counter);
    }
}

#[test]
fn buffer_shows_its_threshold_and_is_never_overrun() {
    for (branches, bytes, status) in [(3, 32, 0), (6, 64, 1 << 62), (30, 96, 1 << 62)] {
        let (mut pmu, mut memory) = sampling(0, USER_BRANCHES);
        retire(&mut pmu, &mut memory, branches);
        assert_eq!((memory[&INDEX], pmu.read(GlobalStatus)), (BUFFER + bytes, Ok(status)));
        assert_eq!(memory.range(BUFFER + bytes..).count(), 0);
    }
}

#[test]
fn only_an_adaptive_counter_gets_the_groups_that_are_configured() {
    for (selector, header) in [(USER_BRANCHES, 32 << 48), (USER_BRANCHES | ADAPTIVE, 64 << 48 | 1)]
    {
        let (mut pmu, mut memory) = sampling(0, selector);
        pmu.write(PebsDataCfg, 1).unwrap();
        retire(&mut pmu, &mut memory, 3);
        assert_eq!(memory[&BUFFER], header);
    }
}

#[test]
fn newest_branch_is_entry_0_and_a_write_of_the_depth_clears_all() {
    let mut pmu = Pmu::new(Shape::SAPPHIRE, 0);
    let sources = |pmu: &Pmu| [0, 1, 2].map(|it| pmu.read(ArchLbr(ArchLbrRegister::From(it))));
    // Conditional branches in user mode.
    pmu.write(ArchLbr(ArchLbrRegister::Control), 1 << 16 | 0b101).unwrap();
    for (from, kind, user) in [
        (1, BranchKind::Conditional, true),
        (2, BranchKind::Call, true),
        (3, BranchKind::Conditional, false),
        (4, BranchKind::Conditional, true),
    ] {
        let (begins_in_user, ends_in_user, mispredicted) = (user, user, false);
        pmu.take_branch(&Branch { kind, from, to: 99, begins_in_user, ends_in_user, mispredicted });
    }
    assert_eq!(sources(&pmu), [Ok(4), Ok(1), Ok(0)]);

    assert!(pmu.write(ArchLbr(ArchLbrRegister::Depth), 24).is_err());
    pmu.write(ArchLbr(ArchLbrRegister::Depth), 8).unwrap();
    assert_eq!(sources(&pmu), [Ok(0); 3]);
    assert!(pmu.read(ArchLbr(ArchLbrRegister::From(8))).is_err());
}

#[test]
fn metrics_are_shares_of_the_slots_and_can_be_restored_after_them() {
    let mut pmu = Pmu::new(Shape::SAPPHIRE, 0);
    pmu.write(FixedCtrl, 2 << 12).unwrap();
    pmu.write(GlobalCtrl, 1 << 48 | 1 << 35).unwrap();
    for mispredicted in [false, true] {
        pmu.tick(&Tick { user: true, retired: true, mispredicted, ..Tick::default() });
    }
    // Of eight slots, five retire and three follow a mispredicted branch.
    let shares = u64::from_le_bytes([159, 96, 0, 0, 0, 96, 0, 0]);
    assert_eq!((pmu.read(FixedCounter(3)), pmu.read(Metrics)), (Ok(8), Ok(shares)));

    let mut restored = Pmu::new(Shape::SAPPHIRE, 0);
    restored.write(FixedCounter(3), 8).unwrap();
    restored.write(Metrics, shares).unwrap();
    assert_eq!(restored.rdpmc(1 << 29), Ok(shares));
}
