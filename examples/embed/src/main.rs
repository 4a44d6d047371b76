//! A whole VMM with PMU passthrough. The five numbered calls are all that passthrough takes.
//!
//! Its guest samples 100,000 branches, one in every 1,000.

use std::error::Error;

use kvm_bindings::{kvm_regs, kvm_userspace_memory_region, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::{Kvm, VcpuExit};
use vpmu_core::{Cpu, HostPmu, Request, Vendor};

const CODE_SIZE: usize = 0x200;

std::arch::global_asm!(include_str!("guest.S"), CODE_SIZE = const CODE_SIZE);

extern "C" {
    static guest_code: [u8; CODE_SIZE];
}

#[repr(align(4096))]
struct Page([u8; 4096]);

fn main() -> Result<(), Box<dyn Error>> {
    let kvm = Kvm::new()?;
    // 1 and 2: see what the host can give, before there is a VM to clean up.
    let plan = HostPmu::probe(&kvm)?.plan(Request::Passthrough)?;
    if let Some(notice) = plan.notice() {
        eprintln!("{notice}");
    }

    let vm = kvm.create_vm()?;
    let page = Box::leak(Box::new(Page([0; 4096])));
    // SAFETY: the assembly above defines it, read-only and padded to this size.
    page.0[..CODE_SIZE].copy_from_slice(unsafe { &guest_code });
    let region = kvm_userspace_memory_region {
        memory_size: 4096,
        userspace_addr: page.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: the page is never freed, and the host does not touch it again.
    unsafe { vm.set_user_memory_region(region) }?;
    vm.create_irq_chip()?;
    // 3: after the irqchip, and before the first vCPU.
    let mut pmu = plan.enable(&vm)?;

    let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    for leaf in cpuid.as_mut_slice() {
        // 4: for each leaf.
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
            pmu.adjust_cpuid(leaf.function, leaf.index, [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    }
    let mut vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&cpuid)?;
    // 5: for each vCPU, once it has its CPUID.
    pmu.add_vcpu(&vcpu)?;

    let mut system = vcpu.get_sregs()?;
    (system.cs.base, system.cs.selector) = (0, 0);
    vcpu.set_sregs(&system)?;
    // Counter 0, its selector, and branches with a PMI.
    let (rbp, rdi, rsi) = match Cpu::probe().vendor {
        Vendor::Intel => (0xc1, 0x186, 0x53_01c4),
        _ => (0xc001_0201, 0xc001_0200, 0x53_00c2),
    };
    let start = kvm_regs { rip: 0x100, rsp: 4096, rflags: 2, ..Default::default() };
    vcpu.set_regs(&kvm_regs { rbp, rdi, rsi, ..start })?;
    match vcpu.run()? {
        VcpuExit::IoOut(_, &[samples]) => println!("samples={samples}"),
        exit => return Err(format!("the guest stopped with {exit:?}").into()),
    }

    let statistics = pmu.statistics()?;
    println!("mode={} direct={}", statistics.mode, statistics.pmis.direct);
    Ok(())
}
