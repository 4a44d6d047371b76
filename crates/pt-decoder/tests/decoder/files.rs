use std::io::{self, Read};

use fastrand::Rng;
use pt_decoder::{Error, Kind, Source, print_counts, print_timeline, read_runs};

use crate::support::cpu::Cpu;
use crate::support::perf_data::PerfData;
use crate::{read, runs_from, runs_of, spans};

const T0: u64 = 800 << 30;

fn busy_cpu(seed: u64) -> Cpu {
    let mut cpu = Cpu::start(T0 + seed);
    cpu.run_vcpu(&mut Rng::with_seed(seed), 40, 3000);
    cpu
}

/// A pipe at its worst: each byte comes alone, after a signal.
struct Trickle<'a>(&'a [u8], bool);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1 = !self.1;
        if self.1 { Err(io::ErrorKind::Interrupted.into()) } else { self.0.read(&mut buffer[..1]) }
    }
}

#[test]
fn padded_chunks_of_several_streams_merge_in_time_order_in_both_forms() {
    let cpus = [busy_cpu(1), busy_cpu(2)];
    for (per_cpu, source) in [(true, Source::Cpu as fn(u32) -> Source), (false, Source::Thread)] {
        let mut data = PerfData::new(per_cpu);
        for id in [1, 0] {
            for (index, chunk) in cpus[id].trace.chunks(13).enumerate() {
                data.chunk(id as u64, 13 * index, chunk).record(68, &[]);
            }
        }
        for file in [data.file_form(), data.pipe_form()] {
            let (runs, summary) = read(&file).unwrap();
            assert!(runs.is_sorted_by_key(|(_, run)| run.start));
            assert_eq!(runs_from(source(0), &runs), runs_of(&cpus[0]));
            assert_eq!(runs_from(source(1), &runs), runs_of(&cpus[1]));
            assert_eq!(summary.warnings(), [""; 0]);
            let trickled = read_runs(Trickle(&file, false), |_, _| Ok(())).unwrap();
            assert_eq!((trickled.counts(), trickled.runs()), (summary.counts(), runs.len() as u64));
        }
    }
}

#[test]
fn a_full_ring_or_a_hole_between_chunks_is_a_gap() {
    let mut cpu = Cpu::start(T0);
    let loss = cpu.run(1000).cyc().trace.len();
    let trace = &cpu.run(1000).psb().run(1000).cyc().trace;
    for (per_cpu, source) in [(true, Source::Cpu(3)), (false, Source::Thread(3))] {
        let (mut full, mut hole) = (PerfData::new(per_cpu), PerfData::new(per_cpu));
        full.ring_full(3, loss).chunk(3, 0, trace);
        hole.chunk(3, 0, &trace[..loss]).chunk(3, loss + 4096, &trace[loss..]);
        for data in [full, hole] {
            let (runs, summary) = read(&data.pipe_form()).unwrap();
            assert_eq!(
                spans(&runs_from(source, &runs), T0),
                [(0x1000, 0, 1000), (0x1000, 2000, 3000)]
            );
            assert!(summary.warnings()[0].contains("lost trace data"));
        }
    }
}

#[test]
fn a_chunks_reference_supplies_the_high_bits() {
    let mut data = PerfData::new(true);
    data.reference = (1 << 57) + 2 * T0;
    let file = data.chunk(0, 0, &Cpu::start((1 << 57) + T0).trace).file_form();
    assert_eq!(read(&file).unwrap().0[0].1.start, (1 << 57) + T0);
}

#[test]
fn a_truncated_file_gives_what_is_whole_with_a_warning() {
    let cpu = busy_cpu(3);
    let (file, all) = (PerfData::new(true).chunk(0, 0, &cpu.trace).pipe_form(), runs_of(&cpu));
    let first_psb_end = file.len() - cpu.trace.len().next_multiple_of(8) + 16;
    let mut runs_so_far = 0;
    for length in first_psb_end..file.len() {
        let (runs, summary) = read(&file[..length]).unwrap();
        assert!(summary.warnings()[0].contains("truncated"));
        let runs = runs_from(Source::Cpu(0), &runs);
        assert!(
            runs.len() >= runs_so_far && all.starts_with(&runs[..runs.len().saturating_sub(1)])
        );
        runs_so_far = runs.len();
    }
    assert_eq!(runs_so_far, all.len());
    assert!(matches!(read(&file[..first_psb_end - 1]), Err(Error::Damaged { .. })));
}

