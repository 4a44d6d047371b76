use super::Event::*;
use super::Register::{Control, Filter, OutputBase, OutputPointers, Status};
use super::control::{CYC, CYC_THRESHOLD, MTC, MTC_PERIOD, OS, PSB_PERIOD, TOPA, TRACE, TSC, USER};
use super::packet::Packet::{self, *};
use super::topa::{END, INT, SIZE_SHIFT, STOP};
use super::{Context, ERROR, Event, Memory, Register, STOPPED, TRIGGER_ENABLED, Tracer};
use crate::model::GeneralProtection;

const TABLE: u64 = 0x1000;
const OTHER_TABLE: u64 = 0x2000;
const REGION: u64 = 0x10_000;
const OTHER_REGION: u64 = 0x20_000;
const CR3: u64 = 0x7000;
const VMCS: u64 = 0x9000;
const ROOT: Packet = Pip { cr3: CR3, non_root: false };
const NON_ROOT: Packet = Pip { cr3: CR3, non_root: true };

#[derive(Default)]
struct Ram {
    entries: Vec<(u64, u64)>,
    writes: Vec<(u64, u8)>,
}

impl Memory for Ram {
    fn read(&mut self, address: u64) -> u64 {
        self.entries.iter().find(|entry| entry.0 == address).expect("not an entry").1
    }

    fn write(&mut self, address: u64, byte: u8) {
        self.writes.push((address, byte));
    }
}

#[derive(Default)]
struct Cpu {
    tracer: Tracer,
    context: Context,
    ram: Ram,
}

impl Cpu {
    fn with_table(entries: &[u64]) -> Self {
        let mut cpu = Self::default();
        cpu.context.cr3 = CR3;
        cpu.ram.entries = (TABLE..).step_by(8).zip(entries.iter().copied()).collect();
        cpu.write(OutputBase, TABLE).unwrap();
        cpu
    }

    /// Past its first PSB+.
    fn tracing(flags: u64) -> Self {
        let mut cpu = Self::with_table(&[REGION, TABLE | END]);
        cpu.start(flags);
        cpu.ram.writes.clear();
        cpu
    }

    fn write(&mut self, register: Register, value: u64) -> Result<(), GeneralProtection> {
        self.tracer.write(register, value, &self.context, &mut self.ram)
    }

    fn read(&self, register: Register) -> u64 {
        self.tracer.read(register).unwrap()
    }

    fn start(&mut self, flags: u64) {
        self.write(Control, TRACE | TOPA | flags).unwrap();
    }

    fn observe(&mut self, event: Event) {
        self.tracer.observe(event, &self.context, &mut self.ram);
    }

    fn wait(&mut self, ticks: u64) {
        self.context.time += ticks;
        self.context.tsc += ticks;
    }

    fn run(&mut self, ticks: u64) {
        for _ in 0..ticks {
            self.wait(1);
            self.context.executed += 1;
            if self.tracer.is_due(self.context.time) {
                self.observe(Time);
            }
        }
    }

    #[track_caller]
    fn expect(&mut self, packets: &[Packet]) {
        let written: Vec<_> = self.ram.writes.drain(..).map(|(_, byte)| byte).collect();
        assert_eq!(written, packets.iter().flat_map(|packet| packet.bytes()).collect::<Vec<_>>());
    }
}

#[test]
fn first_start_gives_the_whole_state_and_later_ones_only_the_time() {
    let mut cpu = Cpu::with_table(&[REGION]);
    cpu.context.vmcs = Some(VMCS);
    cpu.wait(283);
    cpu.start(OS | TSC | MTC | CYC);
    let tma = Tma { crystal: 2, fast_counter: 3 };
    cpu.expect(&[Psb, ROOT, Vmcs(VMCS), Tsc(283), tma, Cbr(35), PsbEnd]);

    cpu.run(9);
    cpu.write(Control, 0).unwrap();
    cpu.expect(&[Pad; 4]);
    assert_eq!((cpu.read(Status) >> 32, cpu.read(OutputPointers) >> 32), (56, 56));
    cpu.run(1108);
    cpu.start(OS | TSC | MTC | CYC);
    cpu.expect(&[Cyc(9), Tsc(1400), Tma { crystal: 10, fast_counter: 0 }, Cbr(35)]);
}

#[test]
fn cycles_between_pips_are_exact_and_nr_is_the_current_mode() {
    let mut cpu = Cpu::tracing(OS | USER | CYC);
    cpu.context.vmcs = Some(VMCS);
    for (ticks, non_root, event) in [
        (3, false, VmcsLoad),
        (20, true, VmxTransition { concealed: false }),
        (5000, true, Cr3Write),
        (7, false, VmxTransition { concealed: false }),
    ] {
        cpu.run(ticks);
        cpu.context.non_root = non_root;
        cpu.observe(event);
    }
    cpu.expect(&[Cyc(3), Vmcs(VMCS), Cyc(20), NON_ROOT, Cyc(5000), NON_ROOT, Cyc(7), ROOT]);
}

#[test]
fn pip_needs_the_os_bit_and_a_traced_ring() {
    for (rings, user, packets) in
        [(USER, true, &[][..]), (USER, false, &[]), (OS, true, &[]), (OS | USER, true, &[ROOT])]
    {
        let mut cpu = Cpu::tracing(rings);
        cpu.context.user = user;
        cpu.observe(VmxTransition { concealed: false });
        cpu.expect(packets);
    }
}

