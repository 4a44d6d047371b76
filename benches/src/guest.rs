//! A VM that is set up for one operation.

use anyhow::{Context, Result, bail, ensure};
use kvm_bindings::kvm_regs;
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::{HostPmu, Mode, Request, VmPmu};
use vpmu_selftest::guest::registers::{
    AMD_SELECTOR, AMD_STATUS_CLEAR, AS_NMI, LEGACY_COUNTER, LVTPC, Pmu, STATUS_RESET, pmu, selector,
};
use x86::irq::{GENERAL_PROTECTION_FAULT_VECTOR, NONMASKABLE_INTERRUPT_VECTOR};
use x86::msr::{IA32_APIC_BASE, IA32_X2APIC_SIVR};

use crate::operation::{Counting, Operation, Routine};

/// The most turns in one run. A run of PMIs is then too short to be demoted for flooding.
pub const MAX_TURNS: u32 = 10_000;

const VMM_PORT: u16 = 0x10;
const CODE: u16 = 0x1000;
const ROUTINE_SIZE: u16 = 64;
const MEMORY_SIZE: usize = 0x3000;

std::arch::global_asm!(
    include_str!("routines.S"),
    VMM_PORT = const VMM_PORT,
    COUNTER = const LEGACY_COUNTER,
    STATUS_RESET = const STATUS_RESET,
    AMD_COUNTER = const AMD_SELECTOR + 1,
    AMD_STATUS_CLEAR = const AMD_STATUS_CLEAR,
    LVTPC = const LVTPC,
    AS_NMI = const AS_NMI,
);

// SAFETY: the assembly above defines it, read-only, as this many aligned routines.
unsafe extern "C" {
    safe static bench_routines: [u8; (Routine::FaultHandler as usize + 1) * ROUTINE_SIZE as usize];
}

fn address_of(routine: Routine) -> u16 {
    let routine = match (routine, pmu()) {
        (Routine::Pmi, Pmu::Zen2 | Pmu::Zen4) => Routine::PmiOnAmd,
        (Routine::NmiHandler, Pmu::Zen2) => Routine::NmiHandlerOnZen2,
        (Routine::NmiHandler, Pmu::Zen4) => Routine::NmiHandlerOnZen4,
        _ => routine,
    };
    CODE + routine as u16 * ROUTINE_SIZE
}

/// A VM that is ready to repeat an operation.
pub struct Guest {
    /// What each run begins with.
    registers: kvm_regs,
    pmu: VmPmu,
    vcpu: VcpuFd,
    vm: VmFd,
    _memory: GuestMemoryMmap,
}

impl Guest {
    /// Fails with the reason if the host lacks the mode, or the mode what the operation needs.
    pub fn new(mode: Mode, operation: Operation) -> Result<Self> {
        let kvm = Kvm::new().context("cannot open /dev/kvm")?;
        let host = HostPmu::probe(&kvm)?;
        let plan = host.plan(Request::Exactly(mode))?;
        let has_pmu = mode != Mode::Off;
        ensure!(has_pmu || !operation.needs_pmu(), "it needs a PMU in the guest");

        let vm = kvm.create_vm()?;
        let memory = map_memory(&vm)?;
        vm.create_irq_chip()?;
        let mut pmu = plan.enable(&vm)?;
        let vcpu = vpmu_selftest::guest::create_vcpu(&kvm, &vm, &mut pmu, 0)?;
        let mut system = vcpu.get_sregs()?;
        (system.cs.base, system.cs.selector) = (0, 0);
        vcpu.set_sregs(&system)?;

        let registers = kvm_regs {
            rip: address_of(operation.routine).into(),
            rax: (operation.eax)(),
            rbx: operation.ebx.into(),
            rcx: operation.ecx.number().context("this PMU has no global registers")?.into(),
            rdx: operation.edx.into(),
            ..Default::default()
        };
        let mut guest = Self { registers, pmu, vcpu, vm, _memory: memory };
        guest.start_counting(if has_pmu { operation.counting } else { Counting::Nothing })?;
        // The first turns fault pages in and create perf events.
        guest.run(100)?;
        Ok(guest)
    }

    fn start_counting(&mut self, counting: Counting) -> Result<()> {
        const X2APIC_OF_BOOT_CPU: u64 = 0xfee0_0d00;
        const APIC_ENABLED: u64 = 0x1ff;

        // As Linux leaves them.
        let apic = [
            (IA32_APIC_BASE, X2APIC_OF_BOOT_CPU),
            (IA32_X2APIC_SIVR, APIC_ENABLED),
            (LVTPC, AS_NMI),
        ];
        let selectors = counting.selectors().into_iter().map(|value| (selector(0), value));
        let rip = address_of(Routine::Wrmsr).into();
        apic.into_iter().chain(selectors).try_for_each(|(msr, rax)| {
            self.enter(kvm_regs { rip, rax, rcx: msr.into(), ..Default::default() }, 1)
        })
    }

    fn enter(&mut self, registers: kvm_regs, turns: u32) -> Result<()> {
        const RFLAGS_RESERVED: u64 = 1 << 1;
        self.vcpu.set_regs(&kvm_regs {
            rsp: MEMORY_SIZE as u64,
            rsi: turns.into(),
            rflags: RFLAGS_RESERVED,
            ..registers
        })?;
        match self.vcpu.run()? {
            VcpuExit::IoOut(VMM_PORT, _) => Ok(()),
            exit => bail!("the guest stopped with {exit:?}"),
        }
    }

    /// Does the operation from 1 to [`MAX_TURNS`] times, in one call of `KVM_RUN`.
    pub fn run(&mut self, turns: u32) -> Result<()> {
        ensure!((1..=MAX_TURNS).contains(&turns), "a run cannot have {turns} turns");
        self.enter(self.registers, turns)
    }

    /// Clears the strikes that a run of PMIs has earned, which would add up to a demotion.
    pub fn pardon(&mut self) -> Result<()> {
        ensure!(self.pmu.statistics()?.demotions.flooding == 0, "the guest was demoted");
        Ok(self.pmu.change_mode(&self.vm, self.pmu.mode())?)
    }
}

fn map_memory(vm: &VmFd) -> Result<GuestMemoryMmap> {
    let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY_SIZE)])?;
    memory.write_slice(&bench_routines, GuestAddress(CODE.into()))?;
    for (vector, handler) in [
        (NONMASKABLE_INTERRUPT_VECTOR, Routine::NmiHandler),
        (GENERAL_PROTECTION_FAULT_VECTOR, Routine::FaultHandler),
    ] {
        memory.write_obj(address_of(handler), GuestAddress(4 * u64::from(vector)))?;
    }
    // SAFETY: `Guest` keeps the mapping for as long as the vCPU.
    unsafe { vpmu_selftest::guest::give_memory(vm, &memory) }?;
    Ok(memory)
}
