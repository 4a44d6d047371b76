//! Names for the reasons of VM exits.

/// KVM's own counters, and the reasons that they stand for. It has none for the rest.
pub const COUNTED_BY_KVM: [(&str, &str); 6] = [
    ("irq_exits", "external_interrupt"),
    ("irq_window_exits", "interrupt_window"),
    ("nmi_window_exits", "nmi_window"),
    ("halt_exits", "hlt"),
    ("hypercalls", "vmcall"),
    ("io_exits", "io_instruction"),
];

/// The name of a VMX basic exit reason, after Linux's `asm/vmx.h`.
pub fn vmx_name(reason: usize) -> String {
    match reason {
        0 => "exception_nmi",
        1 => "external_interrupt",
        2 => "triple_fault",
        3 => "init_signal",
        7 => "interrupt_window",
        8 => "nmi_window",
        9 => "task_switch",
        10 => "cpuid",
        12 => "hlt",
        13 => "invd",
        14 => "invlpg",
        15 => "rdpmc",
        18 => "vmcall",
        28 => "cr_access",
        29 => "dr_access",
        30 => "io_instruction",
        31 => "msr_read",
        32 => "msr_write",
        33 => "invalid_state",
        36 => "mwait_instruction",
        39 => "monitor_instruction",
        40 => "pause_instruction",
        43 => "tpr_below_threshold",
        44 => "apic_access",
        45 => "eoi_induced",
        48 => "ept_violation",
        49 => "ept_misconfig",
        52 => "preemption_timer",
        54 => "wbinvd",
        55 => "xsetbv",
        56 => "apic_write",
        58 => "invpcid",
        62 => "pml_full",
        74 => "bus_lock",
        75 => "notify",
        _ => return format!("reason_{reason}"),
    }
    .into()
}
