//! A guest in 64-bit mode that switches between two address spaces.

use anyhow::{Context, Result, bail};
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, kvm_regs, kvm_segment};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::{Cr3Trace, Cr3Tracer, HostPmu, Mode, Request};
use x86::controlregs::{Cr0, Cr4};

/// Their roots. Both map the first 2 MiB.
pub const ADDRESS_SPACES: [u64; 2] = [0x2000, 0x4000];
const TABLES: [u64; 2] = [0x5000, 0x6000];
const CODE: u64 = 0x1000;

#[rustfmt::skip]
const ROUTINE: &[u8] = &[
    0x48, 0x31, 0xd8, // xor rax, rbx
    0x0f, 0x22, 0xd8, // mov cr3, rax
    0xff, 0xce,       // dec esi
    0x75, 0xf6,       // jnz to the start
    0xe6, 0x10,       // out 0x10, al
];

/// A VM that is ready to switch.
pub struct Switcher {
    kvm: Kvm,
    vcpu: VcpuFd,
    _vm: VmFd,
    _memory: GuestMemoryMmap,
}

/// The shim traces no vCPU that has it.
fn hide_nested_virtualization(vcpu: &VcpuFd) -> Result<()> {
    let mut leaves = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?;
    for leaf in leaves.as_mut_slice() {
        match leaf.function {
            1 => leaf.ecx &= !(1 << 5),
            0x8000_0001 => leaf.ecx &= !(1 << 2),
            _ => {}
        }
    }
    Ok(vcpu.set_cpuid2(&leaves)?)
}

impl Switcher {
    /// Fails with the reason if the host lacks the mode.
    pub fn new(mode: Mode) -> Result<Self> {
        const PRESENT_AND_WRITABLE: u64 = 3;
        const LARGE_PAGE: u64 = 1 << 7;
        const LONG_MODE: u64 = 1 << 8 | 1 << 10;
        const EXECUTE_AND_READ: u8 = 11;

        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let (vm, memory) =
            (kvm.create_vm()?, GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 0x7000)])?);
        memory.write_slice(ROUTINE, GuestAddress(CODE))?;
        let ([first, second], [upper, lower]) = (ADDRESS_SPACES, TABLES);
        for (table, entry) in [(first, upper), (second, upper), (upper, lower), (lower, LARGE_PAGE)]
        {
            memory.write_obj(entry | PRESENT_AND_WRITABLE, GuestAddress(table))?;
        }
        // SAFETY: `Switcher` keeps the mapping for as long as the vCPU.
        unsafe { vpmu_selftest::guest::give_memory(&vm, &memory) }?;
        vm.create_irq_chip()?;
        let mut pmu = HostPmu::probe(&kvm)?.plan(Request::Exactly(mode))?.enable(&vm)?;
        let vcpu = vpmu_selftest::guest::create_vcpu(&kvm, &vm, &mut pmu, 0)?;

        hide_nested_virtualization(&vcpu)?;

        let mut system = vcpu.get_sregs()?;
        system.cs =
            kvm_segment { base: 0, selector: 8, type_: EXECUTE_AND_READ, l: 1, db: 0, ..system.cs };
        system.cr0 = (Cr0::CR0_PROTECTED_MODE | Cr0::CR0_ENABLE_PAGING).bits() as u64;
        (system.cr3, system.cr4, system.efer) =
            (first, Cr4::CR4_ENABLE_PAE.bits() as u64, LONG_MODE);
        vcpu.set_sregs(&system)?;
        Ok(Self { kvm, vcpu, _vm: vm, _memory: memory })
    }

    /// Has the shim trace it.
    pub fn trace(&self) -> Result<Cr3Trace> {
        Ok(Cr3Tracer::probe(&self.kvm).context("the host has no shim")?.start(&self.vcpu)?)
    }

    /// Writes CR3 so many times, beginning with the second address space. Returns what KVM then
    /// takes CR3 to be.
    pub fn run(&mut self, writes: u32) -> Result<u64> {
        const RFLAGS_RESERVED: u64 = 1 << 1;
        let [first, second] = ADDRESS_SPACES;
        let registers = kvm_regs {
            rip: CODE,
            rax: first,
            rbx: first ^ second,
            rsi: writes.into(),
            rflags: RFLAGS_RESERVED,
            ..Default::default()
        };
        self.vcpu.set_regs(&registers)?;
        match self.vcpu.run()? {
            VcpuExit::IoOut(..) => Ok(self.vcpu.get_sregs()?.cr3),
            exit => bail!("the guest stopped with {exit:?}"),
        }
    }
}
