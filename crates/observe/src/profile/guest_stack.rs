//! A guest's stack, read through its page tables.

use guest_processes::Paging;
use tcg_plugin::stack::walk;
use vm_profile::format::GuestStack;

/// Of a vCPU that is not running.
#[derive(Clone, Copy, Debug, Default)]
pub struct Registers {
    pub rip: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub cr3: u64,
    pub in_user_mode: bool,
    pub in_64_bit_mode: bool,
    pub has_five_levels: bool,
}

impl Registers {
    /// `memory` reads a word at a physical address.
    pub fn stack(&self, vcpu: u32, memory: impl Fn(u64) -> Option<u64>) -> GuestStack {
        let paging = Paging::new(self.cr3, self.has_five_levels, memory);
        let address_space = paging.isolated_from().unwrap_or(paging.root());
        let read = |address| paging.read(address).filter(|_| self.in_64_bit_mode);
        let frames = walk([self.rip, self.rsp, self.rbp], self.in_user_mode, read);
        let [kernel, user] = frames.map(|frames| frames.to_vec());
        GuestStack { vcpu, address_space, kernel, user }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::HashMap;

    use tcg_plugin::stack::MAX_FRAMES;

    use super::*;

    const KERNEL: u64 = 0xffff_ff80_0000_0000;

    #[test]
    fn system_call_shows_the_kernels_frames_and_then_the_programs() {
        check_system_call(0xc000, 0);
    }

    #[test]
    fn kernel_built_with_fred_shows_the_programs_frames_whether_or_not_it_uses_fred() {
        check_system_call(0xc000 - 16, 0);
        check_system_call(0xc000 - 16, 1 << 18);
    }

    /// The registers of user mode end at `top`, and their selectors have these further bits.
    fn check_system_call(top: u64, fred_bits: u64) {
        let words = HashMap::from([
            // Both halves map the first gigabyte.
            (0x2000, 0x4001),
            (0x2ff8, 0x4001),
            (0x4000, 0x81),
            (0x9000, 0),
            (0x9008, KERNEL + 2),
            // SS, CS, RIP and RBP, in `struct pt_regs`.
            (top - 8, 0x2b | fred_bits),
            (top - 4 * 8, 0x33 | fred_bits),
            (top - 5 * 8, 3),
            (top - 17 * 8, 0x2_0000),
            (0x2_0000, 0x2_0000),
            (0x2_0008, 4),
        ]);
        let registers = Registers {
            rip: KERNEL + 1,
            rsp: KERNEL + 0x8800,
            rbp: KERNEL + 0x9000,
            cr3: 0x2001,
            in_64_bit_mode: true,
            ..Registers::default()
        };
        let kernel = vec![KERNEL + 1, KERNEL + 2];
        assert_eq!(
            registers.stack(5, |address| words.get(&address).copied()),
            GuestStack { vcpu: 5, address_space: 0x2000, kernel, user: vec![3, 4] }
        );
    }

    #[test]
    fn hostile_tables_and_stacks_cost_a_bounded_number_of_reads() {
        let mut deepest = 0;
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut word =
                || [random.u64(..), random.u64(..1 << 16) & !7, u64::MAX - 7][random.usize(..3)];
            let registers = Registers {
                rip: word(),
                rsp: word(),
                rbp: word(),
                cr3: word(),
                in_user_mode: seed & 1 != 0,
                in_64_bit_mode: true,
                has_five_levels: seed & 2 != 0,
            };
            let reads = Cell::new(0);
            let stack = registers.stack(0, |address| {
                reads.set(reads.get() + 1);
                Some(match seed % 3 {
                    0 => fastrand::Rng::with_seed(seed ^ address).u64(..),
                    1 => u64::MAX,
                    // A large page whose every frame leads on to the next.
                    _ if [0, registers.cr3 & 0xf_ffff_ffff_f000].contains(&(address & !0xfff)) => {
                        0x81
                    }
                    _ => address + 16,
                })
            });
            assert!(reads.get() < 2000, "seed {seed}");
            deepest = deepest.max(stack.user.len());
        }
        assert_eq!(deepest, MAX_FRAMES);
    }
}
