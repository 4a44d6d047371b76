//! Keeps the machine's clock at one tick for each instruction.
//!
//! Bochs runs whole traces of instructions, and looks at its clock and its timers only between
//! them. The TSC would then stand still within a trace, and interrupts would strike only at
//! branches, which hides races.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use super::binary::{Function, address_of};
use super::cpu::Cpu;
use super::{attention, shortcuts};

/// The ticks in one CPU's turn. It is Bochs's default quantum, for which a halted CPU is charged.
const TURN: u32 = 16;

/// The field of `bx_pc_system` that counts down to the next timer. Bochs derives the time from it.
static TICKS_TO_NEXT_TIMER: AtomicPtr<u32> = AtomicPtr::new(ptr::null_mut());

static IS_ALONE: AtomicBool = AtomicBool::new(false);

// SAFETY: the signature is that of the mangled name, with `this` first.
static RUN_ALONE: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C8cpu_loopEv") };
// SAFETY: as above.
static RUN_TRACE: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C13cpu_run_traceEv") };
// SAFETY: as above; the hook has no use for the parameters.
static MOVE_IN_BULK: Function<extern "C" fn() -> u32> =
    unsafe { Function::new(c"_ZN8BX_CPU_C12FastRepMOVSBEmmmj") };
// SAFETY: as above.
static STORE_IN_BULK: Function<extern "C" fn() -> u32> =
    unsafe { Function::new(c"_ZN8BX_CPU_C12FastRepSTOSBEmhj") };

pub fn install() {
    TICKS_TO_NEXT_TIMER.store(address_of(c"bx_pc_system").wrapping_add(0x1638).cast(), Relaxed);
    RUN_ALONE.detour(run_alone);
    RUN_TRACE.detour(take_turn);
    MOVE_IN_BULK.detour(refuse_bulk);
    STORE_IN_BULK.detour(refuse_bulk);
}

/// Brings the clock up to date, and ends the trace if this tick is the last before a timer, or the
/// last of a turn. With several CPUs the clock moves once they have all had their turn.
#[inline]
pub fn begin_tick(cpu: Cpu, now: u64) {
    let behind = now.wrapping_sub(cpu.ticks_on_the_clock());
    if !IS_ALONE.load(Relaxed) {
        if behind + 1 >= TURN.into() {
            cpu.stop_trace();
        }
        return;
    }
    // SAFETY: in the known build the pointer is to a 32-bit field, which only this thread uses.
    let countdown = unsafe { &mut *TICKS_TO_NEXT_TIMER.load(Relaxed) };
    // Bochs itself moves the clock over a timer, and so fires it.
    let Ok(left @ 1..) = u32::try_from(u64::from(*countdown).wrapping_sub(behind)) else {
        return cpu.stop_trace();
    };
    if left == 1 {
        cpu.stop_trace();
    }
    *countdown = left;
    cpu.set_ticks_on_the_clock(now);
}

/// Leaves out whole turns only, so that the machine goes on just as if it had taken them. Some of
/// Bochs's timers follow the wall clock, and a run would not replay otherwise.
pub fn skip_to_next_timer() {
    // SAFETY: as in `begin_tick`.
    let countdown = unsafe { &mut *TICKS_TO_NEXT_TIMER.load(Relaxed) };
    *countdown = countdown.saturating_sub(1) % TURN + 1;
}

/// A machine's only CPU has one turn, which never ends.
extern "C" fn run_alone(cpu: Cpu) {
    IS_ALONE.store(true, Relaxed);
    attention::turn_to(cpu);
    RUN_ALONE.original()(cpu);
}

/// Bochs gives each CPU one trace, however short, and so the clock would outrun a tight loop.
extern "C" fn take_turn(cpu: Cpu) {
    attention::turn_to(cpu);
    loop {
        let before = cpu.executed();
        RUN_TRACE.original()(cpu);
        if cpu.executed() == before {
            return;
        }
        shortcuts::note_awake(cpu);
        if cpu.executed() - cpu.ticks_on_the_clock() >= TURN.into() {
            return;
        }
    }
}

/// A string instruction that is done in bulk moves the clock, and counts as one tick executed.
extern "C" fn refuse_bulk() -> u32 {
    0
}
