//! RDMSR, WRMSR and RDPMC.
//!
//! Bochs calls the two MSR methods after its privilege and MSR-bitmap checks, and for the VMCS's
//! MSR lists.

use std::mem;

use x86::msr;
use x86::vmx::vmcs::control::{PRIMARY_PROCBASED_EXEC_CONTROLS, PrimaryControls};

use super::binary::Function;
use super::cpu::Cpu;
use super::{energy, execution, platform, svm, trace, vmcb, with_cpu, with_machine, with_pmu, zen};
use crate::model::trace::Register as TraceRegister;
use crate::model::{GeneralProtection, Rapl, Register, ZenRegister};

const ZEN_POWER_UNIT: u32 = 0xc001_0299;
const ZEN_PACKAGE_ENERGY: u32 = 0xc001_029b;

// SAFETY: the signature is that of the mangled name, with `this` first.
static RDMSR: Function<extern "C" fn(Cpu, u32, &mut u64) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C5rdmsrEjPm") };
// SAFETY: as above.
static WRMSR: Function<extern "C" fn(Cpu, u32, u64) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C5wrmsrEjm") };
// SAFETY: as above; the hook has no use for the decoded instruction.
static RDPMC: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C5RDPMCEP15bxInstruction_c") };

pub fn install() {
    RDMSR.detour(rdmsr);
    WRMSR.detour(wrmsr);
    RDPMC.detour(rdpmc);
}

/// Decodes an MSR's number, and counts an access to the PMU or LVTPC. DEBUGCTL is left out of the
/// count, as KVM reads it before each entry whether or not the guest has a PMU.
fn access<R>(cpu: Cpu, number: u32, decode: fn(u32) -> Option<R>) -> Option<R> {
    let register = decode(number);
    if register.is_some() && number != msr::IA32_DEBUGCTL || number == msr::IA32_X2APIC_LVT_PMI {
        with_cpu(cpu.id(), |state| state.msr_accesses += 1);
    }
    register
}

extern "C" fn rdmsr(cpu: Cpu, number: u32, value: &mut u64) -> bool {
    if let Some(outcome) = read(cpu, number) {
        return outcome.map(|read| *value = read).is_ok();
    }
    let exists = RDMSR.original()(cpu, number, value);
    *value |= platform::missing_bits(number);
    exists
}

extern "C" fn wrmsr(cpu: Cpu, number: u32, value: u64) -> bool {
    if let Some(outcome) = write(cpu, number, value) {
        return outcome.is_ok();
    }
    if is_nmi_ipi(number, value) && with_machine(|machine| mem::take(&mut machine.overtakes_nmi)) {
        cpu.restart_instruction();
        cpu.deliver_nmi();
        return true;
    }
    let was_masked = number == msr::IA32_X2APIC_LVT_PMI && cpu.lvtpc_is_masked();
    let accepted = WRMSR.original()(cpu, number, value);
    if was_masked && !cpu.lvtpc_is_masked() {
        with_cpu(cpu.id(), |state| state.pmu.notice_unmasking());
    }
    accepted
}

fn is_nmi_ipi(number: u32, value: u64) -> bool {
    const DELIVERY_MODE: u64 = 0x700;
    const NMI_MODE: u64 = 0x400;
    number == msr::IA32_X2APIC_ICR && value & DELIVERY_MODE == NMI_MODE
}

/// Reads an MSR, unless it is left to Bochs.
fn read(cpu: Cpu, number: u32) -> Option<Result<u64, GeneralProtection>> {
    if zen().is_some() {
        if let Some(register) = access(cpu, number, ZenRegister::from_msr) {
            return Some(with_pmu(cpu, |pmu| pmu.read_on_zen(register)));
        }
    } else if let Some(register) = access(cpu, number, Register::from_msr) {
        return Some(with_pmu(cpu, |pmu| pmu.read(register)));
    }
    if let Some(register) = TraceRegister::from_msr(number) {
        return Some(with_cpu(cpu.id(), |state| state.tracer.read(register)));
    }
    Some(Ok(match number {
        msr::IA32_APERF => with_cpu(cpu.id(), |state| state.aperf.read(cpu.executed())),
        msr::IA32_MPERF => with_cpu(cpu.id(), |state| state.mperf.read(cpu.executed())),
        msr::MSR_RAPL_POWER_UNIT | ZEN_POWER_UNIT => Rapl::UNITS,
        msr::MSR_PKG_ENERGY_STATUS | ZEN_PACKAGE_ENERGY => energy::status(cpu),
        _ => platform::constant_msr(number)?,
    }))
}

/// Writes an MSR, unless it is left to Bochs. A write takes effect within its own tick: the WRMSR
/// that starts a counter is counted, and the one that stops it is not.
fn write(cpu: Cpu, number: u32, value: u64) -> Option<Result<(), GeneralProtection>> {
    if zen().is_some() {
        if let Some(register) = access(cpu, number, ZenRegister::from_msr) {
            return Some(with_pmu(cpu, |pmu| pmu.write_on_zen(register, value)));
        }
    } else if let Some(register) = access(cpu, number, Register::from_msr) {
        let (outcome, watches) =
            with_pmu(cpu, |pmu| (pmu.write(register, value), pmu.watches_sibling()));
        with_machine(|machine| {
            if let Some(sibling) = machine.sibling(cpu.id()) {
                sibling.is_watched_by_sibling = watches;
            }
        });
        return Some(outcome);
    }
    if let Some(register) = TraceRegister::from_msr(number) {
        return Some(trace::write(cpu, register, value));
    }
    match number {
        msr::IA32_APERF => with_cpu(cpu.id(), |state| state.aperf.write(value, cpu.executed())),
        msr::IA32_MPERF => with_cpu(cpu.id(), |state| state.mperf.write(value, cpu.executed())),
        msr::MSR_RAPL_POWER_UNIT | msr::MSR_PKG_ENERGY_STATUS | msr::MSR_PLATFORM_INFO => {
            return Some(Err(GeneralProtection));
        }
        _ => return None,
    }
    Some(Ok(()))
}

extern "C" fn rdpmc(cpu: Cpu) {
    const EXIT_REASON_RDPMC: u32 = 15;
    if cpu.in_user_mode() && !cpu.user_may_rdpmc() {
        cpu.raise_general_protection();
    }
    if cpu.in_svm_guest() {
        if cpu.vmcb().get(vmcb::INTERCEPTS) & vmcb::INTERCEPT_RDPMC != 0 {
            cpu.exit_svm_guest(svm::EXIT_RDPMC);
        }
    } else if cpu.in_guest()
        && cpu.vmread32(PRIMARY_PROCBASED_EXEC_CONTROLS) & PrimaryControls::RDPMC_EXITING.bits()
            != 0
    {
        cpu.exit_guest(EXIT_REASON_RDPMC);
    }
    with_cpu(cpu.id(), |state| state.msr_accesses += 1);
    match with_pmu(cpu, |pmu| pmu.rdpmc(cpu.ecx())) {
        Ok(value) => cpu.set_edx_eax(value),
        Err(_) => cpu.raise_general_protection(),
    }
    // In Bochs each instruction's own handler retires it.
    cpu.commit_rip();
    execution::retire(cpu.id());
    cpu.count_tick();
}
