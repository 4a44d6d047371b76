//! How emulated software asks the lab's emulator what it has seen.
//!
//! A prefetch of an address that is not canonical does nothing on a real CPU. In the Intel lab, a
//! prefetch of [`ADDRESS`] carries out the request in ECX, and puts any answer in EDX:EAX. It works in
//! any ring and causes no exit, so a guest can observe its hypervisor without that hypervisor's help.
//! `benches/guests/workload.h` has the same for C.

#![no_std]

/// What is prefetched.
pub const ADDRESS: u64 = 0x4c41_4245_5849_5453;

/// The count of VM exits. A lower request is for those of that basic reason.
pub const ALL_EXITS: u32 = 0xffff;
/// The count of accesses to the PMU and LVTPC.
pub const MSR_ACCESSES: u32 = 0x1_0000;
/// Begins counting instructions by address.
pub const OPEN_PROFILE: u32 = 0x1_0001;
/// Ends that.
pub const CLOSE_PROFILE: u32 = 0x1_0002;
/// Starts an account, or starts it again at zero, for the caller's address space: its CR3, in its VM
/// or in the host.
pub const OPEN_ACCOUNT: u32 = 0x1_0003;
/// The dynamic energy, in nanojoules, of all that has run in that address space since, in any ring
/// and on any CPU.
pub const READ_ACCOUNT: u32 = 0x1_0004;
/// Sets the RAPL counter to a joule before its wrap.
pub const APPROACH_WRAP: u32 = 0x1_0005;
/// Has another NMI strike just before the instruction that next sends one.
pub const OVERTAKE_NMI: u32 = 0x1_0006;
/// One if the machine has a seed, and so must replay.
pub const IS_SEEDED: u32 = 0x1_0007;
/// Stops the emulator, so that its next input comes at the same tick in each run.
pub const PAUSE: u32 = 0x1_0008;

/// Makes a request. Anywhere else the answer is zero.
#[inline]
pub fn ask(request: u32) -> u64 {
    let (mut low, mut high) = (0_u32, 0_u32);
    // SAFETY: a prefetch cannot fault, and the emulator changes only these registers.
    unsafe {
        core::arch::asm!("prefetchnta [{}]", in(reg) ADDRESS, in("ecx") request, inout("eax") low, inout("edx") high);
    }
    u64::from(high) << 32 | u64::from(low)
}
