//! Counts are exact. Most of these leave the guest halfway, so that its state is saved and loaded.

use anyhow::Result;
use vpmu_core::{EventFilter, Mode};

use crate::guest::Op::{self, Branches, Cpuids, Leave, Rdpmc, Read, Write};
use crate::guest::TestVm;
use crate::guest::registers::*;
use crate::report::Findings;

/// One more counter of instructions: Intel's first fixed one, or AMD's last.
struct Third {
    control: u32,
    started: u64,
    number: u32,
    global_bit: u64,
}

fn third() -> Third {
    if is_intel() {
        Third {
            control: FIXED_CTRL,
            started: FIXED_IN_RING_3,
            number: RDPMC_FIXED,
            global_bit: FIRST_FIXED,
        }
    } else {
        Third { control: selector(5), started: USER_INSTRUCTIONS, number: 5, global_bit: 1 << 5 }
    }
}

/// Counter 0 on branches; counter 1 and the third on instructions.
fn start_three() -> Vec<Op> {
    let mut program = vec![
        Write(selector(0), user_branches()),
        Write(selector(1), USER_INSTRUCTIONS),
        Write(third().control, third().started),
    ];
    program.extend(globals().map(|globals| Write(globals.control, third().global_bit | 0b11)));
    program
}

fn read_three() -> [Op; 3] {
    [Rdpmc(0), Rdpmc(1), Rdpmc(third().number)]
}

pub fn all_counters(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    let general = 0..vm.counters();
    let mut program: Vec<_> =
        general.clone().map(|index| Write(selector(index), user_branches())).collect();
    if is_intel() {
        program.extend([
            Write(FIXED_CTRL, 0x111 * FIXED_IN_RING_3),
            Write(GLOBAL_CTRL, (0b111 * FIRST_FIXED) | ((1 << general.end) - 1)),
        ]);
    }
    program.extend([Branches(60_000), Leave, Branches(40_000)]);
    let branches = vcpu.read_all(&[program, general.map(Rdpmc).collect()].concat())?;
    findings.note("counters", branches.len() as u64);
    findings.count("fewest_branches", branches.iter().copied().min().unwrap_or(0), 100_000);
    findings.count("most_branches", branches.iter().copied().max().unwrap_or(0), 100_000);

    if is_intel() {
        let [instructions, cycles, reference_cycles] =
            vcpu.run(&[0, 1, 2].map(|index| Read(FIXED_COUNTER + index)))?;
        findings.count("instructions", instructions, 200_000);
        findings.at_least("cycles", cycles.min(reference_cycles), 1000);
    }
    Ok(())
}

pub fn emulated_instructions(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let [branches, instructions, third] = vcpu
        .run(&[&start_three()[..], &[Cpuids(100), Leave, Cpuids(100)], &read_three()].concat())?;
    findings.count("branches", branches, 2 * 200);
    findings.count("instructions", instructions, 7 * 200);
    findings.count("on_another_counter", third, 7 * 200);
    Ok(())
}

pub fn boundaries(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (_vm, mut vcpu) = TestVm::new(mode)?;
    let [past_sign_bit, past_wrap] = vcpu.run(&[
        Write(selector(0), user_branches()),
        Write(selector(1), user_branches()),
        Write(counter(0), (1 << 31) - 500),
        Write(counter(1), WRAP - 500),
        Leave,
        Branches(1000),
        Leave,
        Rdpmc(0),
        Rdpmc(1),
    ])?;
    findings.count("past_2^31", past_sign_bit.wrapping_sub(1 << 31), 500);
    findings.count("past_2^48", past_wrap, 500);
    if let Some(overflows) = vcpu.overflows()? {
        findings.exactly("overflowed", overflows, 0b10);
    }

    // Intel's older number extends the sign, and AMD's does not.
    let (legacy, wanted) =
        if is_intel() { (LEGACY_COUNTER, WRAP - (1 << 31)) } else { (AMD_LEGACY_COUNTER, 1 << 31) };
    let [value] = vcpu.run(&[Write(legacy, 1 << 31), Leave, Rdpmc(0)])?;
    findings.exactly("by_legacy_number", value, wanted);
    Ok(())
}

pub fn reserved_bits(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    let mut forbidden = vec![Write(selector(vm.counters()), user_branches())];
    if is_intel() {
        forbidden.extend([
            Write(selector(0), 1 << 63),
            Write(FIXED_CTRL, 1 << 63),
            Write(counter(0), WRAP),
            Write(GLOBAL_CTRL, 1 << 62),
            Write(GLOBAL_STATUS, 1),
        ]);
    }
    if is_intel() && mode != Mode::Trusted {
        forbidden.push(Write(selector(0), user_branches() | ANY_THREAD));
        forbidden.push(Write(FIXED_CTRL, FIXED_IN_RING_3 | FIXED_ANY_THREAD));
    }
    // With no counter enabled KVM answers, and with one the hardware answers some.
    for (name, setup) in
        [("accepted_when_idle", Vec::new()), ("accepted_when_loaded", start_three())]
    {
        let outcomes = vcpu.try_run(&[&setup[..], &forbidden].concat())?;
        findings.exactly(name, outcomes[setup.len()..].iter().flatten().count() as u64, 0);
    }
    if is_intel() {
        return Ok(());
    }

    // AMD's selectors take any value, and one bit of it would count the host. An exit has hundreds
    // of branches there, and the entry after it counts as one of the guest's.
    const EXITS: u64 = 200;
    let [branches] = vcpu.run(&[
        Write(selector(0), kernel_branches() | AMD_HOST_ONLY),
        Write(counter(0), 0),
        Cpuids(EXITS / 2),
        Rdpmc(0),
    ])?;
    findings.at_most("host_only", branches, 2 * EXITS);
    Ok(())
}

pub fn filter(mode: Mode, findings: &mut Findings) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    let workload = [
        &[Branches(1000), Cpuids(10)][..],
        &read_three(),
        &[Read(selector(1)), Read(third().control)],
    ]
    .concat();

    vm.pmu.set_filter(&vm.fd, &EventFilter::new(None, &["instructions".parse()?])?)?;
    let [branches, instructions, on_third, selected, control] =
        vcpu.run(&[&start_three(), &workload[..]].concat())?;
    findings.count("allowed", branches, 1020);
    findings.exactly("denied", instructions + on_third, 0);
    findings.exactly(
        "read_back",
        ((selected, control) == (USER_INSTRUCTIONS, third().started)).into(),
        1,
    );

    // The new filter must take hold of counters that are already running.
    vm.pmu.set_filter(&vm.fd, &EventFilter::new(Some(&["instructions".parse()?]), &[])?)?;
    let [branches_later, _, on_third, _, _] = vcpu.run(&workload)?;
    findings.count("newly_allowed", on_third, 2070);
    findings.exactly("newly_denied", branches_later - branches, 0);
    Ok(())
}
