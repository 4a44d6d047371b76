//! Where settled slots go: the log, and the totals.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use energy_shares::Slot;
use serde::Serialize;

use super::names::Consumer;
use crate::config::Energy;
use vmm_error::{Context, Remedy, Result, printable};

const FORMAT_VERSION: u32 = 1;
/// Past this, the totals of the lesser half are merged. The log keeps every process apart.
const MAX_CONSUMERS: usize = 2000;
const SUMMARY_ROWS: usize = 15;

/// One consumer's energy.
#[derive(Serialize)]
pub struct Row {
    /// `process`, `address_space`, `others`, `host`, `idle` or `unknown`.
    pub kind: &'static str,
    pub process: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    pub joules: f64,
    /// This figure is exact, so that sums of it are too.
    pub microjoules: u64,
}

#[derive(Serialize)]
struct Line<'a> {
    format_version: u32,
    vm: &'a str,
    /// The slot's end, in seconds since 1970.
    time: f64,
    seconds: f64,
    #[serde(flatten)]
    row: Row,
    measured_microjoules: u64,
}

pub fn joules(microjoules: u64) -> f64 {
    microjoules as f64 / 1e6
}

/// The guest's consumers come first, from the largest, and then the rest.
fn rows(slot: &Slot<Consumer>, others: u64) -> Vec<Row> {
    let row = |kind, process, pid, microjoules| Row {
        kind,
        process,
        pid,
        joules: joules(microjoules),
        microjoules,
    };
    let of_consumer = |(consumer, &microjoules): (&Consumer, _)| {
        let kind = if consumer.pid().is_some() { "process" } else { "address_space" };
        row(kind, consumer.name(), consumer.pid(), microjoules)
    };
    let mut rows: Vec<_> = slot.consumers.iter().map(of_consumer).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.microjoules));
    let rest =
        [("others", others), ("host", slot.host), ("idle", slot.idle), ("unknown", slot.unknown)];
    rows.extend(rest.map(|(kind, microjoules)| row(kind, format!("[{kind}]"), None, microjoules)));
    rows.retain(|row| row.microjoules > 0);
    rows
}

pub struct Ledger {
    pub vm: String,
    log: Option<File>,
    ticks_per_second: f64,
    interval: Duration,
    began: SystemTime,
    unlogged: Slot<Consumer>,
    pub totals: Slot<Consumer>,
    others: u64,
    /// The guest's power in the last slot of the log.
    pub watts: f64,
}

impl Ledger {
    /// `start` is the TSC now.
    pub fn open(energy: &Energy, start: u64, tsc_khz: u32) -> Result<Self> {
        let open = |path| {
            (File::options().create(true).append(true).open(path))
                .cannot(format_args!("open the energy log {path:?}"))
                .or_try("out= with a path in a folder that you can write to")
        };
        Ok(Self {
            vm: energy.vm.clone().unwrap_or_else(|| format!("vm-{}", std::process::id())),
            log: energy.out.as_ref().map(open).transpose()?,
            ticks_per_second: f64::from(tsc_khz) * 1e3,
            interval: energy.interval,
            began: SystemTime::now(),
            unlogged: Slot::empty(start),
            totals: Slot::empty(start),
            others: 0,
            watts: 0.0,
        })
    }

    fn seconds_of(&self, slot: &Slot<Consumer>) -> f64 {
        (slot.end - slot.start) as f64 / self.ticks_per_second
    }

    pub fn seconds(&self) -> f64 {
        self.seconds_of(&self.totals)
    }

    pub fn guests_microjoules(&self) -> u64 {
        self.totals.consumers.values().sum::<u64>() + self.others
    }

    pub fn rows(&self) -> Vec<Row> {
        rows(&self.totals, self.others)
    }

    pub fn add(&mut self, slot: Slot<Consumer>) -> Result<()> {
        let is_due = self.seconds_of(&self.unlogged) + 1.5 * self.seconds_of(&slot)
            >= self.interval.as_secs_f64();
        self.totals.absorb(slot.clone());
        self.unlogged.absorb(slot);
        if self.totals.consumers.len() > MAX_CONSUMERS {
            let mut all = Vec::from_iter(std::mem::take(&mut self.totals.consumers));
            all.sort_by_key(|(_, microjoules)| std::cmp::Reverse(*microjoules));
            self.others +=
                all.drain(MAX_CONSUMERS / 2..).map(|(_, microjoules)| microjoules).sum::<u64>();
            self.totals.consumers = BTreeMap::from_iter(all);
        }
        if is_due { self.write_log() } else { Ok(()) }
    }

