//! A vCPU as a callback sees it: its registers, its socket, and what the plugin keeps for it.

use core::cell::UnsafeCell;
use core::ffi::{CStr, c_uint};
use core::slice;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::decode::Destination;
use crate::os;
use crate::pmu::Pmu;
use crate::protocol::{MAX_VCPUS, Request, Settings};
use crate::qemu::*;

/// The general registers come first, in the order of their numbers in an instruction.
const NAMES: [&str; 22] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "eflags", "cs", "cr2", "cr3", "cr4",
];

#[derive(Clone, Copy)]
pub enum Register {
    Rax = 0,
    Rcx = 1,
    Rdx = 2,
    Rbx = 3,
    Rsp = 4,
    Rbp = 5,
    Rip = 16,
    Eflags,
    Cs,
    Cr2,
    Cr3,
    Cr4,
}

/// What a vCPU's translated code and its signal handler use. It begins as zeroes.
#[repr(C)]
pub struct Words {
    /// Indexed by ring.
    pub tallies: [AtomicU64; 2],
    /// The chunk that began last.
    pub chunk: AtomicU64,
    /// Where the sampling timer found the host. It is zero once the sample has been sent.
    pub host_rip: AtomicU64,
    pub was_in_kernel: AtomicBool,
    /// Keeps two vCPUs' words out of one cache line.
    padding: [u64; 11],
}

pub struct Plugin {
    pub settings: Settings,
    scoreboard: Handle,
    vcpus_set_up: AtomicU32,
}

struct Slot<T>(UnsafeCell<Option<T>>);

// SAFETY: `PLUGIN` is set before there is any vCPU, and each of `VCPUS` belongs to one thread.
unsafe impl<T> Sync for Slot<T> {}

static PLUGIN: Slot<Plugin> = Slot(UnsafeCell::new(None));
static VCPUS: [Slot<Vcpu>; MAX_VCPUS] = [const { Slot(UnsafeCell::new(None)) }; MAX_VCPUS];

impl Plugin {
    /// # Safety
    ///
    /// Call this once, before any callback is registered.
    pub unsafe fn set_up(settings: Settings) {
        // SAFETY: nothing else runs yet.
        unsafe {
            let scoreboard = qemu_plugin_scoreboard_new(size_of::<Words>());
            *PLUGIN.0.get() = Some(Self { settings, scoreboard, vcpus_set_up: 0.into() });
        }
    }

    pub fn get() -> &'static Self {
        // SAFETY: it does not change once there are callbacks.
        unsafe { &*PLUGIN.0.get() }.as_ref().expect("the plugin is set up")
    }

    /// Until then QEMU may have to stop every vCPU between two blocks, to move the scoreboard.
    pub fn has_all_vcpus(&self) -> bool {
        self.vcpus_set_up.load(SeqCst) == self.settings.vcpus
    }

    /// The word at this offset in [`Words`], for translated code.
    pub fn entry(&self, offset: usize) -> Entry {
        Entry { scoreboard: self.scoreboard, offset }
    }

    pub fn words(&self, vcpu: c_uint) -> &'static Words {
        // SAFETY: QEMU gives each vCPU a zeroed element, which stays put once all vCPUs exist.
        unsafe { &*qemu_plugin_scoreboard_find(self.scoreboard, vcpu).cast() }
    }
}

#[derive(Default)]
pub struct State {
    pub pmu: Pmu,
    /// The tallies as they were when the PMU last took their events.
    pub settled: [u64; 2],
    /// The next interrupt delivers an exception.
    pub has_faulted: bool,
    pub has_told_of_event: bool,
    /// QEMU's reads of the TSS for the present `IN` or `OUT`.
    pub tss_reads: u8,
    pub is_dormant: bool,
    /// The thread's CPU time at its last sample, in nanoseconds.
    pub sampled_time: u64,
}

pub struct Vcpu {
    pub index: c_uint,
    pub state: State,
    handles: [Handle; NAMES.len()],
    buffer: *mut Array<u8>,
}

/// The address at which a vCPU must go on, if it must leave the block that it is in.
///
/// QEMU computes the arithmetic flags lazily, and a callback cannot make it catch up. So they are
/// undefined after a jump from any instruction but a block's first.
pub type Jump = Option<u64>;

impl Vcpu {
    /// # Safety
    ///
    /// Call this from the vCPU's first callback.
    pub unsafe fn set_up(index: c_uint) {
        // SAFETY: QEMU's list holds that many descriptions, each with a name, and the slot is this thread's.
        unsafe {
            let list = &*qemu_plugin_get_registers();
            let list = slice::from_raw_parts(list.data, list.length as usize);
            let handles = NAMES.map(|name| {
                let found =
                    list.iter().find(|one| CStr::from_ptr(one.name).to_bytes() == name.as_bytes());
                found.expect("QEMU has x86-64's registers").handle
            });
            let vcpu = Self { index, state: State::default(), handles, buffer: g_byte_array_new() };
            *VCPUS[index as usize].0.get() = Some(vcpu);
        }
        Plugin::get().vcpus_set_up.fetch_add(1, SeqCst);
    }

