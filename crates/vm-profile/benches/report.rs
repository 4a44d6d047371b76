//! How long a report of a million samples takes.

#[path = "../tests/common/mod.rs"]
mod common;

use criterion::{Criterion, criterion_group, criterion_main};
use vm_profile::{Report, SymbolSources};

fn report(criterion: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    common::write_profile(folder.path(), 1_000_000, ["one", "two"]);
    criterion.benchmark_group("report").sample_size(10).bench_function(
        "a million samples",
        |bencher| {
            bencher.iter(|| {
                let report = Report::read(&[folder.path()], &SymbolSources::default()).unwrap();
                report.write_table(20, std::io::sink()).unwrap();
            })
        },
    );
}

criterion_group!(benches, report);
criterion_main!(benches);
