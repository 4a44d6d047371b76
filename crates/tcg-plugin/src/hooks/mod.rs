//! Where QEMU enters the plugin: when it loads it, translates a block, or changes a vCPU's state.

mod counting;
mod io;
mod sampling;
mod site;

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};

use self::site::Site;
use crate::decode::Instruction;
use crate::protocol::{Request, Settings};
use crate::qemu::*;
use crate::vcpu::{Jump, Plugin, Register, Vcpu};
use crate::{leaves, os};

#[cfg_attr(in_qemu, unsafe(export_name = "qemu_plugin_version"))]
pub static VERSION: c_int = API_VERSION;

/// # Safety
///
/// Only QEMU may call this, with a plugin's arguments.
#[cfg_attr(in_qemu, unsafe(export_name = "qemu_plugin_install"))]
pub unsafe extern "C" fn install(
    id: u64,
    _: *const c_void,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: there are that many strings.
    let argument = (count == 1).then(|| unsafe { CStr::from_ptr(*arguments) });
    let Some(settings) = argument.and_then(|text| Settings::parse(text.to_str().ok()?)) else {
        return -1;
    };
    // SAFETY: QEMU installs a plugin once, and the callbacks have the types that it expects.
    unsafe {
        Plugin::set_up(settings);
        qemu_plugin_register_vcpu_init_cb(id, on_start, 0);
        qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation, 0);
        qemu_plugin_register_vcpu_idle_cb(id, on_sleep_or_wake, true.into());
        qemu_plugin_register_vcpu_resume_cb(id, on_sleep_or_wake, false.into());
        if settings.has_pmu {
            qemu_plugin_register_vcpu_discon_cb(id, EXCEPTION, counting::on_exception, 0);
            qemu_plugin_register_vcpu_discon_cb(id, INTERRUPT, counting::on_interrupt, 0);
        }
    }
    0
}

extern "C" fn on_start(index: c_uint, _: u64) {
    // SAFETY: this is the vCPU's first callback.
    unsafe {
        Vcpu::set_up(index);
        Vcpu::enter(index, |vcpu| {
            sampling::start_timer(vcpu);
            vcpu.ask(Request::Started(os::thread_id()));
            None
        });
    }
}

extern "C" fn on_sleep_or_wake(index: c_uint, sleeps: u64) {
    const INTERRUPT_FLAG: u64 = 1 << 9;
    let tell = |vcpu: &mut Vcpu| {
        let is_dormant = sleeps != 0 && vcpu.read(Register::Eflags) & INTERRUPT_FLAG == 0;
        if core::mem::replace(&mut vcpu.state.is_dormant, is_dormant) != is_dormant {
            vcpu.ask(Request::Dormant(is_dormant));
        }
        None
    };
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, tell) }
}

extern "C" fn on_translation(block: Handle, _: u64) {
    let settings = &Plugin::get().settings;
    // SAFETY: the block and its instructions last for this call, and so does their registering.
    unsafe {
        let count = qemu_plugin_tb_n_insns(block);
        let instructions = (0..count).map(|index| qemu_plugin_tb_get_insn(block, index));
        if settings.sample_microseconds != 0 {
            sampling::instrument(block);
        }
        // An instruction's hooks run in the order of their registering, and counting must be first.
        if settings.has_pmu {
            counting::instrument(block, instructions.clone());
        }
        for (index, handle) in instructions.enumerate() {
            let site = Site::of(handle);
            let flags = READS_AND_WRITES_REGISTERS;
            let before =
                || qemu_plugin_register_vcpu_insn_exec_cb(handle, on_instruction, flags, site.0);
            let after_access = |callback| {
                qemu_plugin_register_vcpu_mem_cb(handle, callback, flags, ANY_ACCESS, site.0)
            };
            match site.instruction() {
                Instruction::Port { .. } => {
                    before();
                    after_access(on_tss_read);
                }
                // QEMU lets only a block's last instruction reach a device, and splits blocks to suit.
                Instruction::Load(_) | Instruction::Store if index + 1 == count => {
                    after_access(on_move)
                }
                Instruction::Cpuid => before(),
                Instruction::Rdmsr | Instruction::Wrmsr | Instruction::Rdpmc
                    if settings.has_pmu =>
                {
                    before()
                }
                _ => {}
            }
        }
    }
}

fn serve_cpuid(vcpu: &mut Vcpu, site: Site) -> Jump {
    let leaf = leaves::leaf(vcpu.read_low(Register::Rax), &Plugin::get().settings)?;
    for (register, value) in
        [Register::Rax, Register::Rbx, Register::Rcx, Register::Rdx].into_iter().zip(leaf)
    {
        vcpu.write_low(register, value.into());
    }
    Some(counting::end_block(vcpu, site))
}

extern "C" fn on_instruction(index: c_uint, site: u64) {
    let site = Site(site);
    let serve = |vcpu: &mut Vcpu| match site.instruction() {
        Instruction::Cpuid => serve_cpuid(vcpu, site),
        Instruction::Rdmsr => counting::serve_rdmsr(vcpu, site),
        Instruction::Wrmsr => counting::serve_wrmsr(vcpu, site),
        Instruction::Rdpmc => counting::serve_rdpmc(vcpu, site),
        _ => io::before_port(vcpu, site),
    };
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, serve) }
}

/// The size and the value of an access to memory.
///
/// # Safety
///
/// `info` must describe the access that this vCPU has just made.
unsafe fn moved(info: u32) -> (usize, u64) {
    let mut value = 0_u64;
    // SAFETY: QEMU sets as many bytes as the access has.
    unsafe {
        let (size, moved) =
            (1 << qemu_plugin_mem_size_shift(info), qemu_plugin_mem_get_value(info).value);
        moved.as_ptr().cast::<u8>().copy_to((&raw mut value).cast(), size.min(size_of::<u64>()));
        (size, value)
    }
}

extern "C" fn on_tss_read(index: c_uint, info: u32, _: u64, site: u64) {
    // SAFETY: this is the vCPU's callback for that access.
    unsafe { Vcpu::enter(index, |vcpu| io::after_tss_read(vcpu, Site(site), moved(info).1)) }
}

extern "C" fn on_move(index: c_uint, info: u32, address: u64, site: u64) {
    // SAFETY: this is the vCPU's callback for that access.
    unsafe {
        let place = qemu_plugin_get_hwaddr(info, address);
        if place.0 != 0 && qemu_plugin_hwaddr_is_io(place) {
            let (address, (size, value)) = (qemu_plugin_hwaddr_phys_addr(place), moved(info));
            Vcpu::enter(index, |vcpu| io::after_mmio(vcpu, Site(site), address, size, value));
        }
    }
}
