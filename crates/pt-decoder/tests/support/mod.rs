//! What the tests and the benchmark share.

#![allow(dead_code, reason = "each program uses a part")]

pub mod cpu;
pub mod oracle;
pub mod perf_data;

use std::path::Path;

use pt_decoder::{Clocks, Counts, Decoder, Run};

/// Of the recording from quipper's test data, in google/perf_data_converter.
pub const RECORDED_CLOCKS: Clocks = Clocks {
    mtc_period: 3,
    tsc_ctc_numerator: 100,
    tsc_ctc_denominator: 2,
    max_nonturbo_ratio: 12,
};

/// Reads that recording, or with a suffix such as `.cpu0.pt` one of its AUX streams.
pub fn recording(suffix: &str) -> Result<Vec<u8>, String> {
    let name = format!("perf.data.intel_pt-4.14{suffix}");
    let folder = std::env::var_os("PT_RECORDINGS")
        .ok_or_else(|| format!("set PT_RECORDINGS to the folder that holds {name}"))?;
    let path = Path::new(&folder).join(name);
    std::fs::read(&path).map_err(|error| format!("cannot read {path:?}: {error}"))
}

pub fn decode<'a>(
    clocks: Clocks,
    slices: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<Run>, Counts) {
    decode_with(Decoder::new(clocks), slices)
}

pub fn decode_with<'a>(
    mut decoder: Decoder,
    slices: impl IntoIterator<Item = &'a [u8]>,
) -> (Vec<Run>, Counts) {
    let mut runs = Vec::new();
    for slice in slices {
        decoder.feed(slice, |run| runs.push(run));
    }
    decoder.finish(|run| runs.push(run));
    (runs, decoder.counts().clone())
}
