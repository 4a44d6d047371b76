//! Adds the guest's stack to each sample of a vCPU's thread. This runs on that thread.

use std::cell::Cell;
use std::sync::Arc;

use kvm_ioctls::VcpuFd;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vm_profile::format::Record;
use vm_profile::record::{Recorder, Registers, ThreadSampler};
use x86::controlregs::Cr4;
use x86::msr::IA32_LSTAR;

use crate::vm::read_msr;

pub struct VcpuSampler {
    pub index: u32,
    pub events: ThreadSampler,
    pub recorder: Arc<Recorder>,
    pub memory: GuestMemoryMmap,
    pub has_syscall_entry: Cell<bool>,
}

fn registers(vcpu: &VcpuFd) -> Option<Registers> {
    let (general, special) = (vcpu.get_regs().ok()?, vcpu.get_sregs().ok()?);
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

impl VcpuSampler {
    /// Returns whether there was anything.
    pub fn drain(&mut self, vcpu: &VcpuFd) -> bool {
        self.events.drain(&self.recorder, || {
            if !self.has_syscall_entry.get()
                && let Some(entry) = read_msr(vcpu, IA32_LSTAR).filter(|&entry| entry != 0)
            {
                self.has_syscall_entry.set(true);
                self.recorder.add(&Record::SyscallEntry(entry));
            }
            let memory = |address| self.memory.read_obj(GuestAddress(address)).ok();
            Some(registers(vcpu)?.stack(self.index, memory))
        })
    }
}
