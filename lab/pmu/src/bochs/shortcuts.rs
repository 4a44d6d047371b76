//! Savings of wall-clock time that emulated software cannot observe.

use std::ffi::{CStr, OsStr, c_char};
use std::fs;
use std::os::unix::ffi::OsStrExt;

use super::binary::Function;
use super::cpu::Cpu;
use super::{die, time, with_machine};

// SAFETY: the signature is that of the mangled name. The memory's methods are static.
static LOAD_RAM: Function<unsafe extern "C" fn(*const c_char, u64)> =
    unsafe { Function::new(c"_ZN8BX_MEM_C8load_RAMEPKcm") };
// SAFETY: as above.
static ALLOCATE_BLOCK: Function<extern "C" fn(u32)> =
    unsafe { Function::new(c"_ZN16BX_MEMORY_STUB_C14allocate_blockEj") };
// SAFETY: the signature is that of the mangled name, with `this` first.
static WAIT_FOR_EVENT: Function<extern "C" fn(Cpu) -> bool> =
    unsafe { Function::new(c"_ZN8BX_CPU_C18handleWaitForEventEv") };

// SAFETY: the signature is that of the mangled name; the hook has no use for `this`.
static REGISTER_MEMORY: Function<extern "C" fn()> =
    unsafe { Function::new(c"_ZN8BX_MEM_C14register_stateEv") };

pub fn install() {
    REGISTER_MEMORY.detour(leave_memory_unregistered);
    ALLOCATE_BLOCK.resolve();
    LOAD_RAM.detour(load_ram);
    WAIT_FOR_EVENT.detour(wait_for_event);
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
    let idle = with_machine(|machine| {
        machine.cpu(cpu.id()).halted = halted;
        let all_halted =
            machine.cpus.len() == Cpu::count() && machine.cpus.iter().all(|state| state.halted);
        // A CPU may have been sent an IPI since its last turn, so each must confirm once more.
        machine.idle_turns = if all_halted { machine.idle_turns + 1 } else { 0 };
        // Timers fire after the last CPU's turn, so only then is it known that none has woken a CPU.
        machine.idle_turns > Cpu::count() && cpu.id() as usize + 1 == Cpu::count()
    });
    if idle {
        time::skip_to_next_timer();
    }
    halted
}
