//! The counts of one run as they are saved, and how two runs compare. docs/run.md describes the format.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use agent::protocol::Counts;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vmm::Measurement;
use vmm_error::{Context, Error, Remedy, Result, printable};
use vpmu_core::Mode;

const FORMAT_VERSION: u64 = 1;
/// A command line is no longer than a few megabytes, and it is all that grows.
const MAX_SIZE: u64 = 16 << 20;
const IN_SOFTWARE: &str = "counted in software, under translation: these are not hardware figures";

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    format_version: u64,
    command: Vec<String>,
    cpu: String,
    pmu: Pmu,
    counts: Counts,
}

#[derive(Debug, Serialize, Deserialize)]
struct Pmu {
    mode: String,
    provider: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
}

#[derive(Serialize)]
pub struct Comparison {
    counts: Counts,
    /// The ways in which the baseline is of another kind of run.
    pub differences: Vec<String>,
    max_increase: Option<f64>,
    pub regression: bool,
}

fn rows(counts: Counts) -> [(&'static str, u64); 2] {
    [("instructions", counts.instructions), ("branches", counts.branches)]
}

fn increase_in_percent(count: u64, baseline: u64) -> f64 {
    (i128::from(count) - i128::from(baseline)) as f64 * 100.0 / baseline.max(1) as f64
}

impl Pmu {
    /// The modes of one provider all count alike.
    fn kind(&self) -> &str {
        self.provider.as_deref().unwrap_or(&self.mode)
    }
}

impl Record {
    pub fn new(command: Vec<String>, measurement: &Measurement) -> Self {
        let provider = json!(measurement.provider).as_str().map(Into::into);
        let note = (measurement.mode == Mode::Software).then(|| IN_SOFTWARE.into());
        let pmu = Pmu { mode: measurement.mode.to_string(), provider, note };
        Self {
            format_version: FORMAT_VERSION,
            command,
            cpu: measurement.cpu.clone(),
            pmu,
            counts: measurement.counts,
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (action, mut text) = (format!("read the baseline {path:?}"), String::new());
        let read = File::open(path).and_then(|file| file.take(MAX_SIZE).read_to_string(&mut text));
        let parsed = read.cannot(&action).and_then(|_| {
            serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')).cannot(&action)
        });
        let value = parsed.or_try(SAVE_ONE)?;
        if let Some(version) =
            value["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION)
        {
            return Err(Error::new(format!("cannot {action}: its format is of version {version}"))
                .try_this("a later vmm-passthrough, or a new baseline"));
        }
        serde_json::from_value(value).cannot(&action).or_try(SAVE_ONE)
    }

    pub fn to_json(&self, comparison: Option<&Comparison>) -> String {
        let mut value = json!(self);
        if let Some(comparison) = comparison {
            value["baseline"] = json!(comparison);
        }
        format!("{value:#}\n")
    }

    pub fn to_table(&self, comparison: Option<&Comparison>) -> String {
        let more = if comparison.is_some() {
            format!("{:>18}{:>12}", "baseline", "change")
        } else {
            String::new()
        };
        let mut table = format!("{:<14}{:>18}{more}\n", "in user mode", "count");
        for (index, (name, count)) in rows(self.counts).into_iter().enumerate() {
            let baseline = comparison.map(|comparison| rows(comparison.counts)[index].1);
            let more = baseline.map(|baseline| {
                format!("{baseline:>18}{:>+11.3}%", increase_in_percent(count, baseline))
            });
            table += &format!("{name:<14}{count:>18}{}\n", more.unwrap_or_default());
        }
        table.extend(self.pmu.note.iter().map(|note| format!("({note})\n")));
        table
    }
}

const SAVE_ONE: &str = "a file, in UTF-8, that `vmm-passthrough stat --save FILE` wrote";

impl Comparison {
    pub fn new(record: &Record, baseline: Record, max_increase: Option<f64>) -> Self {
        let differences = [
            (baseline.cpu != record.cpu, "CPU", baseline.cpu.clone()),
            (baseline.pmu.kind() != record.pmu.kind(), "kind of PMU", baseline.pmu.kind().into()),
            (baseline.command != record.command, "command", baseline.command.join(" ")),
        ];
        let differences = differences.into_iter().filter(|(differs, ..)| *differs);
        let mut pairs = rows(record.counts).into_iter().zip(rows(baseline.counts));
        Self {
            counts: baseline.counts,
            differences: differences
                .map(|(_, what, value)| format!("another {what} ({})", printable(&value)))
                .collect(),
            max_increase,
            regression: max_increase.is_some_and(|limit| {
                pairs.any(|(now, then)| increase_in_percent(now.1, then.1) > limit)
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"format_version": 1, "command": ["./app"], "cpu": "Xeon",
        "pmu": {"mode": "direct", "provider": "shim"}, "counts": {"instructions": 1000, "branches": 200}}"#;

    fn read(text: &str) -> Result<Record> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Record::read(file.path())
    }

    fn compare(old: &str, new: &str) -> Comparison {
        Comparison::new(
            &read(&VERSION_1.replace(old, new)).unwrap(),
            read(VERSION_1).unwrap(),
            Some(1.0),
        )
    }

    #[test]
    fn only_a_count_that_grows_past_the_limit_is_a_regression() {
        for (old, new, regression) in [
            ("1000", "1010", false),
            ("1000", "1011", true),
            ("1000", "5", false),
            ("200", "203", true),
        ] {
            assert_eq!(compare(old, new).regression, regression, "{new}");
        }
    }

    #[test]
    fn baseline_of_another_kind_is_flagged() {
        assert_eq!(compare("Xeon", "EPYC").differences, ["another CPU (Xeon)"]);
        assert_eq!(compare("\"shim\"", "null").differences, ["another kind of PMU (shim)"]);
        assert_eq!(compare("./app", "./other").differences, ["another command (./app)"]);
        assert!(compare("direct", "deferred").differences.is_empty());
    }

    #[test]
    fn baseline_opens_as_editors_save_it_and_as_json_printed_it() {
        let record = read(&format!("\u{feff}{}\r\n\r\n", VERSION_1.replace('\n', "\r\n"))).unwrap();
        let printed = record.to_json(Some(&compare("1000", "1011")));
        assert_eq!(read(&printed).unwrap().counts, Counts { instructions: 1000, branches: 200 });
    }

    #[test]
    fn file_that_is_no_baseline_is_refused_with_the_cause() {
        let later = VERSION_1.replace(": 1,", ": 2,");
        for (text, cause) in
            [("", "EOF"), (r#"{"format_version": 1}"#, "missing field"), (&later, "version 2")]
        {
            let error = read(text).unwrap_err();
            assert!(error.to_string().contains(cause) && error.remedy().is_some(), "{error}");
        }
    }
}
