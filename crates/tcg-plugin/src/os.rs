//! The system calls that the plugin makes. It leaves `errno` alone, so a signal handler may use them.

use core::arch::asm;
use core::fmt::{self, Write};

const READ: usize = 0;
const WRITE: usize = 1;
const GETTID: usize = 186;
const EXIT_GROUP: usize = 231;
const EINTR: isize = -4;
const STDERR: u32 = 2;

/// # Safety
///
/// The arguments must suit the call.
pub unsafe fn syscall(number: usize, arguments: [usize; 4]) -> isize {
    let result;
    // SAFETY: the caller vouches for the call, and the kernel changes only these registers.
    unsafe {
        asm!("syscall", inlateout("rax") number => result, in("rdi") arguments[0], in("rsi") arguments[1],
             in("rdx") arguments[2], in("r10") arguments[3], out("rcx") _, out("r11") _, options(nostack));
    }
    result
}

pub fn thread_id() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { syscall(GETTID, [0; 4]) }.try_into().expect("it cannot fail")
}

/// Repeats a read or a write until all of the bytes have moved.
unsafe fn transfer(call: usize, descriptor: u32, start: usize, length: usize) -> Option<()> {
    let mut done = 0;
    while done < length {
        // SAFETY: the caller owns the bytes.
        match unsafe { syscall(call, [descriptor as usize, start + done, length - done, 0]) } {
            EINTR => {}
            moved @ 1.. => done += moved.cast_unsigned(),
            _ => return None,
        }
    }
    Some(())
}

pub fn write_all(descriptor: u32, bytes: &[u8]) -> Option<()> {
    // SAFETY: the kernel only reads the slice.
    unsafe { transfer(WRITE, descriptor, bytes.as_ptr().expose_provenance(), bytes.len()) }
}

pub fn read_exact(descriptor: u32, bytes: &mut [u8]) -> Option<()> {
    // SAFETY: the kernel writes only to the slice.
    unsafe { transfer(READ, descriptor, bytes.as_mut_ptr().expose_provenance(), bytes.len()) }
}

/// Ends QEMU, with a last line that the VMM quotes.
pub fn die(cause: impl fmt::Display) -> ! {
    struct Stderr;
    impl Write for Stderr {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            write_all(STDERR, text.as_bytes()).ok_or(fmt::Error)
        }
    }
    let _ = writeln!(Stderr, "the plugin failed: {cause}");
    loop {
        // SAFETY: it takes a status.
        unsafe { syscall(EXIT_GROUP, [1, 0, 0, 0]) };
    }
}