    /// Ends the log's slot.
    pub fn write_log(&mut self) -> Result<()> {
        let next = Slot::empty(self.unlogged.end);
        let slot = std::mem::replace(&mut self.unlogged, next);
        let seconds = self.seconds_of(&slot);
        if seconds > 0.0 {
            self.watts = joules(slot.consumers.values().sum()) / seconds;
        }
        let began = self.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let time = began.as_secs_f64() + self.seconds();
        let Some(log) = &mut self.log else { return Ok(()) };
        let mut write = || -> io::Result<()> {
            let mut lines = Vec::new();
            for row in rows(&slot, 0) {
                let measured_microjoules = slot.measured;
                let line = Line {
                    format_version: FORMAT_VERSION,
                    vm: &self.vm,
                    time,
                    seconds,
                    row,
                    measured_microjoules,
                };
                serde_json::to_writer(&mut lines, &line)?;
                lines.push(b'\n');
            }
            // The lines go out in one write, so that several VMMs can share a log.
            log.write_all(&lines)
        };
        write().cannot("write the energy log").or_try("make room for it")
    }

    pub fn summary(&self) -> Vec<String> {
        let (mut rows, seconds) = (self.rows(), self.seconds());
        let guests =
            rows.iter().take_while(|row| !matches!(row.kind, "host" | "idle" | "unknown")).count();
        let omitted: Vec<_> =
            rows.drain(guests.min(SUMMARY_ROWS)..guests).map(|row| row.microjoules).collect();
        let line = |microjoules, label: &str| {
            format!("{:>12.3} {:>9.2}  {label}", joules(microjoules), joules(microjoules) / seconds)
        };
        let of_row = |row: &Row| match row.pid {
            Some(pid) => line(row.microjoules, &format!("{} ({pid})", printable(&row.process))),
            None => line(row.microjoules, &row.process),
        };
        let mut lines = vec![format!("{:>12} {:>9}  over {seconds:.2} s", "joules", "watts")];
        lines.extend(rows.iter().map(of_row));
        if !omitted.is_empty() {
            lines.insert(1 + SUMMARY_ROWS, line(omitted.iter().sum(), "[the guest's others]"));
        }
        lines.push(line(self.totals.measured, "[measured]"));
        lines
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    /// Ten seconds in slots of a tenth, each with thirty new processes.
    fn run(interval: u64) -> (Ledger, Vec<Value>) {
        let log = tempfile::NamedTempFile::new().unwrap();
        let energy = Energy {
            out: Some(log.path().into()),
            interval: Duration::from_secs(interval),
            ..Energy::default()
        };
        let mut ledger = Ledger::open(&energy, 0, 1).unwrap();
        for tenth in 0..100 {
            let mut slot = Slot::empty(100 * (tenth + 1));
            let process = |index| Consumer::Process {
                serial: 30 * tenth + index,
                pid: 1,
                name: "\x1b\"\n".into(),
            };
            slot.consumers = (0..30).map(|index| (process(index), 1 + index)).collect();
            (slot.start, slot.idle, slot.host, slot.measured) = (100 * tenth, 1000, 35, 1500);
            ledger.add(slot).unwrap();
        }
        let lines = std::fs::read_to_string(log).unwrap();
        (ledger, lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    #[test]
    fn log_and_totals_add_up_at_any_interval_and_with_churn() {
        for interval in [1, 5] {
            let (ledger, lines) = run(interval);
            let idle: Vec<_> = lines.iter().filter(|line| line["kind"] == "idle").collect();
            assert_eq!(
                (idle.len() as u64, idle[0]["seconds"].as_f64()),
                (10 / interval, Some(interval as f64))
            );
            assert_eq!(
                lines.iter().map(|line| line["microjoules"].as_u64().unwrap()).sum::<u64>(),
                150_000
            );
            assert!(ledger.rows().len() < MAX_CONSUMERS + 4);
            assert_eq!(ledger.rows().iter().map(|row| row.microjoules).sum::<u64>(), 150_000);
        }
    }

    #[test]
    fn version_1_has_these_fields_and_a_guests_name_stays_text() {
        let (ledger, lines) = run(1);
        let fields = Vec::from_iter(lines[0].as_object().unwrap().keys().cloned()).join(" ");
        assert_eq!(
            fields,
            "format_version joules kind measured_microjoules microjoules pid process seconds time vm"
        );
        assert_eq!(lines[0]["process"], "\x1b\"\n");
        assert!(!ledger.summary().concat().contains(char::is_control));
    }
}
