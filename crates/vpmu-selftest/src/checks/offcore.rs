//! A guest's offcore and frontend registers are its own.

use anyhow::Result;
use vpmu_core::{Feature, Mode};

use crate::guest::Op::{Branches, Leave, Read, Write};
use crate::guest::TestVm;
use crate::guest::registers::*;
use crate::report::Findings;
use crate::scheduling::{pin_this_thread, usable_cpus};

/// `frontend_retired` in ring 3, which has the registers loaded.
const USES_THEM: u64 = ENABLED_IN_RING_3 | 0x01c6;

pub fn other_vm(mode: Mode, findings: &mut Findings) -> Result<()> {
    pin_this_thread(usable_cpus()?[0])?;
    let new = || TestVm::with(mode, |plan| plan.with(Feature::Offcore));
    let ((_vm, mut owner), (_other_vm, mut snoop)) = (new()?, new()?);
    let (registers, marks) = ([OFFCORE, OFFCORE + 1, FRONTEND], [0x1_0001, 0x1_0002, 0x12]);
    let look =
        [[Write(selector(0), USES_THEM), Branches(100), Leave], registers.map(Read)].concat();

    let [] = owner.run(&[0, 1, 2].map(|index| Write(registers[index], marks[index])))?;
    findings.exactly("changed", (owner.run(&look)? != marks).into(), 0);
    findings.exactly("seen", (snoop.run(&look)? != [0; 3]).into(), 0);
    let accepted = snoop.try_run(&registers.map(|msr| Write(msr, 1 << 63)))?.into_iter().flatten();
    findings.exactly("reserved_bits_taken", accepted.count() as u64, 0);
    Ok(())
}
