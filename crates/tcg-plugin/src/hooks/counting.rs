//! Connects the tallies of translated code to the PMU's model, and the model to the guest.

use core::ffi::{c_int, c_uint};
use core::mem::{offset_of, replace, take};
use core::sync::atomic::Ordering::Relaxed;

use super::site::{LONGEST_INSTRUCTION, Site};
use crate::pmu::{self, Ring};
use crate::protocol::Request;
use crate::qemu::*;
use crate::tally::{self, Chunk};
use crate::vcpu::{Jump, Plugin, Register, Vcpu, Words};

const LOCAL_APIC: u64 = 0xfee0_0000;
const LVTPC: u64 = LOCAL_APIC + 0x340;
const LVT_MASKED: u64 = 1 << 16;
/// An LVT entry has its vector and its delivery mode in the same bits as an MSI.
const LVT_MESSAGE: u64 = 0x7ff;

fn tally_of(ring: Ring) -> Entry {
    Plugin::get().entry(offset_of!(Words, tallies) + ring as usize * size_of::<u64>())
}

/// # Safety
///
/// QEMU must be translating this block, which has these instructions.
pub unsafe fn instrument(block: Handle, instructions: impl Iterator<Item = Handle>) {
    // SAFETY: the caller vouches for the handles.
    unsafe {
        let mut instructions = instructions
            .map(|handle| (handle, qemu_plugin_insn_vaddr(handle), Site::of(handle).instruction()))
            .peekable();
        let Some(&(_, start, _)) = instructions.peek() else { return };
        let tally = tally_of(Ring::of(start));
        qemu_plugin_register_vcpu_tb_exec_cond_cb(
            block,
            on_spent,
            READS_AND_WRITES_REGISTERS,
            IF_LESS,
            tally,
            tally::SPENT,
            0,
        );
        while let Some(&(first, address, _)) = instructions.peek() {
            let mut chunk = Chunk::at(address);
            while let Some(longer) =
                instructions.peek().and_then(|&(_, at, kind)| chunk.and(at, kind))
            {
                chunk = longer;
                instructions.next();
            }
            let last_chunk = Plugin::get().entry(offset_of!(Words, chunk));
            qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(first, ADD, tally, chunk.worth());
            qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(first, STORE, last_chunk, chunk.0);
        }
    }
}

/// Takes back what was counted for the instructions from this address on.
fn leave_chunk(vcpu: &Vcpu, address: u64) {
    let chunk = Chunk(vcpu.words().chunk.swap(0, Relaxed));
    vcpu.words().tallies[chunk.ring() as usize].fetch_sub(chunk.unspent_at(address), Relaxed);
}

/// Makes this instruction the last that its block counts, and returns the address after it.
pub fn end_block(vcpu: &mut Vcpu, site: Site) -> u64 {
    let next = site.next_address(vcpu);
    leave_chunk(vcpu, next);
    next
}

/// Brings the PMU up to date, lets `change` at it, and gives the tallies their new budgets. Returns
/// whether a PMI is on its way.
fn settle(vcpu: &mut Vcpu, change: impl FnOnce(&mut pmu::Pmu)) -> bool {
    let (tallies, state, mut interrupts) = (&vcpu.words().tallies, &mut vcpu.state, false);
    for ring in Ring::BOTH {
        let events = tally::events_between(
            state.settled[ring as usize],
            tallies[ring as usize].load(Relaxed),
        );
        interrupts |= state.pmu.advance(ring, events);
    }
    change(&mut state.pmu);
    for ring in Ring::BOTH {
        state.settled[ring as usize] = tally::with_budget(state.pmu.budget(ring));
        tallies[ring as usize].store(state.settled[ring as usize], Relaxed);
    }
    interrupts && raise_pmi(vcpu)
}

/// QEMU's local APIC has an LVTPC that nothing triggers, so the plugin does what the APIC would.
fn raise_pmi(vcpu: &mut Vcpu) -> bool {
    let entry = vcpu.load(LVTPC);
    let is_open = entry & LVT_MASKED == 0;
    if is_open {
        vcpu.store(LVTPC, entry | LVT_MASKED);
        vcpu.store(LOCAL_APIC | u64::from(vcpu.index) << 12, entry & LVT_MESSAGE);
    }
    is_open
}

extern "C" fn on_spent(index: c_uint, _: u64) {
    // The PMI comes before this block, so that it skids no further than the one that overflowed.
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, |vcpu| settle(vcpu, |_| ()).then(|| vcpu.read(Register::Rip))) }
}

/// QEMU has yet to find the exact address here. It gives that when it delivers the exception.
pub extern "C" fn on_exception(index: c_uint, _: c_int, _: u64, _: u64, _: u64) {
    let note = |vcpu: &mut Vcpu| {
        vcpu.state.has_faulted = true;
        None
    };
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, note) }
}

pub extern "C" fn on_interrupt(index: c_uint, _: c_int, from: u64, _: u64, _: u64) {
    let correct = |vcpu: &mut Vcpu| {
        // A fault in fetching code comes between blocks, at an address that may only resemble the chunk's.
        if take(&mut vcpu.state.has_faulted)
            && vcpu.read(Register::Cr2).wrapping_sub(from) >= LONGEST_INSTRUCTION as u64
        {
            leave_chunk(vcpu, from);
        }
        vcpu.words().chunk.store(0, Relaxed);
        None
    };
    // SAFETY: this is the vCPU's callback.
    unsafe { Vcpu::enter(index, correct) }
}

/// Returns `None` if QEMU is to serve the MSR in ECX, or to raise #GP.
fn msr(vcpu: &mut Vcpu) -> Option<pmu::Register> {
    pmu::Register::from_msr(vcpu.read_low(Register::Rcx)).filter(|_| vcpu.privilege_level() == 0)
}

fn read(vcpu: &mut Vcpu, site: Site, register: pmu::Register) -> Jump {
    let next = end_block(vcpu, site);
    settle(vcpu, |_| ());
    let value = vcpu.state.pmu.read(register);
    vcpu.write_low(Register::Rax, value);
    vcpu.write_low(Register::Rdx, value >> 32);
    Some(next)
}

pub fn serve_rdmsr(vcpu: &mut Vcpu, site: Site) -> Jump {
    let register = msr(vcpu)?;
    read(vcpu, site, register)
}

pub fn serve_rdpmc(vcpu: &mut Vcpu, site: Site) -> Jump {
    const CR4_PCE: u64 = 1 << 8;
    let register = pmu::Register::from_rdpmc(vcpu.read_low(Register::Rcx))?;
    (vcpu.privilege_level() == 0 || vcpu.read(Register::Cr4) & CR4_PCE != 0).then_some(())?;
    read(vcpu, site, register)
}

/// QEMU ignores a write to these MSRs, so the instruction may go on to its end.
pub fn serve_wrmsr(vcpu: &mut Vcpu, site: Site) -> Jump {
    let register = msr(vcpu)?;
    let value = vcpu.read(Register::Rdx) << 32 | u64::from(vcpu.read_low(Register::Rax));
    end_block(vcpu, site);
    settle(vcpu, |pmu| pmu.write(register, value));
    if let (pmu::Register::Eventsel(_), Some(event)) = (register, pmu::unknown_event(value))
        && !replace(&mut vcpu.state.has_told_of_event, true)
    {
        vcpu.ask(Request::UnknownEvent(event));
    }
    None
}
