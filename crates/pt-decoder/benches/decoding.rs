//! Times [`Decoder`], from bytes to runs, against libipt's packet decoder on the same streams.
//!
//! Both are timed in their thread's CPU time, which leaves out waiting for a CPU.

#[path = "../tests/support/mod.rs"]
mod support;

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use pt_decoder::{Clocks, Decoder};
use support::cpu::{CLOCKS, Cpu};
use support::oracle::Oracle;

const TICKS_PER_MICROSECOND: u64 = 2400;

fn cpu_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: The call writes one `timespec`, and `now` is one.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut now) }, 0);
    Duration::new(now.tv_sec.try_into().unwrap(), now.tv_nsec.try_into().unwrap())
}

/// Returns the number of packets.
fn decode(clocks: Clocks, trace: &[u8]) -> u64 {
    let mut decoder = Decoder::new(clocks);
    let mut sink = |run| _ = black_box(run);
    decoder.feed(black_box(trace), &mut sink);
    decoder.finish(sink);
    decoder.counts().total()
}

fn streams() -> Vec<(&'static str, Clocks, Vec<u8>)> {
    let mut rng = Rng::with_seed(1);
    let mut vcpu = |name, mtc_period, switches, microseconds: u64| {
        let mut cpu = Cpu::idle(Clocks { mtc_period, ..CLOCKS }, 1 << 40);
        cpu.psb().run_vcpu(&mut rng, switches, microseconds * TICKS_PER_MICROSECOND);
        (name, cpu.clocks, cpu.trace)
    };
    let mut streams = vec![
        vcpu("timing", 3, 4000, 20),
        vcpu("long-period", 9, 4000, 1000),
        vcpu("exits", 3, 25_000, 2),
    ];

    let mut cpu = Cpu::start(1 << 40);
    cpu.emits_cyc = false;
    cpu.run_branches(&mut rng, 1 << 20);
    streams.push(("branches", CLOCKS, cpu.trace));

    match support::recording(".cpu3.pt") {
        Ok(trace) => streams.push(("recorded", support::RECORDED_CLOCKS, trace)),
        Err(reason) => eprintln!("skipping the real recording: {reason}"),
    }
    streams
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

fn decoding(criterion: &mut Criterion) {
    let oracle = Oracle::build().inspect_err(|reason| eprintln!("skipping libipt: {reason}"));
    for (name, clocks, trace) in streams() {
        let packets = decode(clocks, &trace);
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::BytesDecimal(trace.len() as u64));
        group.sampling_mode(SamplingMode::Flat);

        // Gives the median time of a round, unless a filter left this benchmark out.
        let mut measure = |decoder: &str, time: &dyn Fn(u64) -> Duration| {
            let mut samples = Vec::new();
            group.bench_function(decoder, |bencher| {
                bencher.iter_custom(|rounds| {
                    let elapsed = time(rounds);
                    samples.push(elapsed.as_secs_f64() / rounds as f64);
                    elapsed
                });
            });
            median(samples)
        };
        let ours = measure("pt-decoder", &|rounds| {
            let start = cpu_time();
            (0..rounds).for_each(|_| _ = black_box(decode(clocks, &trace)));
            cpu_time() - start
        });
        let Ok(oracle) = &oracle else { continue };
        let theirs = measure("libipt", &|rounds| {
            let answer = oracle.numbers(&format!("bench {rounds}"), &trace);
            assert_eq!(answer[1], packets, "both must decode every packet");
            Duration::from_nanos(answer[0])
        });
        if let (Some(ours), Some(theirs)) = (ours, theirs) {
            println!("{name}: {:.1} times as fast as libipt\n", theirs / ours);
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .nresamples(10_000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1));
    targets = decoding
}
criterion_main!(benches);
