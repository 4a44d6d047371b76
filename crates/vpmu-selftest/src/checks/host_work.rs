//! What the checks have the host do beside a guest.

use std::arch::asm;

use anyhow::{Result, ensure};
use vpmu_core::Owner;

use crate::guest::{MEMORY_SIZE, TestVm};
use crate::report::Skip;
use crate::scheduling::usable_cpus;

pub fn require_sharing(vm: &TestVm) -> Result<()> {
    ensure!(vm.host.owner == Owner::Shared, Skip("the host does not share its PMU"));
    let cpu = usable_cpus()?[0];
    let is_efficient =
        vm.host.core_kinds.iter().any(|kind| kind.name == "efficient" && kind.contains(cpu));
    ensure!(!is_efficient, Skip("the host's events would be of the performance cores"));
    Ok(())
}

/// The host has nothing at addresses as low as the guest's.
pub fn is_a_guests(address: u64) -> bool {
    address < MEMORY_SIZE as u64
}

pub fn take_branches(branches: u64) {
    // SAFETY: it only counts a register down.
    unsafe { asm!("2: dec {0}", "jnz 2b", inout(reg) branches => _, options(nomem, nostack)) };
}
