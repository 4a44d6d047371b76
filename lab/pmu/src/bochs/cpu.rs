//! The fields and methods of Bochs's `BX_CPU_C` that the hooks use.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use x86::apic::xapic::XAPIC_LVT_PMI;
use x86::bits32::eflags::EFlags;

use super::binary::{Function, address_of};
use super::vmcb::Vmcb;

const ID: usize = 0x30;
const RAX: usize = 0x60;
const RCX: usize = 0x68;
const RDX: usize = 0x70;
const RIP: usize = 0xe0;
const RFLAGS: usize = 0x100;
const RIP_OF_INSTRUCTION: usize = 0x118;
const EXECUTED_TICKS: usize = 0x138;
const TICKS_ON_THE_CLOCK: usize = 0x140;
const CPL: usize = 0x17d;
const DEBUG_TRAP: usize = 0x2a0;
const CR3: usize = 0x2b0;
const CR4: usize = 0x2b8;
const TSC_ADJUST: usize = 0x2d0;
const VECTOR_REGISTERS: usize = 0x480;
const LOCAL_APIC: usize = 0xd18;
const IN_VMX: usize = 0x8eb8;
const IN_GUEST: usize = 0x8eb9;
const CURRENT_VMCS: usize = 0x8ec0;
const RVI: usize = 0x8ff9;
const IDT_VECTORING_INFO: usize = 0x90a8;
const ALLOWED_SECONDARY_CONTROLS: usize = 0x9170;
const ALLOWED_EXIT_CONTROLS: usize = 0x9180;
const ALLOWED_ENTRY_CONTROLS: usize = 0x9188;
const IN_SVM_GUEST: usize = 0x91a8;
const GIF: usize = 0x91a9;
const VMCB: usize = 0x91b8;
const EVENT_IS_EXTERNAL: usize = 0x91d2;
const PENDING_EVENTS: usize = 0x91d8;
const EVENT_MASK: usize = 0x91dc;
const ASYNC_EVENT: usize = 0x91e0;

/// Bits of the pending events and the event mask.
pub const NMI: u32 = 1 << 0;
pub const VIRTUAL_INTERRUPT: u32 = 1 << 9;
pub const EXTERNAL_INTERRUPTS: u32 = 1 << 10 | 1 << 11;

const LVT_MASKED: u32 = 1 << 16;

type Apic = *mut u8;

macro_rules! methods {
    ($($name:ident = $symbol:literal: $signature:ty;)*) => {
        // SAFETY: each signature is spelled out by its mangled name, with `this` first.
        $(static $name: Function<$signature> = unsafe { Function::new($symbol) };)*

        pub fn resolve() {
            $($name.resolve();)*
            CPU_ARRAY.store(address_of(c"bx_cpu_array").cast(), Relaxed);
            CPU_COUNT.store(address_of(c"bx_cpu_count"), Relaxed);
        }
    };
}

methods! {
    EXCEPTION = c"_ZN8BX_CPU_C9exceptionEjt": extern "C" fn(Cpu, u32, u16) -> !;
    VM_EXIT = c"_ZN8BX_CPU_C6VMexitEjm": extern "C" fn(Cpu, u32, u64);
    SVM_EXIT = c"_ZN8BX_CPU_C10Svm_VmexitEimm": extern "C" fn(Cpu, i64, u64, u64) -> !;
    VMREAD32 = c"_ZN8BX_CPU_C8VMread32Ej": extern "C" fn(Cpu, u32) -> u32;
    VMREAD64 = c"_ZN8BX_CPU_C8VMread64Ej": extern "C" fn(Cpu, u32) -> u64;
    VMWRITE64 = c"_ZN8BX_CPU_C9VMwrite64Ejm": extern "C" fn(Cpu, u32, u64);
    COMPUTE_FLAGS = c"_ZN8BX_CPU_C11force_flagsEv": extern "C" fn(Cpu);
    GET_TSC = c"_ZN8BX_CPU_C7get_TSCEv": extern "C" fn(Cpu) -> u64;
    GET_VIRTUAL_TSC = c"_ZN8BX_CPU_C15get_Virtual_TSCEv": extern "C" fn(Cpu) -> u64;
    DELIVER_NMI = c"_ZN8BX_CPU_C11deliver_NMIEv": extern "C" fn(Cpu);
    APIC_READ = c"_ZN15bx_local_apic_c12read_alignedEm": extern "C" fn(Apic, u64) -> u32;
    APIC_SET_LVT = c"_ZN15bx_local_apic_c13set_lvt_entryEjj": extern "C" fn(Apic, u32, u32);
    APIC_TRIGGER = c"_ZN15bx_local_apic_c11trigger_irqEhjb": extern "C" fn(Apic, u8, u32, bool);
}

static CPU_ARRAY: AtomicPtr<*const Cpu> = AtomicPtr::new(ptr::null_mut());
static CPU_COUNT: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// A pointer to a live `BX_CPU_C`. Only Bochs makes these.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Cpu(*mut u8);

