//! Messages for the user, and the log.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use env_logger::{Builder, Target};
use log::LevelFilter;
use vmm_error::{Context, Remedy, Result};

/// Unlike `eprintln!`, this does not panic when nobody reads.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(warning: impl Display) {
    say(format_args!("warning: {warning}"));
}

pub fn fail(error: impl Display, remedy: Option<&str>) -> ExitCode {
    say(format_args!("error: {error}"));
    remedy.inspect(|remedy| say(format_args!("  try: {remedy}")));
    ExitCode::FAILURE
}

pub fn start_log(verbosity: u8, file: Option<&Path>) -> Result<()> {
    let level = match verbosity {
        0 => LevelFilter::Warn,
        1 => LevelFilter::Info,
        _ => LevelFilter::Debug,
    };
    let (mut logger, start) = (Builder::new(), Instant::now());
    // A guest can make virtio-queue complain at any rate, so other crates are not heard.
    logger.filter_module("vmm", level).format(move |line, record| {
        writeln!(
            line,
            "vmm-passthrough: {:.6}s: {}: {}",
            start.elapsed().as_secs_f64(),
            record.level(),
            record.args()
        )
    });
    if let Some(path) = file {
        let file = (File::options().append(true).create(true).open(path))
            .cannot(format_args!("open the log {path:?}"))
            .or_try("give --log-file a path in a folder that you can write to")?;
        logger.target(Target::Pipe(Box::new(file)));
    }
    logger.try_init().cannot("start the log")
}
