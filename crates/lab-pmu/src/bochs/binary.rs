//! Finding and patching functions in the running Bochs.

use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::mem::{self, ManuallyDrop};
use std::sync::OnceLock;

use region::Protection;
use retour::RawDetour;

use super::die;

/// The build that the field offsets in this crate were read from.
const KNOWN_VERSION: &str = "2.7+dfsg-4+deb12u1";
const KNOWN_BUILD_ID: [u8; 20] =
    *b"\x6e\x89\xe0\xc0\x7c\x09\x6a\xb3\x05\xb6\x8e\xb0\xbf\x69\xc4\xae\xb7\x88\xd1\x0d";

fn lookup(symbol: &CStr) -> *mut u8 {
    // SAFETY: the name is NUL-terminated, and dlsym only reads it.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }.cast()
}

pub fn is_bochs() -> bool {
    !lookup(c"bx_cpu_array").is_null()
}

pub fn require_known_build() {
    // The linker puts the build ID note straight after the program headers.
    let mut first_page = [0; 4096];
    let read = File::open("/proc/self/exe").and_then(|mut exe| exe.read_exact(&mut first_page));
    if read.is_err()
        || !first_page.windows(KNOWN_BUILD_ID.len()).any(|bytes| bytes == KNOWN_BUILD_ID)
    {
        die(format!(
            "this Bochs is not the build whose layout is known: install Debian 12's bochs {KNOWN_VERSION}"
        ));
    }
}

pub fn address_of(symbol: &CStr) -> *mut u8 {
    let address = lookup(symbol);
    if address.is_null() {
        die(format!("Bochs does not export {symbol:?}"));
    }
    address
}

/// A function in Bochs, of the function pointer type `F`.
pub struct Function<F> {
    symbol: &'static CStr,
    entry: OnceLock<F>,
}

impl<F: Copy> Function<F> {
    /// # Safety
    ///
    /// `F` must be the `extern "C"` function pointer type that the mangled name stands for.
    pub const unsafe fn new(symbol: &'static CStr) -> Self {
        assert!(size_of::<F>() == size_of::<*const ()>());
        Self { symbol, entry: OnceLock::new() }
    }

    /// Bochs's own code, even when the function is detoured.
    #[inline]
    pub fn original(&self) -> F {
        *self.entry.get().expect("functions are resolved or detoured before Bochs starts")
    }

    pub fn resolve(&self) {
        self.set_entry(address_of(self.symbol).cast());
    }

    /// Sends every call to `hook`. Calls inside the binary bypass the PLT, so this patches code.
    pub fn detour(&self, hook: F) {
        // SAFETY: `new` vouches that `F` is a function pointer.
        let hook: *const () = unsafe { mem::transmute_copy(&hook) };
        // SAFETY: target and hook have the same signature, and no code of Bochs has run yet.
        let detour = unsafe {
            RawDetour::new(address_of(self.symbol).cast(), hook)
                .and_then(|detour| detour.enable().map(|()| detour))
        };
        let detour =
            detour.unwrap_or_else(|error| die(format!("cannot detour {:?}: {error}", self.symbol)));
        self.set_entry(ManuallyDrop::new(detour).trampoline());
    }

    fn set_entry(&self, entry: *const ()) {
        // SAFETY: `entry` behaves as the named function, whose type `new` vouches for.
        self.entry.get_or_init(|| unsafe { mem::transmute_copy(&entry) });
    }
}

/// Makes one of Bochs's empty instrumentation callbacks jump to `hook`.
///
/// Each is a lone `ret` padded to 16 bytes with long NOPs, which retour does not take for padding.
///
/// # Safety
///
/// `hook` must be an `extern "C"` function that takes a prefix of the callback's parameters.
pub unsafe fn fill_callback(symbol: &CStr, hook: *const ()) {
    const JUMP_TO_NEXT_QUADWORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    let code = [&JUMP_TO_NEXT_QUADWORD[..], &(hook as usize).to_le_bytes()].concat();
    let callback = address_of(symbol);
    // SAFETY: in the known build the 16 bytes at `callback` belong to it, and nothing runs them yet.
    unsafe {
        let _writable =
            region::protect_with_handle(callback, code.len(), Protection::READ_WRITE_EXECUTE)
                .unwrap_or_else(|error| die(format!("cannot patch {symbol:?}: {error}")));
        callback.copy_from_nonoverlapping(code.as_ptr(), code.len());
    }
}