impl Cpu {
    /// The CPU whose number Bochs gave to a callback.
    #[inline]
    pub fn from_id(id: u32) -> Self {
        debug_assert!((id as usize) < Self::count());
        // SAFETY: Bochs fills the array with that many CPUs before it runs any.
        unsafe { *(*CPU_ARRAY.load(Relaxed)).add(id as usize) }
    }

    /// # Safety
    ///
    /// The pointer must be from [`as_ptr`](Self::as_ptr).
    pub unsafe fn from_ptr(pointer: *mut u8) -> Self {
        Self(pointer)
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0
    }

    pub fn count() -> usize {
        // SAFETY: `resolve` stored the address of a one-byte global.
        unsafe { *CPU_COUNT.load(Relaxed) }.into()
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..).take(Self::count()).map(Self::from_id)
    }

    fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: in the known build, each offset above is that of a field of the caller's width.
        unsafe { self.0.add(offset).cast::<T>().read() }
    }

    fn set<T: Copy>(self, offset: usize, value: T) {
        // SAFETY: as in `get`; Bochs holds no copy of these fields across a hook.
        unsafe { self.0.add(offset).cast::<T>().write(value) }
    }

    pub fn id(self) -> u32 {
        self.get(ID)
    }

    pub fn ecx(self) -> u32 {
        self.get(RCX)
    }

    pub fn rip(self) -> u64 {
        self.get(RIP)
    }

    /// RFLAGS, RIP, and the general registers by their numbers.
    pub fn general_registers(self) -> [u64; 18] {
        COMPUTE_FLAGS.original()(self);
        std::array::from_fn(|index| match index {
            0 => self.get::<u32>(RFLAGS).into(),
            1 => self.rip(),
            _ => self.get(RAX + 8 * (index - 2)),
        })
    }

    /// The low 16 of the 64 bytes of each of the first 16 vector registers.
    pub fn xmm_registers(self) -> [u64; 32] {
        std::array::from_fn(|index| self.get(VECTOR_REGISTERS + index / 2 * 64 + index % 2 * 8))
    }

    pub fn cr3(self) -> u64 {
        self.get(CR3)
    }

    /// The ticks that it has executed. An instruction that faults or exits is one too.
    pub fn executed(self) -> u64 {
        self.get(EXECUTED_TICKS)
    }

    pub fn count_tick(self) {
        self.set(EXECUTED_TICKS, self.executed() + 1);
    }

    /// How many of its ticks the machine's clock has been told of.
    pub fn ticks_on_the_clock(self) -> u64 {
        self.get(TICKS_ON_THE_CLOCK)
    }

    pub fn set_ticks_on_the_clock(self, ticks: u64) {
        self.set(TICKS_ON_THE_CLOCK, ticks);
    }

    /// Makes Bochs return to its main loop after this tick.
    pub fn stop_trace(self) {
        const STOP_TRACE: u32 = 1 << 31;
        self.set(ASYNC_EVENT, self.get::<u32>(ASYNC_EVENT) | STOP_TRACE);
    }

    /// The ticks since power-on, whatever was written to the TSC.
    pub fn time(self) -> u64 {
        GET_TSC.original()(self).wrapping_sub(self.get(TSC_ADJUST))
    }

    /// What RDTSC would give.
    pub fn visible_tsc(self) -> u64 {
        GET_VIRTUAL_TSC.original()(self)
    }

    pub fn set_edx_eax(self, value: u64) {
        self.set(RAX, value & 0xffff_ffff);
        self.set(RDX, value >> 32);
    }

    pub fn in_user_mode(self) -> bool {
        self.get::<u8>(CPL) != 0
    }

    pub fn user_may_rdpmc(self) -> bool {
        self.get::<u32>(CR4) as usize & x86::controlregs::Cr4::CR4_ENABLE_PPMC.bits() != 0
    }

    pub fn in_guest(self) -> bool {
        self.get::<u8>(IN_GUEST) != 0 || self.in_svm_guest()
    }

    pub fn in_svm_guest(self) -> bool {
        self.get::<u8>(IN_SVM_GUEST) != 0
    }

    /// That of the last VMRUN.
    pub fn vmcb(self) -> Vmcb {
        self.get(VMCB)
    }

    pub fn set_gif(self) {
        self.set(GIF, true);
    }

    /// Forgets the debug exception that would follow the instruction in progress.
    pub fn cancel_debug_trap(self) {
        self.set(DEBUG_TRAP, 0_u32);
    }

    /// Marks the event that is about to be delivered as none of the program's doing.
    pub fn mark_event_external(self) {
        self.set(EVENT_IS_EXTERNAL, true);
    }

    /// Makes Bochs look for events before the next instruction.
    pub fn look_for_events(self) {
        self.set(ASYNC_EVENT, 1_u32);
    }

    pub fn mask_events(self, events: u32) {
        self.set(EVENT_MASK, self.get::<u32>(EVENT_MASK) | events);
    }

    pub fn current_vmcs(self) -> Option<u64> {
        Some(self.get(CURRENT_VMCS)).filter(|&vmcs| self.get::<u8>(IN_VMX) != 0 && vmcs != u64::MAX)
    }

    /// The highest virtual interrupt that is requested.
    pub fn rvi(self) -> u8 {
        self.get(RVI)
    }

    pub fn set_rvi(self, vector: u8) {
        self.set(RVI, vector);
    }

    /// Names the external interrupt for a VM exit during its delivery.
    pub fn set_event_in_delivery(self, vector: u8) {
        self.set(IDT_VECTORING_INFO, u32::from(vector));
    }

    /// Whether the VMX instruction that it has just executed succeeded.
    pub fn vmx_succeeded(self) -> bool {
        COMPUTE_FLAGS.original()(self);
        self.get::<u32>(RFLAGS) & (EFlags::FLAGS_CF | EFlags::FLAGS_ZF).bits() == 0
    }

    /// Adds to what the VMX capability MSRs report and VM entry accepts.
    pub fn allow_controls(self, secondary: u32, exit: u32, entry: u32) {
        for (offset, controls) in [
            (ALLOWED_SECONDARY_CONTROLS, secondary),
            (ALLOWED_EXIT_CONTROLS, exit),
            (ALLOWED_ENTRY_CONTROLS, entry),
        ] {
            self.set(offset, self.get::<u32>(offset) | controls);
        }
    }

    pub fn forbid_exit_controls(self, controls: u32) {
        self.set(ALLOWED_EXIT_CONTROLS, self.get::<u32>(ALLOWED_EXIT_CONTROLS) & !controls);
    }

    pub fn unmask_events(self, events: u32) {
        self.set(EVENT_MASK, self.get::<u32>(EVENT_MASK) & !events);
        if self.get::<u32>(PENDING_EVENTS) & events != 0 {
            self.look_for_events();
        }
    }

    pub fn masks(self, events: u32) -> bool {
        self.get::<u32>(EVENT_MASK) & events != 0
    }

    /// Forgets those of these events that are masked.
    pub fn clear_masked_events(self, events: u32) {
        let masked = self.get::<u32>(EVENT_MASK) & events;
        self.set(PENDING_EVENTS, self.get::<u32>(PENDING_EVENTS) & !masked);
    }

    pub fn raise_general_protection(self) -> ! {
        EXCEPTION.original()(self, x86::irq::GENERAL_PROTECTION_FAULT_VECTOR.into(), 0)
    }

    /// A fault-like VM exit.
    pub fn exit_guest(self, reason: u32) -> ! {
        VM_EXIT.original()(self, reason, 0);
        unreachable!("Bochs leaves a fault-like exit by longjmp")
    }

    pub fn exit_svm_guest(self, code: i64) -> ! {
        SVM_EXIT.original()(self, code, 0, 0)
    }

    pub fn vmread32(self, field: u32) -> u32 {
        VMREAD32.original()(self, field)
    }

    pub fn vmread64(self, field: u32) -> u64 {
        VMREAD64.original()(self, field)
    }

    pub fn vmwrite64(self, field: u32, value: u64) {
        VMWRITE64.original()(self, field, value);
    }

    pub fn deliver_nmi(self) {
        DELIVER_NMI.original()(self);
    }

    /// Makes the instruction in progress begin again, as if it had not been reached.
    pub fn restart_instruction(self) {
        self.set(RIP, self.get::<u64>(RIP_OF_INSTRUCTION));
    }

    /// Makes the instruction at RIP the one in progress.
    pub fn commit_rip(self) {
        self.set(RIP_OF_INSTRUCTION, self.rip());
    }

    fn lvtpc(self) -> u32 {
        APIC_READ.original()(self.get(LOCAL_APIC), XAPIC_LVT_PMI.into())
    }

    pub fn lvtpc_is_masked(self) -> bool {
        self.lvtpc() & LVT_MASKED != 0
    }

    /// Does what a local APIC does with a PMI: drops it if LVTPC is masked, else delivers it.
    /// An NMI is left to the caller, and the result says whether there is one.
    pub fn accept_pmi(self, masks_lvtpc: bool) -> bool {
        const FIXED_MODE: u8 = 0;
        const NMI_MODE: u8 = 4;
        const EDGE_TRIGGERED: u32 = 0;

        let (apic, entry) = (self.get(LOCAL_APIC), self.lvtpc());
        if entry & LVT_MASKED != 0 {
            return false;
        }
        if masks_lvtpc {
            APIC_SET_LVT.original()(apic, XAPIC_LVT_PMI, entry | LVT_MASKED);
        }
        let [vector, mode, ..] = entry.to_le_bytes();
        if mode & 7 == FIXED_MODE {
            APIC_TRIGGER.original()(apic, vector, EDGE_TRIGGERED, false);
        }
        mode & 7 == NMI_MODE
    }
}
