//! `vmm-passthrough report`.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::process::ExitCode;

use vm_profile::{Report, SymbolSources};
use vmm_error::Error;

use crate::output::{fail, warn};

#[derive(clap::Args)]
pub struct ReportArgs {
    /// A profile's folder, one for each VM. The perf.data of its guest may follow it, or stand alone
    #[arg(required = true, value_name = "FOLDER")]
    profiles: Vec<PathBuf>,
    /// Print folded stacks in place of the tables
    #[arg(long)]
    folded: bool,
    /// Write a flame graph too
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// The most rows of a table
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Where the guest's files are, for their symbols [default: / for a command]
    #[arg(long, value_name = "FOLDER")]
    guest_root: Option<PathBuf>,
    /// The vmlinux or System.map of a guest that ran no agent [default: what --kernel named]
    #[arg(long, value_name = "FILE")]
    guest_kernel: Option<PathBuf>,
}

pub fn run(args: &ReportArgs) -> io::Result<ExitCode> {
    let refuse = |error: Error| fail(&error, error.remedy());
    let mut sources = SymbolSources::default();
    (sources.guest_root, sources.guest_kernel) =
        (args.guest_root.clone(), args.guest_kernel.clone());
    let report = match Report::read(&args.profiles, &sources) {
        Ok(report) => report,
        Err(error) => return Ok(refuse(error.into())),
    };
    if let Some(path) = &args.svg
        && let Err(error) =
            File::create(path).and_then(|file| report.write_flame_graph(BufWriter::new(file)))
    {
        let error = Error::cannot(format_args!("write {path:?}"), error);
        return Ok(refuse(error.try_this("a folder that you can write to")));
    }
    report.warnings().for_each(warn);
    let out = BufWriter::new(io::stdout().lock());
    let printed =
        if args.folded { report.write_folded(out) } else { report.write_table(args.top, out) };
    printed.map(|()| ExitCode::SUCCESS)
}
