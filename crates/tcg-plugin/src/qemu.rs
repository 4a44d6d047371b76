//! The part of version 7 of QEMU's plugin interface that the plugin uses.

use core::ffi::{c_char, c_int, c_uint};

pub const API_VERSION: c_int = 7;

/// QEMU hands a callback's last argument back as it got it, so it need not be a pointer.
pub type Callback = extern "C" fn(vcpu: c_uint, data: u64);
pub type MemoryCallback = extern "C" fn(vcpu: c_uint, info: u32, address: u64, data: u64);
pub type DiscontinuityCallback =
    extern "C" fn(vcpu: c_uint, kind: c_int, from: u64, to: u64, data: u64);

pub const READS_AND_WRITES_REGISTERS: c_int = 3;
pub const ANY_ACCESS: c_int = 3;
pub const IF_NOT_EQUAL: c_int = 3;
pub const IF_LESS: c_int = 4;
pub const ADD: c_int = 0;
pub const STORE: c_int = 1;
pub const INTERRUPT: c_int = 1;
pub const EXCEPTION: c_int = 2;

/// A pointer to one of QEMU's own structures.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(pub usize);

/// One word of each vCPU's element of a scoreboard.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    pub scoreboard: Handle,
    pub offset: usize,
}

/// GLib's `GArray` and `GByteArray`.
#[repr(C)]
pub struct Array<T> {
    pub data: *mut T,
    pub length: c_uint,
}

#[repr(C)]
pub struct RegisterDescription {
    pub handle: Handle,
    pub name: *const c_char,
    feature: *const c_char,
    is_readonly: bool,
}

/// Only as many bytes of the value are set as the access has.
#[repr(C)]
pub struct MemoryValue {
    kind: c_int,
    pub value: core::mem::MaybeUninit<[u64; 2]>,
}

unsafe extern "C" {
    pub fn g_byte_array_new() -> *mut Array<u8>;
    pub fn g_byte_array_set_size(array: *mut Array<u8>, length: c_uint) -> *mut Array<u8>;

    pub fn qemu_plugin_register_vcpu_init_cb(id: u64, callback: Callback, data: u64);
    pub fn qemu_plugin_register_vcpu_idle_cb(id: u64, callback: Callback, data: u64);
    pub fn qemu_plugin_register_vcpu_resume_cb(id: u64, callback: Callback, data: u64);
    pub fn qemu_plugin_register_vcpu_discon_cb(
        id: u64,
        kinds: c_int,
        callback: DiscontinuityCallback,
        data: u64,
    );
    pub fn qemu_plugin_register_vcpu_tb_trans_cb(
        id: u64,
        callback: extern "C" fn(Handle, u64),
        data: u64,
    );

    pub fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    pub fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    pub fn qemu_plugin_insn_data(instruction: Handle, bytes: *mut u8, room: usize) -> usize;
    pub fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;

    pub fn qemu_plugin_register_vcpu_tb_exec_cond_cb(
        block: Handle,
        callback: Callback,
        flags: c_int,
        condition: c_int,
        entry: Entry,
        operand: u64,
        data: u64,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(
        instruction: Handle,
        callback: Callback,
        flags: c_int,
        data: u64,
    );
    pub fn qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
        instruction: Handle,
        operation: c_int,
        entry: Entry,
        operand: u64,
    );
    pub fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Handle,
        callback: MemoryCallback,
        flags: c_int,
        accesses: c_int,
        data: u64,
    );

    pub fn qemu_plugin_mem_size_shift(info: u32) -> c_uint;
    pub fn qemu_plugin_mem_get_value(info: u32) -> MemoryValue;
    pub fn qemu_plugin_get_hwaddr(info: u32, address: u64) -> Handle;
    pub fn qemu_plugin_hwaddr_is_io(address: Handle) -> bool;
    pub fn qemu_plugin_hwaddr_phys_addr(address: Handle) -> u64;

    pub fn qemu_plugin_get_registers() -> *const Array<RegisterDescription>;
    pub fn qemu_plugin_read_register(register: Handle, bytes: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_write_register(register: Handle, bytes: *mut Array<u8>) -> bool;
    pub fn qemu_plugin_read_memory_hwaddr(
        address: u64,
        bytes: *mut Array<u8>,
        length: usize,
    ) -> c_int;
    pub fn qemu_plugin_read_memory_vaddr(
        address: u64,
        bytes: *mut Array<u8>,
        length: usize,
    ) -> bool;
    pub fn qemu_plugin_write_memory_hwaddr(address: u64, bytes: *mut Array<u8>) -> c_int;
    /// Leaves by `longjmp`, so no frame between it and QEMU may have anything to drop.
    pub fn qemu_plugin_set_pc(address: u64) -> !;

    pub fn qemu_plugin_scoreboard_new(element_size: usize) -> Handle;
    pub fn qemu_plugin_scoreboard_find(scoreboard: Handle, vcpu: c_uint) -> *mut u8;
}
