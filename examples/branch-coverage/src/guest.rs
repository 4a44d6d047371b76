//! A VM that runs the function under test, and reads its branches from shared memory.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, kvm_dtable, kvm_regs, kvm_segment, kvm_userspace_memory_region,
};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vpmu_core::{HostPmu, Request};

const PAGE_TABLES: [u64; 3] = [0x1000, 0x2000, 0x3000];
const GDT: u64 = 0x4000;
const IDT: u64 = 0x5000;
const CODE: u64 = 0x6000;
const STACK: u64 = 0x8000;
const INPUT: u64 = 0x8000;
/// Pairs of 32-bit addresses, of which the first pair holds the number of the others.
const LOG: u64 = 0x9000;
const MEMORY_SIZE: usize = 2 << 20;

const CODE_SIZE: usize = 0x400;
const INPUT_SIZE: usize = 100;
const END_PORT: u16 = 0x10;

std::arch::global_asm!(
    include_str!("guest.S"),
    CODE_SIZE = const CODE_SIZE,
    INPUT = const INPUT,
    INPUT_SIZE = const INPUT_SIZE,
    LOG = const LOG,
    END_PORT = const END_PORT,
);

// SAFETY: the assembly above defines it, read-only and padded to this size.
unsafe extern "C" {
    safe static guest_start: [u8; CODE_SIZE];
}

/// Where a label of guest.S is in the guest.
macro_rules! address {
    ($site:ident) => {{
        // SAFETY: the assembly above defines it, and only its address is used.
        unsafe extern "C" {
            #[link_name = concat!("guest_", stringify!($site))]
            safe static SITE: u8;
        }
        CODE + ((&raw const SITE).addr() - guest_start.as_ptr().addr()) as u64
    }};
}

fn name_of(address: u32) -> String {
    macro_rules! sites {
        ($($site:ident)*) => { [$((address!($site), stringify!($site))),*] };
    }
    let sites = sites![harness done parse sum sum_again not_f not_u not_z call_bug leave bug];
    let site = sites.iter().find(|(site, _)| *site == u64::from(address));
    site.map_or_else(|| format!("{address:#x}"), |(_, name)| (*name).to_owned())
}

/// How often each edge, written as `from->to`, was taken.
pub type Coverage = BTreeMap<String, u32>;

pub struct Guest {
    vcpu: VcpuFd,
    memory: GuestMemoryMmap,
}

impl Guest {
    pub fn new() -> Result<Self> {
        let kvm = Kvm::new()?;
        let plan = HostPmu::probe(&kvm)?.plan(Request::Passthrough)?.with_lbr()?;

        let vm = kvm.create_vm()?;
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)])?;
        let region = kvm_userspace_memory_region {
            memory_size: MEMORY_SIZE as u64,
            userspace_addr: memory.get_host_address(GuestAddress(0))?.expose_provenance() as u64,
            ..Default::default()
        };
        // SAFETY: the mapping is that long, and `Guest` keeps it for as long as the vCPU.
        unsafe { vm.set_user_memory_region(region) }?;
        vm.create_irq_chip()?;
        let mut pmu = plan.enable(&vm)?;

        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        for leaf in cpuid.as_mut_slice() {
            let registers = [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx];
            [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
                pmu.adjust_cpuid(leaf.function, leaf.index, registers);
        }
        let vcpu = vm.create_vcpu(0)?;
        vcpu.set_cpuid2(&cpuid)?;
        pmu.add_vcpu(&vcpu)?;

        let guest = Self { vcpu, memory };
        guest.load()?;
        Ok(guest)
    }

    /// Long mode on one large page, with an x2APIC and a gate for NMIs.
    fn load(&self) -> Result<()> {
        let write = |value: u64, address: u64| self.memory.write_obj(value, GuestAddress(address));
        let [top, middle, bottom] = PAGE_TABLES;
        write(middle | 0x3, top)?;
        write(bottom | 0x3, middle)?;
        write(0x83, bottom)?;
        write(0x0020_9b00 << 32, GDT + 8)?;
        write(0x8e00 << 32 | 8 << 16 | address!(nmi), IDT + 2 * 16)?;
        self.memory.write_slice(&guest_start, GuestAddress(CODE))?;

        let mut system = self.vcpu.get_sregs()?;
        system.cs =
            kvm_segment { selector: 8, type_: 0xb, s: 1, l: 1, present: 1, ..Default::default() };
        system.gdt = kvm_dtable { base: GDT, limit: 0xfff, ..Default::default() };
        system.idt = kvm_dtable { base: IDT, ..system.gdt };
        (system.cr0, system.cr3, system.cr4, system.efer) = (0x8000_0011, top, 0x20, 0x500);
        system.apic_base |= 1 << 10;
        self.vcpu.set_sregs(&system)?;
        Ok(self.vcpu.set_regs(&kvm_regs {
            rip: CODE,
            rsp: STACK,
            rflags: 2,
            ..Default::default()
        })?)
    }

    pub fn cover(&mut self, input: &[u8]) -> Result<Coverage> {
        ensure!(input.len() <= INPUT_SIZE, "an input has at most {INPUT_SIZE} bytes");
        let mut padded = [0; INPUT_SIZE];
        padded[..input.len()].copy_from_slice(input);
        self.memory.write_slice(&padded, GuestAddress(INPUT))?;
        self.memory.write_obj(0_u32, GuestAddress(LOG))?;
        match self.vcpu.run()? {
            VcpuExit::IoOut(END_PORT, _) => {}
            exit => bail!("the guest stopped with {exit:?}"),
        }

        let mut coverage = Coverage::new();
        for index in 1..=u64::from(self.memory.read_obj::<u32>(GuestAddress(LOG))?) {
            let [from, to]: [u32; 2] = self.memory.read_obj(GuestAddress(LOG + 8 * index))?;
            *coverage.entry(format!("{}->{}", name_of(from), name_of(to))).or_default() += 1;
        }
        Ok(coverage)
    }
}
