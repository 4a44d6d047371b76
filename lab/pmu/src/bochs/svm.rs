//! The parts of VMRUN and #VMEXIT that Bochs leaves out or gets wrong, and a count of the exits.

use super::binary::{Function, address_of, overwrite};
use super::cpu::{Cpu, EXTERNAL_INTERRUPTS};
use super::vmcb::{self, Vmcb};
use super::{die, energy, virtual_nmi, with_cpu, with_pmu};
use crate::model::{Pmu, ZenRegister};

pub const EXIT_RDPMC: i64 = 0x6f;
const EXIT_MSR: i64 = 0x7c;
const EXIT_NESTED_PAGE_FAULT: i64 = 0x400;
const EXIT_INVALID: i64 = -1;

const INJECT_EVENTS_SYMBOL: &std::ffi::CStr = c"_ZN8BX_CPU_C15SvmInjectEventsEv";

// SAFETY: the signature is that of the mangled name, with `this` first.
static INJECT_EVENTS: Function<extern "C" fn(Cpu) -> bool> =
    unsafe { Function::new(INJECT_EVENTS_SYMBOL) };
// SAFETY: as above.
static SAVE_GUEST_STATE: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C21SvmExitSaveGuestStateEv") };
// SAFETY: as above.
static LOAD_HOST_STATE: Function<extern "C" fn(Cpu, *const ())> =
    unsafe { Function::new(c"_ZN8BX_CPU_C20SvmExitLoadHostStateEP14SVM_HOST_STATE") };
// SAFETY: as above.
static UPDATE_INTERRUPT_MASKS: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C25handleInterruptMaskChangeEv") };

/// What a CPU keeps from VMRUN to #VMEXIT.
#[derive(Default)]
pub struct Run {
    /// With LBR virtualization, the host's values of [`SWAPPED`].
    hosts_controls: Option<[u64; 2]>,
    pub is_delivering_nmi: bool,
}

const SWAPPED: [(ZenRegister, vmcb::Field<u64>); 2] =
    [(ZenRegister::DebugCtl, vmcb::DEBUG_CTL), (ZenRegister::DebugExtnCtl, vmcb::DEBUG_EXTN_CTL)];

pub fn install() {
    let_injected_nmi_block_nothing();
    UPDATE_INTERRUPT_MASKS.resolve();
    INJECT_EVENTS.detour(finish_entry);
    SAVE_GUEST_STATE.detour(save_guest_state);
    LOAD_HOST_STATE.detour(load_host_state);
}

fn let_injected_nmi_block_nothing() {
    /// Where Bochs masks the CPU's own NMIs.
    const MASKING: usize = 0x129;
    const NOP: [u8; 7] = [0x0f, 0x1f, 0x80, 0, 0, 0, 0];

    // SAFETY: in the known build these bytes are one instruction, and nothing has run.
    unsafe { overwrite(address_of(INJECT_EVENTS_SYMBOL).wrapping_add(MASKING), &NOP) };
}

/// Swaps the controls of the branch records. Zen 2 has only the first.
fn swap_controls(pmu: &mut Pmu, new: [u64; 2]) -> [u64; 2] {
    [0, 1].map(|index| {
        let register = SWAPPED[index].0;
        let Ok(old) = pmu.read_on_zen(register) else { return 0 };
        if pmu.write_on_zen(register, new[index]).is_err() {
            die(format!("the VMCB holds reserved bits of {register:?}: {:#x}", new[index]));
        }
        old
    })
}