#[test]
fn concealed_guest_shows_no_transition_nr_bit_or_vmcs() {
    let mut cpu = Cpu::with_table(&[REGION]);
    cpu.context = Context { vmcs: Some(VMCS), non_root: true, concealed: true, ..cpu.context };
    cpu.start(OS);
    cpu.observe(VmxTransition { concealed: true });
    cpu.observe(Cr3Write);
    cpu.expect(&[Psb, ROOT, Cbr(35), PsbEnd, ROOT]);
}

#[test]
fn mtc_comes_at_each_period_of_the_crystal() {
    for period in [0, 3, 6, 9] {
        let mut cpu = Cpu::tracing(MTC | CYC | period << MTC_PERIOD.shift);
        let ticks = 140 << period;
        cpu.run(3 * ticks - 1);
        cpu.expect(&[Cyc(ticks), Mtc(1), Cyc(ticks), Mtc(2)]);
    }
}

#[test]
fn cycles_below_the_threshold_wait_for_a_later_packet() {
    let mut cpu = Cpu::tracing(OS | CYC | 5 << CYC_THRESHOLD.shift);
    for ticks in [15, 1] {
        cpu.run(ticks);
        cpu.observe(Cr3Write);
    }
    cpu.expect(&[ROOT, Cyc(16), ROOT]);
}

#[test]
fn sleep_has_no_cycles_or_mtc_and_ends_with_the_time() {
    let mut cpu = Cpu::tracing(TSC | MTC | CYC);
    cpu.run(10);
    cpu.observe(Sleep);
    cpu.wait(1400);
    cpu.run(130);
    let tma = Tma { crystal: 10, fast_counter: 11 };
    cpu.expect(&[Cyc(11), Tsc(1411), tma, Cbr(35), Cyc(129), Mtc(11)]);
}

#[test]
fn psb_recurs_by_the_count_of_bytes_with_the_guests_state() {
    let mut cpu = Cpu::tracing(OS | TSC | 1 << PSB_PERIOD.shift);
    cpu.context = Context { vmcs: Some(VMCS), non_root: true, tsc: 77, ..cpu.context };
    let pips = usize::try_from(4096 - (cpu.read(Status) >> 32)).unwrap().div_ceil(8);
    (0..pips).for_each(|_| cpu.observe(Cr3Write));
    let mut packets = vec![NON_ROOT; pips];
    packets.extend([Psb, NON_ROOT, Vmcs(VMCS), Tsc(77), Cbr(35), PsbEnd]);
    cpu.expect(&packets);
}

#[test]
fn output_follows_end_interrupts_at_int_and_halts_at_stop() {
    let mut cpu = Cpu::with_table(&[REGION | INT, OTHER_TABLE | END]);
    cpu.ram.entries.push((OTHER_TABLE, OTHER_REGION | 1 << SIZE_SHIFT | STOP));
    cpu.write(OutputPointers, 4090 << 32).unwrap();
    cpu.start(OS);
    assert!(cpu.tracer.take_pmi());
    assert_eq!(cpu.read(OutputBase), OTHER_TABLE);

    (0..2000).for_each(|_| cpu.observe(Cr3Write));
    assert!(!cpu.tracer.take_pmi());
    assert_eq!(cpu.read(Status) & (STOPPED | ERROR | TRIGGER_ENABLED), STOPPED);
    assert_eq!(cpu.read(OutputPointers), 8192 << 32 | 0x7f);
    let expected = (REGION + 4090..REGION + 4096).chain(OTHER_REGION..OTHER_REGION + 8192);
    assert!(cpu.ram.writes.iter().map(|(address, _)| *address).eq(expected));
}

#[test]
fn malformed_output_is_an_error_and_takes_no_byte() {
    for (table, entries, pointers) in [
        (TABLE, [TABLE | END, 0], 0),
        (TABLE, [REGION, TABLE | END | INT], 1 << 7),
        (TABLE, [REGION | 1 << 1, 0], 0),
        (TABLE, [REGION | 1 << 40, 0], 0),
        (TABLE, [REGION | 5 << SIZE_SHIFT, 0], 0),
        (TABLE, [REGION, 0], 4096 << 32),
        (TABLE + 0x80, [REGION, 0], 0),
    ] {
        let mut cpu = Cpu::with_table(&entries);
        cpu.write(OutputBase, table).unwrap();
        cpu.write(OutputPointers, pointers).unwrap();
        cpu.start(OS);
        assert_eq!(cpu.read(Status) & (ERROR | TRIGGER_ENABLED), ERROR, "{entries:x?}");
        cpu.expect(&[]);
    }
}

#[test]
fn reserved_bits_and_features_that_cpuid_denies_fault() {
    const CR3_FILTER: u64 = 1 << 7;
    for (register, value) in [
        (Control, TRACE),
        (Control, CR3_FILTER),
        (Control, 1 << 32),
        (Control, 1 << MTC_PERIOD.shift),
        (Control, 14 << CYC_THRESHOLD.shift),
        (Control, 6 << PSB_PERIOD.shift),
        (Status, 1 << 3),
        (Status, 1 << 49),
        (OutputBase, 1 << 6),
        (OutputBase, 1 << 40),
        (Filter, 0),
    ] {
        let outcome = Cpu::default().write(register, value);
        assert_eq!(outcome, Err(GeneralProtection), "{register:?} {value:#x}");
    }
}

#[test]
fn configuration_is_locked_while_tracing() {
    let mut cpu = Cpu::tracing(OS);
    for (register, value) in
        [(Control, TRACE | TOPA), (Status, 0), (OutputBase, TABLE), (OutputPointers, 0)]
    {
        assert_eq!(cpu.write(register, value), Err(GeneralProtection), "{register:?}");
    }
    cpu.start(OS);
    cpu.expect(&[]);
}