    /// Does nothing if the vCPU is not set up yet.
    ///
    /// # Safety
    ///
    /// Call this from one of that vCPU's callbacks, which must hold nothing that needs dropping.
    pub unsafe fn enter(index: c_uint, work: impl FnOnce(&mut Self) -> Jump) {
        // SAFETY: callbacks do not nest, so this is the only reference, and it ends before the jump.
        unsafe {
            if let Some(address) = (*VCPUS[index as usize].0.get()).as_mut().and_then(work) {
                qemu_plugin_set_pc(address);
            }
        }
    }

    pub fn words(&self) -> &'static Words {
        Plugin::get().words(self.index)
    }

    /// Gives QEMU a buffer with these bytes, and returns the first eight that it leaves there.
    fn exchange(&mut self, bytes: &[u8], call: impl FnOnce(*mut Array<u8>) -> bool) -> u64 {
        let mut word = [0; size_of::<u64>()];
        // SAFETY: the buffer is this vCPU's, and holds as many bytes as its length says.
        unsafe {
            g_byte_array_set_size(self.buffer, bytes.len().try_into().expect("there are few"));
            bytes.as_ptr().copy_to((*self.buffer).data, bytes.len());
            assert!(call(self.buffer), "QEMU refuses an access to a vCPU");
            let length = word.len().min((*self.buffer).length as usize);
            (*self.buffer).data.copy_to(word.as_mut_ptr(), length);
        }
        u64::from_le_bytes(word)
    }

    fn read_numbered(&mut self, number: usize) -> u64 {
        let handle = self.handles[number];
        // SAFETY: the handle is QEMU's, and every callback may use registers.
        self.exchange(&[], |buffer| unsafe { qemu_plugin_read_register(handle, buffer) })
    }

    pub fn read(&mut self, register: Register) -> u64 {
        self.read_numbered(register as usize)
    }

    pub fn read_low(&mut self, register: Register) -> u32 {
        (self.read(register) & u64::from(u32::MAX)).try_into().expect("it has 32 bits")
    }

    pub fn deliver(&mut self, destination: Destination, result: u64) {
        let number = destination.register.into();
        let (handle, value) =
            (self.handles[number], destination.merge(self.read_numbered(number), result));
        // SAFETY: the handle is that of a general register, which may be written.
        self.exchange(&value.to_le_bytes(), |buffer| unsafe {
            qemu_plugin_write_register(handle, buffer)
        });
    }

    pub fn write_low(&mut self, register: Register, value: u64) {
        self.deliver(
            Destination { register: register as u8, ..Destination::accumulator(4) },
            value,
        );
    }

    pub fn privilege_level(&mut self) -> u64 {
        self.read(Register::Cs) & 3
    }

    /// Reads four bytes at a physical address, as this vCPU would.
    pub fn load(&mut self, address: u64) -> u64 {
        // SAFETY: QEMU sizes the buffer.
        self.exchange(
            &[],
            |buffer| unsafe { qemu_plugin_read_memory_hwaddr(address, buffer, 4) } == 0,
        )
    }

    /// The word at a virtual address, unless nothing is mapped there.
    pub fn peek(&mut self, address: u64) -> Option<u64> {
        let mut is_mapped = false;
        let word = self.exchange(&[], |buffer| {
            // SAFETY: QEMU sizes the buffer.
            is_mapped = unsafe { qemu_plugin_read_memory_vaddr(address, buffer, size_of::<u64>()) };
            true
        });
        is_mapped.then_some(word)
    }

    /// Writes four bytes at a physical address.
    pub fn store(&mut self, address: u64, value: u64) {
        // SAFETY: QEMU reads only the buffer.
        let write = |buffer| unsafe { qemu_plugin_write_memory_hwaddr(address, buffer) } == 0;
        self.exchange(&value.to_le_bytes()[..4], write);
    }

    fn socket(&self) -> u32 {
        Plugin::get().settings.first_socket + self.index
    }

    pub fn send(&self, bytes: &[u8]) {
        os::write_all(self.socket(), bytes).unwrap_or_else(|| os::die("the VMM has gone"));
    }

    /// Returns the VMM's answer, or zero for a notice.
    pub fn ask(&self, request: Request) -> u64 {
        let mut answer = [0; size_of::<u64>()];
        self.send(&request.encode());
        if !request.is_notice() {
            os::read_exact(self.socket(), &mut answer)
                .unwrap_or_else(|| os::die("the VMM has gone"));
        }
        u64::from_le_bytes(answer)
    }
}
