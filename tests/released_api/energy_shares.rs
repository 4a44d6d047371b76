//! Users of `energy-shares`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};

use energy_shares::{Accountant, CpuUse, Measurement, Run, Slot, WrappingCounter};

fn accountant_new<K: Ord + Clone>(package_of_cpu: Vec<usize>, start: u64) {
    let _: Accountant<K> = Accountant::new(package_of_cpu, start);
}

fn accountant_set_baseline<K: Ord + Clone>(
    this: &mut Accountant<K>,
    package: usize,
    microjoules: u64,
    ticks: u64,
) {
    Accountant::set_baseline(this, package, microjoules, ticks);
}

fn accountant_has_baseline<K: Ord + Clone>(this: &Accountant<K>, package: usize) {
    let _: bool = Accountant::has_baseline(this, package);
}

fn accountant_measure<K: Ord + Clone>(this: &mut Accountant<K>, measurement: &Measurement) {
    Accountant::measure(this, measurement);
}

fn accountant_add_run<K: Ord + Clone>(this: &mut Accountant<K>, run: Run<K>) {
    Accountant::add_run(this, run);
}

fn accountant_settle<K: Ord + Clone>(this: &mut Accountant<K>, time: u64) {
    let _: Option<Slot<K>> = Accountant::settle(this, time);
}

fn cpu_use_type(value: &CpuUse) {
    let CpuUse { busy, cycles, .. } = value;
    let _: &u64 = busy;
    let _: &u64 = cycles;
    fn is(_: &(impl Copy + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn cpu_use_new(busy: u64, cycles: u64) {
    let _: CpuUse = CpuUse::new(busy, cycles);
}

fn cpu_use_by_time(busy: u64) {
    let _: CpuUse = CpuUse::by_time(busy);
}

fn measurement_type(value: &Measurement) {
    let Measurement { time, microjoules, cpus, .. } = value;
    let _: &u64 = time;
    let _: &Vec<u64> = microjoules;
    let _: &Vec<CpuUse> = cpus;
    fn is(_: &(impl Clone + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn measurement_new(time: u64, microjoules: Vec<u64>, cpus: Vec<CpuUse>) {
    let _: Measurement = Measurement::new(time, microjoules, cpus);
}

fn run_type<K>(value: &Run<K>) {
    let Run { consumer, cpu, time, ticks, .. } = value;
    let _: &Option<K> = consumer;
    let _: &usize = cpu;
    let _: &Range<u64> = time;
    let _: &u64 = ticks;
}

fn run_new<K>(consumer: Option<K>, cpu: usize, time: Range<u64>, ticks: u64) {
    let _: Run<K> = Run::new(consumer, cpu, time, ticks);
}

fn wrapping_counter_type(value: &WrappingCounter) {
    fn is(_: &(impl Copy + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn wrapping_counter_new(reading: u64, range: u64) {
    let _: WrappingCounter = WrappingCounter::new(reading, range);
}

fn wrapping_counter_advance(this: &mut WrappingCounter, reading: u64) {
    let _: Option<u64> = WrappingCounter::advance(this, reading);
}

fn slot_type<K>(value: &Slot<K>) {
    let Slot { start, end, measured, idle, host, unknown, consumers, .. } = value;
    let _: &u64 = start;
    let _: &u64 = end;
    let _: &u64 = measured;
    let _: &u64 = idle;
    let _: &u64 = host;
    let _: &u64 = unknown;
    let _: &BTreeMap<K, u64> = consumers;
}

fn slot_empty<K: Ord>(time: u64) {
    let _: Slot<K> = Slot::empty(time);
}

fn slot_absorb<K: Ord>(this: &mut Slot<K>, next: Slot<K>) {
    Slot::absorb(this, next);
}
