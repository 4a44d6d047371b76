//! Adds the guest's stack to each sample of a vCPU's thread. This runs on that thread.

use std::cell::Cell;
use std::sync::Arc;

use kvm_bindings::{KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;
use vm_memory::{
    GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion, VolatileMemory,
};
use vm_profile::format::Record;
use vm_profile::record::{Recorder, ThreadSampler};
use x86::controlregs::Cr4;
use x86::msr::IA32_LSTAR;

use super::guest_stack::Registers;
use crate::target::VcpuObserver;

pub struct VcpuSampler {
    pub index: u32,
    pub events: ThreadSampler,
    pub recorder: Arc<Recorder>,
    pub memory: GuestMemoryMmap,
    pub has_syscall_entry: Cell<bool>,
    /// Whether a sample has come since the last entry.
    pub was_sampled: bool,
}

/// Returns `None` if this vCPU does not have the MSR.
pub fn read_msr(vcpu: &VcpuFd, index: u32) -> Option<u64> {
    let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
    (vcpu.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
}

/// `are_at_hand` says that KVM left the registers in the shared page.
fn registers(vcpu: &VcpuFd, are_at_hand: bool) -> Option<Registers> {
    let (general, special) = if are_at_hand {
        let left = vcpu.sync_regs();
        (left.regs, left.sregs)
    } else {
        (vcpu.get_regs().ok()?, vcpu.get_sregs().ok()?)
    };
    let in_64_bit_mode = special.cs.l != 0;
    Some(Registers {
        rip: general.rip.wrapping_add(if in_64_bit_mode { 0 } else { special.cs.base }),
        rsp: general.rsp,
        rbp: general.rbp,
        cr3: special.cr3,
        in_user_mode: special.ss.dpl == 3,
        in_64_bit_mode,
        has_five_levels: special.cr4 & Cr4::CR4_ENABLE_LA57.bits() as u64 != 0,
    })
}

/// A stack takes dozens of words, so this goes around the slower `Bytes::load`.
pub fn word_at(memory: &GuestMemoryMmap, address: u64) -> Option<u64> {
    memory.iter().find_map(|region| {
        let offset = address.checked_sub(region.start_addr().0)?.try_into().ok()?;
        Some(MmapRegion::get_ref(region, offset).ok()?.load())
    })
}

impl VcpuObserver for VcpuSampler {
    fn after_signal(&mut self, vcpu: &mut VcpuFd) -> bool {
        let are_at_hand = vcpu.get_kvm_run().kvm_valid_regs != 0;
        let found = self.events.drain(&self.recorder, || {
            if !self.has_syscall_entry.get()
                && let Some(entry) = read_msr(vcpu, IA32_LSTAR).filter(|&entry| entry != 0)
            {
                self.has_syscall_entry.set(true);
                self.recorder.add(&Record::SyscallEntry(entry));
            }
            let memory = |address| word_at(&self.memory, address);
            Some(registers(vcpu, are_at_hand)?.stack(self.index, memory))
        });
        self.was_sampled |= found;
        found
    }

    fn before_entry(&mut self, vcpu: &mut VcpuFd) {
        self.after_signal(vcpu);
        // Registers that KVM leaves in the shared page spare a guest that computes two system calls
        // for each sample, but would slow every exit of one that does I/O.
        let both = KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS;
        vcpu.get_kvm_run().kvm_valid_regs =
            if std::mem::take(&mut self.was_sampled) { both.into() } else { 0 };
    }
}
