//! Mends Bochs's XSAVEC and XSAVES, which Linux uses at every context switch.
//!
//! They put each component right after the last, from the XMM registers on, and forget the 160 bytes
//! between those and the first extended component. XRSTOR does not, so a task that is preempted
//! gets back garbage in its AVX state. Lengthening the SSE component by that gap makes the two agree.

use super::binary::{Function, address_of};
use super::cpu::Cpu;

// SAFETY: the signature is that of the mangled name, with `this` first.
static DESCRIBE_COMPONENTS: Function<extern "C" fn(Cpu)> =
    unsafe { Function::new(c"_ZN8BX_CPU_C18xsave_xrestor_initEv") };

pub fn install() {
    DESCRIBE_COMPONENTS.detour(describe_components);
}

extern "C" fn describe_components(cpu: Cpu) {
    /// The table's second entry begins with this.
    const LENGTH_OF_SSE: usize = 0x48;
    const FIRST_XMM: u32 = 160;
    const FIRST_EXTENDED: u32 = 576;

    DESCRIBE_COMPONENTS.original()(cpu);
    // SAFETY: in the known build that field of the table is a 32-bit length.
    unsafe {
        address_of(c"xsave_restore")
            .add(LENGTH_OF_SSE)
            .cast::<u32>()
            .write(FIRST_EXTENDED - FIRST_XMM)
    };
}
