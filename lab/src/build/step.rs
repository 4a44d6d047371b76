//! Runs build commands, showing progress on stderr and their output only if they fail.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use crate::console::last_lines;

const LINES_SHOWN_ON_FAILURE: usize = 40;

/// Gives each of the steps that run at once a line of its own.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A stretch of work with a title. A terminal gets a spinner or a bar, and a log gets plain lines.
pub struct Step {
    title: String,
    started: Instant,
    bar: ProgressBar,
}

impl Step {
    /// Announces the work.
    pub fn begin(title: impl Into<String>) -> Self {
        let title = title.into();
        let bar = BARS
            .add(ProgressBar::new_spinner())
            .with_message(title.clone())
            .with_style(style("{spinner} {msg} {elapsed}"));
        bar.enable_steady_tick(Duration::from_millis(200));
        if bar.is_hidden() {
            eprintln!("{title} ...");
        }
        Self { title, started: Instant::now(), bar }
    }

    /// Measures progress by the lines that commands print, of which about this many are expected.
    pub fn expecting_lines(self, lines: u64) -> Self {
        self.bar.set_length(lines);
        self.bar.set_style(
            style("{spinner} {msg} [{bar:30}] {percent}% {elapsed}").progress_chars("=> "),
        );
        self
    }

    /// Runs a command, and returns its stdout and stderr together.
    pub fn run(&self, mut command: Command) -> Result<String> {
        let (reader, writer) = io::pipe()?;
        let program = command.get_program().to_owned();
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut child = command.spawn().with_context(|| format!("cannot run {program:?}"))?;
        // It holds the pipe's writing end.
        drop(command);

        let mut reader = BufReader::new(reader);
        let mut log = Vec::new();
        while reader.read_until(b'\n', &mut log)? > 0 {
            self.count_line();
        }
        let status = child.wait()?;
        ensure!(
            status.success(),
            "{}: {program:?} failed ({status}):\n{}",
            self.title,
            last_lines(&log, LINES_SHOWN_ON_FAILURE)
        );
        Ok(String::from_utf8_lossy(&log).into_owned())
    }

    fn count_line(&self) {
        self.bar.inc(1);
        let (done, Some(expected)) = (self.bar.position(), self.bar.length()) else { return };
        if self.bar.is_hidden() && done < expected && done % expected.div_ceil(10) == 0 {
            eprintln!("  {}%", 100 * done / expected);
        }
    }

    /// Says how long the work took.
    pub fn finish(self) {
        self.bar.finish_and_clear();
        BARS.suspend(|| {
            eprintln!("{}: done in {} s", self.title, self.started.elapsed().as_secs())
        });
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants")
}

/// Runs a quick command and returns its stdout.
pub fn capture(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program:?}"))?;
    ensure!(
        output.status.success(),
        "{program:?} failed ({}):\n{}",
        output.status,
        last_lines(&output.stderr, LINES_SHOWN_ON_FAILURE)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
