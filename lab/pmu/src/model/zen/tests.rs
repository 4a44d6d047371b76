use super::ZenRegister::{self, *};
use super::{GUEST_ONLY, HOST_ONLY, MERGE};
use crate::model::{Branch, BranchKind, COUNTER_MASK, LBR_FROZEN, Pmu, Shape, Tick};

const USER_BRANCHES: u64 = 1 << 22 | 1 << 16 | 0xc2;
const INTERRUPT: u64 = 1 << 20;

fn pmu(shape: Shape, writes: &[(ZenRegister, u64)]) -> Pmu {
    let mut pmu = Pmu::new(shape, 0);
    writes.iter().for_each(|&(register, value)| pmu.write_on_zen(register, value).unwrap());
    pmu
}

/// Returns how many PMIs came.
fn take_branches(pmu: &mut Pmu, count: usize) -> usize {
    let branch = Tick { user: true, retired: true, branch: true, ..Tick::default() };
    (0..count).filter(|_| pmu.tick(&branch)).count()
}

#[test]
fn selector_chooses_the_host_the_guest_or_both() {
    let sides = [0, GUEST_ONLY, HOST_ONLY, GUEST_ONLY | HOST_ONLY];
    let writes = [0, 1, 2, 3].map(|index| (Selector(index), USER_BRANCHES | sides[index]));
    let mut pmu = pmu(Shape::ZEN_2, &writes);
    take_branches(&mut pmu, 1);
    pmu.change_sides(true);
    take_branches(&mut pmu, 10);
    pmu.change_sides(false);
    take_branches(&mut pmu, 100);
    assert_eq!([0, 1, 2, 3].map(|index| pmu.rdpmc(index).unwrap()), [111, 10, 101, 111]);
}

#[test]
fn only_zen_4_has_the_global_registers_and_they_ignore_reserved_bits() {
    assert!(pmu(Shape::ZEN_2, &[]).read_on_zen(GlobalStatus).is_err());
    let start = [(Selector(0), USER_BRANCHES), (Selector(5), USER_BRANCHES), (GlobalCtl, !1)];
    let mut pmu = pmu(Shape::ZEN_4, &[&start[..], &[(Counter(5), u64::MAX)]].concat());
    assert_eq!(take_branches(&mut pmu, 3), 0);
    let registers = [Counter(0), Counter(5), GlobalCtl, GlobalStatus];
    assert_eq!(registers.map(|register| pmu.read_on_zen(register).unwrap()), [0, 2, 0x3e, 0x20]);
}

#[test]
fn event_select_has_twelve_bits() {
    let mut pmu = pmu(Shape::ZEN_4, &[(Selector(0), USER_BRANCHES | 1 << 32)]);
    take_branches(&mut pmu, 3);
    assert_eq!(pmu.rdpmc(0), Ok(0));
}

#[test]
fn merged_pair_overflows_only_at_64_bits() {
    for (extension, pmis, count) in [(0, 0, 1 << 48 | 1), (0xffff, 1, 1)] {
        let counters = [(Counter(2), COUNTER_MASK), (Counter(3), extension)];
        let selectors = [(Selector(3), MERGE), (Selector(2), USER_BRANCHES | INTERRUPT)];
        let mut pmu = pmu(Shape::ZEN_2, &[counters, selectors].concat());
        assert_eq!((take_branches(&mut pmu, 2), pmu.rdpmc(2).unwrap()), (pmis, count));
    }
}

#[test]
fn first_four_counters_have_two_numbers_and_rdpmc_reaches_the_shared_ones() {
    assert_eq!([0xc001_0007, 0xc001_0207].map(ZenRegister::from_msr), [Some(Counter(3)); 2]);
    let pmu = pmu(Shape::ZEN_2, &[(ZenRegister::from_msr(0xc001_0231).unwrap(), 7)]);
    assert_eq!((pmu.rdpmc(10), pmu.rdpmc(16).is_err()), (Ok(7), true));
}

#[test]
fn stack_has_the_newest_branch_first_until_a_pmi_freezes_it() {
    let counter = [(Counter(0), COUNTER_MASK - 1), (Selector(0), USER_BRANCHES | INTERRUPT)];
    let mut pmu =
        pmu(Shape::ZEN_4, &[counter, [(DebugExtnCtl, 1 << 6), (DebugCtl, 1 << 11)]].concat());
    for from in [0x10, 0x20, 0x30] {
        pmu.take_branch(&Branch {
            kind: BranchKind::Jump,
            from,
            to: from + 1,
            begins_in_user: true,
            ends_in_user: true,
            mispredicted: false,
        });
        take_branches(&mut pmu, 1);
    }
    let stack = [0, 1, 2, 4].map(|index| pmu.read_on_zen(LbrStack(index)).unwrap());
    assert_eq!(stack, [0x20, 1 << 63 | 0x21, 0x10, 0]);
    assert_eq!(pmu.read_on_zen(GlobalStatus), Ok(LBR_FROZEN | 1));
}
