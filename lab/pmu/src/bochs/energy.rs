//! Feeds RAPL and the ledger from Bochs's own counts of ticks, so they cost nothing per tick.

use x86::vmx::vmcs::control::EPTP_FULL;

use super::cpu::Cpu;
use super::{vmcb, with_machine};
use crate::model::{Activity, AddressSpace};

/// RAPL's `MSR_PKG_ENERGY_STATUS`.
pub fn status(cpu: Cpu) -> u64 {
    let activity = activity(cpu);
    with_machine(|machine| machine.rapl.energy_status(activity))
}

pub fn approach_wrap(cpu: Cpu) {
    let activity = activity(cpu);
    with_machine(|machine| machine.rapl.approach_wrap(activity));
}

fn activity(cpu: Cpu) -> Activity {
    Activity { elapsed: cpu.time(), executed: Cpu::all().map(Cpu::executed).sum() }
}

/// Charges what a CPU has executed to the space that it was in, and notes where it is now.
pub fn charge(cpu: Cpu) {
    let space = address_space(cpu);
    with_machine(|machine| {
        let mut stay = machine.cpu(cpu.id()).stay;
        machine.ledger.charge(&mut stay, space, cpu.executed());
        machine.cpu(cpu.id()).stay = stay;
    });
}

pub fn open_account(cpu: Cpu) {
    Cpu::all().for_each(charge);
    let space = address_space(cpu);
    with_machine(|machine| machine.ledger.open(space));
}

pub fn read_account(cpu: Cpu) -> u64 {
    Cpu::all().for_each(charge);
    let space = address_space(cpu);
    with_machine(|machine| machine.ledger.nanojoules(space))
}

fn address_space(cpu: Cpu) -> AddressSpace {
    let nested_root = || {
        if cpu.in_svm_guest() { cpu.vmcb().get(vmcb::NESTED_CR3) } else { cpu.vmread64(EPTP_FULL) }
    };
    AddressSpace::new(cpu.in_guest().then(nested_root), cpu.cr3())
}
