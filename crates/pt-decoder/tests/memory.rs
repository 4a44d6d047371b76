//! Counts allocations, which takes a program of its own.

mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;

use fastrand::Rng;
use pt_decoder::{Decoder, print_counts, read_runs};
use support::cpu::{CLOCKS, Cpu, OVF};
use support::perf_data::PerfData;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: Every request goes unchanged to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: The caller meets the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had this block from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn bytes_allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

fn trace_of_guests(guests: u64) -> Vec<u8> {
    let (mut cpu, mut rng) = (Cpu::start(1 << 40), Rng::with_seed(1));
    for guest in 1..=guests {
        cpu.vmcs(guest << 12).run_vcpu(&mut rng, 10, 3000);
        cpu.psb().emit(OVF).run_branches(&mut rng, 100);
        cpu.emit(b"\x05garbage").psb();
    }
    cpu.trace
}

#[test]
fn decoding_allocates_nothing() {
    let (trace, mut runs) = (trace_of_guests(500), 0);
    let allocated = bytes_allocated_by(|| {
        let mut decoder = Decoder::new(CLOCKS);
        trace.chunks(1001).for_each(|slice| decoder.feed(slice, |_| runs += 1));
        decoder.finish(|_| runs += 1);
    });
    assert!(runs > 5000);
    assert_eq!(allocated, 0);
}

#[test]
fn reading_a_raw_stream_or_counting_takes_no_more_memory_for_more_input() {
    let [short, long] = [5, 500].map(|guests| {
        let trace = trace_of_guests(guests);
        let file = PerfData::new(true).chunk(0, 0, &trace).pipe_form();
        bytes_allocated_by(|| {
            read_runs(&trace[..], |_, _| Ok(())).unwrap();
            print_counts(&file[..], io::sink()).unwrap();
        })
    });
    // Larger counts take a few more digits.
    assert!(short > 0 && long < short + 1024, "{short} and {long}");
}