#[test]
fn a_file_that_perf_did_not_finish_is_read_to_its_end() {
    let cpu = busy_cpu(4);
    let mut file = PerfData::new(true).chunk(0, 0, &cpu.trace).file_form();
    file.truncate(file.len() - 24);
    file[48..56].fill(0);
    let (runs, summary) = read(&file).unwrap();
    assert_eq!(runs_from(Source::Cpu(0), &runs), runs_of(&cpu));
    assert!(summary.warnings()[0].contains("did not finish"));
}

#[test]
fn input_with_no_trace_is_refused_with_its_cause_and_prints_nothing() {
    let mut bts = PerfData::without_pt();
    bts.record(70, &[2]).chunk(0, 0, &busy_cpu(5).trace);
    for (input, cause) in [
        (Vec::new(), "empty"),
        (b"#!/bin/sh\necho hello\n".to_vec(), "no PSB"),
        (PerfData::new(true).chunk(0, 0, &[0x59; 64]).file_form(), "no PSB"),
        (PerfData::without_pt().record(68, &[]).file_form(), "no Intel PT data"),
        (PerfData::new(true).pipe_form(), "no Intel PT data"),
        (bts.pipe_form(), "no Intel PT data"),
        (b"2ELIFREP".to_vec(), "big-endian"),
        (b"PERFILE2".to_vec(), "truncated"),
    ] {
        let mut out = Vec::new();
        for result in [print_timeline(&input[..], &mut out), print_counts(&input[..], &mut out)] {
            let error = result.unwrap_err();
            assert!(error.to_string().contains(cause) && error.remedy().is_some(), "{error}");
        }
        assert!(out.is_empty());
    }
}

#[test]
fn the_timeline_has_a_row_for_each_run() {
    let mut cpu = Cpu::start(8000);
    cpu.run(100).vmcs(0x7000).pip(0xabc_d800, true).run(50).cyc();
    let mut out = Vec::new();
    print_timeline(&PerfData::new(true).chunk(2, 0, &cpu.trace).file_form()[..], &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    let rows: Vec<_> =
        out.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect();
    let expected = [
        "CPU MODE CR3 VMCS START END CYCLES",
        "2 host 0x1000 - 8000 8100 200",
        "2 host 0x1000 0x7000 8100 8100 0",
        "2 guest 0xabcd000 0x7000 8100 8150 100",
    ];
    assert_eq!(rows, expected);
}

#[test]
fn counts_list_every_kind_and_their_sum() {
    let mut out = Vec::new();
    let summary = print_counts(&Cpu::start(T0).run(1600).trace[..], &mut out).unwrap();
    let out = String::from_utf8(out).unwrap();
    assert_eq!(out.lines().count(), Kind::ALL.len() + 1);
    for line in ["PSB=1", "MTC=2", "CYC=2", "OVF=0", "ALL=10"] {
        assert!(out.lines().any(|found| found == line), "no {line} in {out}");
    }
    assert_eq!(summary.warnings(), [""; 0]);
}

#[test]
fn a_raw_stream_warns_that_its_clocks_are_unknown() {
    let (runs, summary) = read(&Cpu::start(T0).run(1600).psb().trace).unwrap();
    assert_eq!(spans(&runs_from(Source::Unknown, &runs), T0), [(0x1000, 0, 1600)]);
    assert!(summary.warnings()[0].contains("coarse"));
}

#[test]
fn a_failing_sink_ends_an_endless_stream() {
    let trace = busy_cpu(6).trace;
    let result =
        read_runs(trace.chain(io::repeat(0)), |_, _| Err(io::ErrorKind::BrokenPipe.into()));
    assert!(
        matches!(result, Err(Error::Write(error)) if error.kind() == io::ErrorKind::BrokenPipe)
    );
}
