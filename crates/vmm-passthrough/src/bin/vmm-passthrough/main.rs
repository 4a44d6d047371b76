//! The `vmm-passthrough` command.

mod args;
mod values;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use vmm_passthrough::{Diagnosis, Ending};

use crate::args::{Args, Subcommand};

/// Unlike `eprintln!`, this does not panic when nobody reads.
fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn doctor(json: bool) -> ExitCode {
    let diagnosis = Diagnosis::of_this_host();
    let report = if json {
        serde_json::to_string_pretty(&diagnosis).map(|json| json + "\n")
    } else {
        Ok(diagnosis.to_string())
    };
    match report
        .map_err(io::Error::from)
        .and_then(|report| io::stdout().write_all(report.as_bytes()))
    {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            say(format_args!("error: cannot print the report: {error}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn main() -> ExitCode {
    vmm_passthrough::serve_as_guest_init();

    let args = Args::parse();
    if let Some(Subcommand::Doctor { json }) = args.subcommand {
        return doctor(json);
    }
    let notify = |notice: &str| say(format_args!("vmm-passthrough: {notice}"));
    match vmm_passthrough::run(&args.into_config(), notify) {
        Ok(ending) => {
            if ending == Ending::Rebooted {
                notify("the guest asked for a reboot, and was stopped");
            }
            ending.exit_status().into()
        }
        Err(error) => {
            say(format_args!("error: {error}"));
            error.remedy().inspect(|remedy| say(format_args!("  try: {remedy}")));
            error.exit_status().into()
        }
    }
}
