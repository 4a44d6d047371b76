//! Turns Bochs's instrumentation callbacks into the model's ticks.

use std::ffi::CStr;

use super::binary::fill_callback;
use super::cpu::Cpu;
use super::{attention, chance, energy, pebs, time, trace, with_cpu, with_machine};
use crate::model::trace::Event;
use crate::model::{Branch, BranchKind, BranchPredictor, Cache, Pmu, Tick};

/// A tick that has begun. A fault or a VM exit abandons it, so it counts for nothing.
pub struct Step {
    tick: Tick,
    rip: u64,
    data_address: u64,
    repeats: bool,
    taken: Option<BranchKind>,
}

/// Where a branch began.
#[derive(Clone, Copy)]
pub struct Origin {
    rip: u64,
    user: bool,
}

/// What decides a tick's misses.
#[derive(Default)]
pub struct Microarchitecture {
    /// By physical address.
    data_cache: Cache,
    /// By linear address, which is all that Bochs tells of a fetch.
    code_cache: Cache,
    predictor: BranchPredictor,
}

pub fn install() {
    let hooks: [(&CStr, *const ()); 13] = [
        (c"_Z25bx_instr_before_executionjP15bxInstruction_c", before_execution as _),
        (c"_Z24bx_instr_after_executionjP15bxInstruction_c", after_execution as _),
        (c"_Z25bx_instr_repeat_iterationjP15bxInstruction_c", repeat_iteration as _),
        (c"_Z27bx_instr_cnear_branch_takenjmm", conditional_branch::<true> as _),
        (c"_Z31bx_instr_cnear_branch_not_takenjm", conditional_branch::<false> as _),
        (c"_Z22bx_instr_ucnear_branchjjmm", near_branch as _),
        (c"_Z19bx_instr_far_branchjjtmtm", far_branch as _),
        (c"_Z18bx_instr_interruptjj", interrupt as _),
        (c"_Z19bx_instr_lin_accessjmmjjj", memory_access as _),
        (c"_Z16bx_instr_clflushjmm", flush_line as _),
        (c"_Z12bx_instr_hltj", halt as _),
        (c"_Z14bx_instr_mwaitjmjj", halt as _),
        (c"_Z18bx_instr_tlb_cntrljjm", change_translation as _),
    ];
    for (symbol, hook) in hooks {
        // SAFETY: each hook's parameters begin as its mangled name says.
        unsafe { fill_callback(symbol, hook) };
    }
}

impl Step {
    /// The privilege level is taken now, or each IRET and SYSRET would count as a user branch.
    pub fn begin(cpu: Cpu) -> Self {
        Self {
            tick: Tick { user: cpu.in_user_mode(), ..Tick::default() },
            rip: cpu.rip(),
            data_address: 0,
            repeats: false,
            taken: None,
        }
    }
}

extern "C" fn before_execution(id: u32) {
    let cpu = attention::running();
    let now = cpu.executed();
    time::begin_tick(cpu, now);
    if attention::is_wanted_at(now) {
        begin_step(id, cpu);
    }
}

#[inline(never)]
extern "C" fn begin_step(id: u32, cpu: Cpu) {
    let now = cpu.executed();
    let alarm = with_cpu(id, |state| {
        if let Some(since) = state.coasting_since.take() {
            state.pmu.coast(now - since);
        }
        state.alarms.next
    });
    if now >= alarm {
        chance::ring(cpu);
    }
    let tracing = with_machine(|machine| {
        let is_profiled = machine.profile.as_mut().map(|profile| profile.count(cpu)).is_some();
        let state = machine.cpu(id);
        if let Some(from) = state.interrupted_at.take() {
            state.pmu.take_branch(&arrival(cpu, BranchKind::Far, from, false));
        }
        let unwatched = if state.is_watched_by_sibling { 0 } else { state.pmu.ticks_to_coast() };
        if unwatched == 0 {
            state.step = Some(Step::begin(cpu));
        } else {
            (state.step, state.coasting_since) = (None, Some(now));
            if !state.tracer.is_on() && !is_profiled {
                attention::release_until(state.alarms.next.min(now.saturating_add(unwatched)));
            }
        }
        state.tracer.is_on()
    });
    if tracing {
        trace::keep_time(cpu);
    }
}

/// The branch by which the CPU came to where it is.
fn arrival(cpu: Cpu, kind: BranchKind, origin: Origin, mispredicted: bool) -> Branch {
    Branch {
        kind,
        from: origin.rip,
        to: cpu.rip(),
        begins_in_user: origin.user,
        ends_in_user: cpu.in_user_mode(),
        mispredicted,
    }
}

extern "C" fn after_execution(id: u32) {
    if attention::is_wanted() {
        retire(id);
    }
}

/// Ends the tick in progress, and writes any PEBS record that it causes.
#[inline(never)]
pub extern "C" fn retire(id: u32) {
    if let Some(cause) = finish_step(id) {
        pebs::assist(Cpu::from_id(id), cause);
    }
}

