//! `vmm-passthrough trace`.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::path::Path;
use std::process::ExitCode;

use crate::output::{fail, warn};

pub fn run(path: &Path, counts: bool) -> ExitCode {
    // `perf record --kcore` writes a folder.
    let path = &if path.is_dir() { path.join("data") } else { path.into() };
    let input: Box<dyn Read> = match (path == Path::new("-"), File::open(path)) {
        (true, _) => Box::new(io::stdin().lock()),
        (false, Ok(file)) => Box::new(file),
        (false, Err(error)) => {
            return fail(
                format_args!("cannot read {path:?}: {error}"),
                Some("a file from `perf record -e intel_pt//`"),
            );
        }
    };
    let out = BufWriter::new(io::stdout().lock());
    match if counts {
        pt_decoder::print_counts(input, out)
    } else {
        pt_decoder::print_timeline(input, out)
    } {
        Ok(summary) => {
            summary.warnings().iter().for_each(warn);
            ExitCode::SUCCESS
        }
        Err(pt_decoder::Error::Write(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::FAILURE
        }
        Err(error) => fail(format_args!("{path:?}: {error}"), error.remedy()),
    }
}
