//! A guest's slots and their shares are its own, and survive switches.

use anyhow::Result;
use vpmu_core::{EventFilter, Feature, Mode};

use crate::guest::Op::{self, Branches, Leave, Rdpmc, Read, Write};
use crate::guest::registers::*;
use crate::guest::{TestVm, Vcpu};
use crate::report::Findings;
use crate::scheduling::{pin_this_thread, usable_cpus};

/// What the first four shares add up to, but for their rounding.
const WHOLE: u64 = 0xff;

const START: [Op; 2] = [
    Write(FIXED_CTRL, FIXED_IN_RING_3 << (4 * SLOTS)),
    Write(GLOBAL_CTRL, FIRST_FIXED << SLOTS | METRICS_ENABLED),
];
const LOOK: [Op; 4] =
    [Rdpmc(RDPMC_FIXED + SLOTS), Rdpmc(RDPMC_METRICS), Read(FIXED_COUNTER + SLOTS), Read(METRICS)];

fn vm_with_topdown(mode: Mode) -> Result<(TestVm, Vcpu)> {
    pin_this_thread(usable_cpus()?[0])?;
    TestVm::with(mode, |plan| plan.with(Feature::TopDown))
}

/// The guest begins with slots that were all bad speculation, and adds a plain loop's in parts that
/// are each too small to move a share.
pub fn shares(mode: Mode, findings: &mut Findings) -> Result<()> {
    const AT_FIRST: u64 = 1 << 22;

    let (_vm, mut vcpu) = vm_with_topdown(mode)?;
    let [] = vcpu.run(&[Write(FIXED_COUNTER + SLOTS, AT_FIRST), Write(METRICS, WHOLE << 8)])?;
    let program = [&START[..], &[Branches(500), Leave].repeat(300), &LOOK].concat();
    let [slots, metrics, _, _] = vcpu.run(&program)?;

    let shares = [0, 8, 16, 24].map(|shift| metrics >> shift & WHOLE);
    let added = slots.saturating_sub(AT_FIRST);
    findings.at_least("slots", added, 300 * 1000 / 2);
    findings.at_most("shares_off_by", shares.iter().sum::<u64>().abs_diff(WHOLE), 4);
    findings.at_least(
        "bad_speculation",
        shares[1],
        (WHOLE * AT_FIRST / slots.max(1)).saturating_sub(1),
    );
    // No CPU wastes half of such a loop's slots.
    findings.at_most("at_most", shares[1], WHOLE * (AT_FIRST + added / 2) / slots.max(1));
    Ok(())
}

/// The other VM's filter denies it the slots, so that it has the hardware and counts nothing.
pub fn other_vm(mode: Mode, findings: &mut Findings) -> Result<()> {
    let ((_vm, mut owner), (other_vm, mut snoop)) =
        (vm_with_topdown(mode)?, vm_with_topdown(mode)?);
    other_vm.pmu.set_filter(&other_vm.fd, &EventFilter::new(None, &["slots".parse()?])?)?;
    let run = [&START[..], &[Write(selector(0), user_branches()), Branches(1000)], &LOOK].concat();
    let nonzero = |values: [u64; 4]| values.iter().filter(|&&value| value != 0).count() as u64;

    let own = owner.run(&run)?;
    findings.exactly("counted", nonzero(own), 4);
    findings.exactly("seen", nonzero(snoop.run(&run)?), 0);
    findings.exactly("changed", (owner.run(&LOOK)? != own).into(), 0);
    Ok(())
}
