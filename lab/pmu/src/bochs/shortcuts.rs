//! Savings of wall-clock time that emulated software cannot observe.

use std::ffi::{CStr, OsStr, c_char};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use super::binary::{Function, address_of, overwrite};
use super::cpu::Cpu;
use super::{die, time};

// SAFETY: the signature is that of the mangled name. The memory's methods are static.
static LOAD_RAM: Function<unsafe extern "C" fn(*const c_char, u64)> =
    unsafe { Function::new(c"_ZN8BX_MEM_C8load_RAMEPKcm") };
// SAFETY: as above.
static ALLOCATE_BLOCK: Function<extern "C" fn(u32)> =
    unsafe { Function::new(c"_ZN16BX_MEMORY_STUB_C14allocate_blockEj") };
// SAFETY: the signature is that of the mangled name, with `this` first.
static WAIT_FOR_EVENT: Function<extern "C" fn(Cpu) -> bool> =
    unsafe { Function::new(WAIT_FOR_EVENT_SYMBOL) };
const WAIT_FOR_EVENT_SYMBOL: &CStr = c"_ZN8BX_CPU_C18handleWaitForEventEv";

// SAFETY: the signature is that of the mangled name; the hook has no use for `this`.
static REGISTER_MEMORY: Function<extern "C" fn()> =
    unsafe { Function::new(c"_ZN8BX_MEM_C14register_stateEv") };

/// A bit for each CPU. It is not in the machine's state, as touching that wakes every CPU's hooks.
static HALTED: AtomicU32 = AtomicU32::new(0);
/// How many turns in a row found every CPU halted.
static IDLE_TURNS: AtomicUsize = AtomicUsize::new(0);

/// The timer of AMD's MWAITX wakes a CPU without its looking for an event.
pub fn note_awake(cpu: Cpu) {
    HALTED.store(HALTED.load(Relaxed) & !(1 << cpu.id()), Relaxed);
}

pub fn is_halted(cpu: Cpu) -> bool {
    HALTED.load(Relaxed) >> cpu.id() & 1 == 1
}

pub fn install() {
    REGISTER_MEMORY.detour(leave_memory_unregistered);
    ALLOCATE_BLOCK.resolve();
    LOAD_RAM.detour(load_ram);
    WAIT_FOR_EVENT.detour(wait_for_event);
    let_lone_cpu_sleep_until_next_timer();
}

/// A machine's only CPU sleeps in a loop of Bochs's own, which moves the clock by ten ticks.
fn let_lone_cpu_sleep_until_next_timer() {
    /// Where the loop has the ticks to the next timer in EAX, and sets R15D to its step.
    const CHOICE_OF_STEP: usize = 0x10e;
    /// `mov r15d, eax`, and a NOP over the rest of that choice.
    const WHOLE_STEP: [u8; 11] = [0x41, 0x89, 0xc7, 0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0];

    let place = address_of(WAIT_FOR_EVENT_SYMBOL).wrapping_add(CHOICE_OF_STEP);
    // SAFETY: in the known build these bytes are three whole instructions, and nothing has run.
    unsafe { overwrite(place, &WHOLE_STEP) };
}

/// Listing each block of memory takes Bochs seconds, and serves only to save the machine to disk.
extern "C" fn leave_memory_unregistered() {}

/// Makes `optramimage` work for large files, so that the initramfs need not come through the
/// emulated CD drive. Bochs reads the whole file into its first block of memory and those behind
/// it, which is right only if they were allocated in order.
unsafe extern "C" fn load_ram(path: *const c_char, address: u64) {
    const BLOCK_SIZE: u64 = 128 * 1024;

    // SAFETY: Bochs passes a C string.
    let name = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    let size = fs::metadata(name)
        .unwrap_or_else(|error| die(format!("cannot read {name:?}: {error}")))
        .len();
    for block in address / BLOCK_SIZE..(address + size).div_ceil(BLOCK_SIZE) {
        ALLOCATE_BLOCK.original()(block.try_into().expect("Bochs has at most 2 GiB"));
    }
    // SAFETY: these are the caller's own arguments.
    unsafe { LOAD_RAM.original()(path, address) };
}

/// With several CPUs, all halted, Bochs advances one tick for each turn of its loop, and a sleep
/// takes minutes. This skips to the next timer instead.
extern "C" fn wait_for_event(cpu: Cpu) -> bool {
    let halted = WAIT_FOR_EVENT.original()(cpu);
    let all = HALTED.load(Relaxed) & !(1 << cpu.id()) | u32::from(halted) << cpu.id();
    HALTED.store(all, Relaxed);
    // A CPU may have been sent an IPI since its last turn, so each must confirm once more.
    let turns = if all + 1 == 1 << Cpu::count() { IDLE_TURNS.load(Relaxed) + 1 } else { 0 };
    IDLE_TURNS.store(turns, Relaxed);
    // Timers fire after the last CPU's turn, so only then is it known that none has woken a CPU.
    if turns > Cpu::count() && cpu.id() as usize + 1 == Cpu::count() {
        time::skip_to_next_timer();
    }
    halted
}
