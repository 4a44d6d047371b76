//! Finding and patching functions in the running Bochs.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::sync::OnceLock;
use std::{ptr, slice};

use region::Protection;
use retour::RawDetour;

use super::die;

/// The build that the field offsets in this crate were read from.
const KNOWN_VERSION: &str = "3.0+dfsg-1";
const KNOWN_BUILD_ID: [u8; 20] =
    *b"\xf9\xc8\x0e\xcb\x17\x2a\x80\x5a\xce\xe2\xc7\xc2\xd7\x77\x2a\x1f\x38\xb7\x03\x96";

fn lookup(symbol: &CStr) -> *mut u8 {
    // SAFETY: the name is NUL-terminated, and dlsym only reads it.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) }.cast()
}

pub fn is_bochs() -> bool {
    !lookup(c"bx_cpu_array").is_null()
}

pub fn require_known_build() {
    // SAFETY: the callback only reads what the loader gives it.
    if unsafe { libc::dl_iterate_phdr(Some(has_known_build_id), ptr::null_mut()) } == 0 {
        die(format!("this Bochs is not Debian 13's {KNOWN_VERSION}, whose layout is known"));
    }
}

/// Looks in memory, as the file may have been rewritten to find its libraries in the cache.
unsafe extern "C" fn has_known_build_id(
    object: *mut libc::dl_phdr_info,
    _size: usize,
    _data: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes an object that is mapped, and so are its notes.
    unsafe {
        let object = &*object;
        let segments = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let mut notes = segments.iter().filter(|segment| segment.p_type == libc::PT_NOTE);
        let found = notes.any(|notes| {
            let [start, len] = [object.dlpi_addr + notes.p_vaddr, notes.p_memsz]
                .map(|value| usize::try_from(value).expect("the lab is 64-bit"));
            slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(start), len)
                .windows(KNOWN_BUILD_ID.len())
                .any(|bytes| bytes == KNOWN_BUILD_ID)
        });
        found.into()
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
/// Each is an `endbr64` and a `ret`, padded to 16 bytes with long NOPs, which retour does not
/// take for padding.
///
/// # Safety
///
/// `hook` must be an `extern "C"` function that takes a prefix of the callback's parameters.
pub unsafe fn fill_callback(symbol: &CStr, hook: *const ()) {
    const JUMP_TO_NEXT_QUADWORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    let code = [&JUMP_TO_NEXT_QUADWORD[..], &(hook as usize).to_le_bytes()].concat();
    // SAFETY: in the known build the 16 bytes at the callback belong to it.
    unsafe { overwrite(address_of(symbol), &code) };
}

/// Changes bytes of Bochs's code.
///
/// # Safety
///
/// The result must be valid code, and nothing may be running the bytes.
pub unsafe fn overwrite(code: *mut u8, bytes: &[u8]) {
    // SAFETY: the caller vouches for the place and for the bytes.
    unsafe {
        let _writable =
            region::protect_with_handle(code, bytes.len(), Protection::READ_WRITE_EXECUTE)
                .unwrap_or_else(|error| die(format!("cannot patch Bochs at {code:?}: {error}")));
        code.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    }
}
