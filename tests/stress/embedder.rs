//! What another VMM sees of the shim and of vpmu-core.

use anyhow::Result;
use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use kvm_ioctls::Kvm;
use perf_event::Builder;
use perf_event::events::Hardware;
use vpmu_core::{HostPmu, Mode, Request};
use vpmu_selftest::guest::Op::{Branches, Rdpmc, Spin, Write};
use vpmu_selftest::guest::registers::{AS_NMI, selector, user_branches};
use vpmu_selftest::guest::{Field, TestVm, create_vcpu};
use vpmu_selftest::scheduling::pin_this_thread;

use crate::PERIOD;

/// Prints the error of each call that comes too early or too late.
pub fn misorder(mode: Mode) -> Result<()> {
    let kvm = Kvm::new()?;
    let plan = HostPmu::probe(&kvm)?.plan(Request::Exactly(mode))?;
    let vm = kvm.create_vm()?;
    let mut errors = vec![plan.enable(&vm).err()];
    vm.create_irq_chip()?;
    let mut pmu = plan.enable(&vm)?;
    let vcpu = vm.create_vcpu(0)?;
    errors.extend([plan.enable(&vm).err(), pmu.add_vcpu(&vcpu).err()]);
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
    errors.push(pmu.add_vcpu(&vcpu).err());
    errors.iter().flatten().for_each(|error| println!("{error}"));
    Ok(())
}

/// Prints the errors of a VM with no irqchip, and of one that host perf overtakes after the probe.
pub fn miss_upstream(mode: Mode) -> Result<()> {
    let kvm = Kvm::new()?;
    let plan = HostPmu::probe(&kvm)?.plan(Request::Exactly(mode))?;
    let vm = kvm.create_vm()?;
    create_vcpu(&kvm, &vm, &mut plan.enable(&vm)?, 0).err().inspect(|error| println!("{error}"));

    let vm = kvm.create_vm()?;
    vm.create_irq_chip()?;
    let (pmu, _event) = (plan.enable(&vm)?, Builder::new(Hardware::CPU_CYCLES).build()?);
    let refusal = vm.create_vcpu(0).err().and_then(|error| pmu.explain(&error.into()));
    refusal.inspect(|error| println!("{error}"));
    Ok(())
}

/// Leaves the guest while its PMI skids, and then from inside the handler, before it rearms.
pub fn show_pmi(mode: Mode) -> Result<()> {
    const MASK_BYTE_OF_LVTPC: usize = 0x342;
    for (moment, program) in
        [("on its way", &[Branches(PERIOD)][..]), ("in service", &[Branches(PERIOD), Spin(10_000)])]
    {
        let (_vm, mut vcpu) = TestVm::new(mode)?;
        // So that no first touch of a page adds an exit.
        let [] = vcpu.run(&[Branches(1)])?;
        vcpu.start_sampling(user_branches(), PERIOD, AS_NMI)?;
        vcpu.mailbox.set(Field::RearmWith, 0);
        vcpu.mailbox.set(Field::StopInHandler, 1);
        vcpu.try_run(program)?;
        let masked = vcpu.fd.get_lapic()?.regs[MASK_BYTE_OF_LVTPC] & 1;
        let nmi = vcpu.fd.get_vcpu_events()?.nmi;
        println!("{moment}: masked={masked} pending={} blocked={}", nmi.pending, nmi.masked);
    }
    Ok(())
}

/// Begins on CPU 0 of a hybrid host, moves to CPU 1, and comes back.
pub fn stray(mode: Mode) -> Result<()> {
    let (vm, mut vcpu) = TestVm::new(mode)?;
    for cpu in [0, 1, 0] {
        pin_this_thread(cpu)?;
        let [branches] =
            vcpu.run(&[Write(selector(0), user_branches()), Branches(1000), Rdpmc(0)])?;
        println!("branches={branches}");
    }
    println!("{}", vm.pmu.statistics()?.warning().unwrap_or_default());
    Ok(())
}