extern "C" fn finish_entry(cpu: Cpu) -> bool {
    let vmcb = cpu.vmcb();
    if !virtual_nmi::begin_run(cpu) {
        return false;
    }
    let hosts_controls = with_pmu(cpu, |pmu| {
        pmu.change_sides(true);
        (vmcb.get(vmcb::EXTENSIONS) & vmcb::LBR_VIRTUALIZATION != 0).then(|| {
            // The host's stack is lost, and the guest's stays behind after the exit.
            *pmu.branch_records() = vmcb.get(vmcb::BRANCH_RECORDS);
            swap_controls(pmu, SWAPPED.map(|(_, field)| vmcb.get(field)))
        })
    });
    with_cpu(cpu.id(), |state| {
        (state.step, state.run) = (None, Run { hosts_controls, is_delivering_nmi: false });
    });
    energy::charge(cpu);

    // Bochs has worked out which interrupts are masked while it still took itself for the host.
    if vmcb.get(vmcb::INTERRUPT_CONTROL) & vmcb::V_INTR_MASKING != 0 {
        cpu.unmask_events(EXTERNAL_INTERRUPTS);
    }
    UPDATE_INTERRUPT_MASKS.original()(cpu);
    INJECT_EVENTS.original()(cpu)
}

/// Bochs writes the whole byte that holds V_IRQ, and knows none of its other bits.
extern "C" fn save_guest_state(cpu: Cpu) {
    const KEPT: u32 = vmcb::V_GIF | vmcb::V_NMI | vmcb::V_NMI_MASK;

    let vmcb = cpu.vmcb();
    let kept = vmcb.get(vmcb::INTERRUPT_CONTROL) & KEPT;
    SAVE_GUEST_STATE.original()(cpu);
    vmcb.set(vmcb::INTERRUPT_CONTROL, vmcb.get(vmcb::INTERRUPT_CONTROL) | kept);
}

extern "C" fn load_host_state(cpu: Cpu, host: *const ()) {
    const NMI_IN_DELIVERY: u32 = 1 << 31 | 2 << 8 | 2;

    let vmcb = cpu.vmcb();
    let run = with_cpu(cpu.id(), |state| std::mem::take(&mut state.run));
    with_pmu(cpu, |pmu| {
        pmu.change_sides(false);
        if let Some(hosts) = run.hosts_controls {
            vmcb.set(vmcb::BRANCH_RECORDS, *pmu.branch_records());
            for ((_, field), guests) in SWAPPED.into_iter().zip(swap_controls(pmu, hosts)) {
                vmcb.set(field, guests);
            }
        }
    });
    // Bochs names an earlier event, unless the NMI was injected.
    if run.is_delivering_nmi {
        vmcb.set(vmcb::EXIT_INT_INFO, NMI_IN_DELIVERY);
        virtual_nmi::abandon_delivery(vmcb);
    }
    // Bochs clears only the valid bit, and KVM would take the rest for an injection.
    vmcb.set(vmcb::EVENT_INJECTION, 0);
    // Only the intercept of an instruction tells where the next one is.
    if matches!(vmcb.get(vmcb::EXIT_CODE), 0x60..=0x64 | EXIT_NESTED_PAGE_FAULT | EXIT_INVALID) {
        vmcb.set(vmcb::NEXT_RIP, 0);
    }
    with_cpu(cpu.id(), |state| {
        (state.step, state.interrupted_at) = (None, None);
        state.exits[vmx_reason(vmcb)] += 1;
    });
    // A single step that exits has not ended, and Bochs would raise its trap in the host.
    cpu.cancel_debug_trap();
    LOAD_HOST_STATE.original()(cpu, host);
    energy::charge(cpu);
}

/// Workloads ask for the count of exits by VMX's numbers, so that one program serves both machines.
fn vmx_reason(vmcb: Vmcb) -> usize {
    match vmcb.get(vmcb::EXIT_CODE) {
        0x61 => 0,
        0x60 => 1,
        0x72 => 10,
        EXIT_RDPMC => 15,
        EXIT_MSR => 31 + usize::from(vmcb.get(vmcb::EXIT_INFO_1) != 0),
        EXIT_NESTED_PAGE_FAULT => 48,
        _ => super::vmx::EXIT_REASONS - 1,
    }
}