/// Counts the tick in progress, if the PMU is interested in it. A record that is left unwritten skids.
#[inline]
pub fn finish_step(id: u32) -> Option<pebs::Cause> {
    let mut cause = None;
    let pmi = with_machine(|machine| {
        let state = machine.cpu(id);
        let Some(step) = &mut state.step else { return false };
        let cpu = Cpu::from_id(id);
        step.tick.retired = !(step.repeats && cpu.rip() == step.rip);
        if state.pmu.watches_caches() {
            step.tick.fetch_level = state.microarchitecture.code_cache.access(step.rip);
            step.tick.add_cache_access(step.tick.fetch_level);
        }
        if let Some(kind) = step.taken {
            step.tick.near_taken = kind != BranchKind::Far;
            // INT n is one branch, not two.
            state.interrupted_at = None;
            let origin = Origin { rip: step.rip, user: step.tick.user };
            state.pmu.take_branch(&arrival(cpu, kind, origin, step.tick.mispredicted));
        }
        let Step { tick, rip, data_address, .. } = *step;
        state.step = None;
        let pmi = state.pmu.tick(&tick);
        cause = state.pmu.needs_assist().then_some(pebs::Cause { tick, rip, data_address });
        if state.is_watched_by_sibling
            && let Some(sibling) = machine.sibling(id)
        {
            sibling.pmu.count_sibling(&tick);
        }
        pmi
    });
    if pmi {
        chance::signal_pmi(Cpu::from_id(id));
    }
    cause
}

/// Runs `work` on the tick in progress, if the PMU is interested in it.
#[inline]
fn with_step(id: u32, work: impl FnOnce(&mut Step, &mut Microarchitecture, &Pmu)) {
    if attention::is_wanted() {
        with_cpu(id, |state| {
            if let Some(step) = &mut state.step {
                work(step, &mut state.microarchitecture, &state.pmu);
            }
        });
    }
}

extern "C" fn repeat_iteration(id: u32) {
    let cpu = attention::running();
    let now = cpu.executed();
    time::begin_tick(cpu, now);
    with_step(id, |step, _, _| step.repeats = true);
    // Bochs then begins the instruction anew for each step, so that the other hooks see them all.
    if attention::is_wanted_at(now + 1) {
        cpu.stop_trace();
    }
}

extern "C" fn conditional_branch<const TAKEN: bool>(id: u32) {
    with_step(id, |step, core, _| {
        step.tick.branch = true;
        step.tick.conditional = true;
        step.taken = TAKEN.then_some(BranchKind::Conditional);
        step.tick.mispredicted = core.predictor.resolve(step.rip, TAKEN);
    });
}

fn unconditional_branch(id: u32, kind: BranchKind) {
    with_step(id, |step, _, _| {
        step.tick.branch = true;
        step.taken = Some(kind);
    });
}

/// `what` is one of Bochs's `BX_INSTR_IS_*`.
extern "C" fn near_branch(id: u32, what: u32) {
    let kind = match what {
        10 => BranchKind::Jump,
        11 => BranchKind::IndirectJump,
        12 => BranchKind::Call,
        13 => BranchKind::IndirectCall,
        _ => BranchKind::Return,
    };
    unconditional_branch(id, kind);
}

extern "C" fn far_branch(id: u32) {
    unconditional_branch(id, BranchKind::Far);
}

/// Its target is known only at the handler's first instruction.
extern "C" fn interrupt(id: u32) {
    let cpu = Cpu::from_id(id);
    with_cpu(id, |state| {
        let origin = Origin { rip: cpu.rip(), user: cpu.in_user_mode() };
        state.interrupted_at = state.pmu.records_branches().then_some(origin);
        state.pmu.take_interrupt(origin.user);
    });
}

extern "C" fn memory_access(
    id: u32,
    linear: u64,
    physical: u64,
    _len: u32,
    _memory_type: u32,
    access: u32,
) {
    const READ: u32 = 0;
    const WRITE: u32 = 1;
    with_step(id, |Step { tick, data_address, .. }, core, pmu| {
        tick.load |= access != WRITE;
        tick.store |= access != READ;
        if pmu.watches_caches() {
            let level = core.data_cache.access(physical);
            tick.add_cache_access(level);
            *(if access == WRITE { &mut tick.store_level } else { &mut tick.load_level }) = level;
            *data_address = linear;
        }
    });
}

extern "C" fn flush_line(id: u32, linear: u64, physical: u64) {
    with_cpu(id, |state| {
        state.microarchitecture.data_cache.flush(physical);
        state.microarchitecture.code_cache.flush(linear);
    });
}

/// `cause` is one of Bochs's `BX_INSTR_*`.
extern "C" fn change_translation(id: u32, cause: u32) {
    const MOV_TO_CR3: u32 = 11;
    const TASK_SWITCH: u32 = 13;
    if matches!(cause, MOV_TO_CR3 | TASK_SWITCH) {
        let cpu = Cpu::from_id(id);
        energy::charge(cpu);
        trace::observe(cpu, Event::Cr3Write);
    }
}

extern "C" fn halt(id: u32) {
    let cpu = Cpu::from_id(id);
    trace::observe(cpu, Event::Sleep);
    // A halted CPU has no ticks for a PMI to skid over.
    if with_cpu(id, |state| state.pmu.take_pmi_in_flight()) {
        chance::signal_pmi(cpu);
    }
    chance::deliver_nmi_by(cpu, u64::MAX);
}
