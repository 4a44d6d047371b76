//! Follows a guest's frame pointers. The guest controls every word, so each walk is bounded.
//!
//! The VMM uses this for guests on KVM too. It is here because the plugin can depend on nothing.

use core::ops::Deref;

pub const MAX_FRAMES: usize = 64;

/// Linux's kernel stacks have this size and alignment, and end with the registers of user mode.
const KERNEL_STACK: u64 = 16 << 10;
/// A kernel built with `CONFIG_X86_FRED` leaves 16 bytes free above those registers, on any CPU.
const TOP_OF_KERNEL_STACK_PADDINGS: [u64; 2] = [0, 16];
/// Offsets back from the end of `struct pt_regs`.
const SAVED_RBP: u64 = 17 * 8;
const SAVED_RIP: u64 = 5 * 8;
const SAVED_CS: u64 = 4 * 8;
const SAVED_SS: u64 = 8;
const USER_CS: u64 = 0x33;
const USER_SS: u64 = 0x2b;

/// Code addresses, from the innermost.
pub struct Frames([u64; MAX_FRAMES], usize);

impl Frames {
    const NONE: Self = Self([0; MAX_FRAMES], 0);

    fn push(&mut self, address: u64) {
        self.0[self.1] = address;
        self.1 += 1;
    }
}

impl Deref for Frames {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0[..self.1]
    }
}

/// Returns the kernel's frames and those of user mode. `read` gives the word at a virtual address.
pub fn walk(
    [rip, rsp, rbp]: [u64; 3],
    in_user_mode: bool,
    mut read: impl FnMut(u64) -> Option<u64>,
) -> [Frames; 2] {
    let in_user_space = |address: u64| address.cast_signed() > 0;
    if in_user_mode {
        return [Frames::NONE, follow(rip, rbp, read, in_user_space)];
    }

    let bottom = rsp / KERNEL_STACK * KERNEL_STACK;
    let user_registers = |padding| {
        let mut saved = |offset| read(bottom + (KERNEL_STACK - padding - offset));
        // FRED keeps an event's details in the bits above each selector.
        let selectors = [saved(SAVED_CS)? & 0xffff, saved(SAVED_SS)? & 0xffff];
        (selectors == [USER_CS, USER_SS]).then_some(())?;
        saved(SAVED_RIP).zip(saved(SAVED_RBP))
    };
    let user = TOP_OF_KERNEL_STACK_PADDINGS.into_iter().find_map(user_registers);
    let user = user.map_or(Frames::NONE, |(rip, rbp)| follow(rip, rbp, &mut read, in_user_space));
    [follow(rip, rbp, read, |frame| frame.wrapping_sub(bottom) < KERNEL_STACK), user]
}

fn follow(
    rip: u64,
    mut frame: u64,
    mut read: impl FnMut(u64) -> Option<u64>,
    is_plausible: impl Fn(u64) -> bool,
) -> Frames {
    let mut addresses = Frames::NONE;
    addresses.push(rip);
    while addresses.len() < MAX_FRAMES
        && is_plausible(frame)
        && let Some((outer, caller)) = read(frame).zip(read(frame.wrapping_add(8)))
        // A caller is on the same side of the kernel's boundary.
        && (caller ^ rip).cast_signed() >= 0
        && caller != 0
    {
        addresses.push(caller);
        if outer <= frame {
            break;
        }
        frame = outer;
    }
    addresses
}
