//! Runs scenarios on lab machines, booting as few as it can.

use std::sync::Mutex;

use lab::{Config, Machine, Output, Vendor, build};
use serde_json::Value;

/// A kind of host. Scenarios share hosts, so each must leave its own as it found it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Intel,
    IntelWithTwoCpus,
    StockIntel,
    Amd,
}

static IDLE: Mutex<Vec<(Host, Machine)>> = Mutex::new(Vec::new());

impl Host {
    pub fn config(self) -> Config {
        build::install_packages().unwrap();
        let mut config = Config { copy: build::guest_programs().unwrap(), ..Config::default() };
        match self {
            Self::Intel => {}
            Self::IntelWithTwoCpus => config.cpus = 2,
            Self::StockIntel => config.stock = true,
            Self::Amd => {
                config.vendor = Vendor::Amd;
                config.copy.push(build::cloud_kernel().unwrap());
            }
        }
        config
    }

    /// Runs a shell command, in which `vmm` is the VMM with the lab's kernel.
    #[track_caller]
    pub fn run(self, command: &str) -> Outcome {
        let idle = {
            let mut idle = IDLE.lock().unwrap();
            idle.iter().position(|(host, _)| *host == self).map(|index| idle.remove(index).1)
        };
        let mut machine = idle.unwrap_or_else(|| Machine::boot(&self.config()).unwrap());
        let prelude = "alias vmm='vmm-passthrough --kernel /lab/run/vmlinux'\n";
        let output = machine
            .output(&format!("{prelude}{command}"))
            .unwrap_or_else(|error| panic!("`{command}`: {error:#}"));
        IDLE.lock().unwrap().push((self, machine));
        // The test runner shows this only if the scenario fails.
        println!("$ {command}\n{}{}[status {}]", output.stdout, output.stderr, output.status);
        Outcome(output)
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn succeed(self, command: &str) -> Outcome {
        let outcome = self.run(command);
        assert_eq!(outcome.status, 0);
        outcome
    }

    /// Runs a command that must fail with one message, which has these words in its cause and in
    /// its next step.
    #[track_caller]
    pub fn refuse(self, command: &str, cause: &str, next_step: &str) -> Outcome {
        let outcome = self.run(command);
        assert_ne!(outcome.status, 0);
        let [error, remedy] = outcome.stderr.lines().collect::<Vec<_>>()[..] else {
            panic!("not one message of two lines")
        };
        assert!(error.starts_with("error: ") && error.contains(cause), "no {cause:?} in the cause");
        assert!(
            remedy.starts_with("  try: ") && remedy.contains(next_step),
            "no {next_step:?} in the next step"
        );
        outcome
    }
}

pub struct Outcome(Output);

impl std::ops::Deref for Outcome {
    type Target = Output;

    fn deref(&self) -> &Output {
        &self.0
    }
}

impl Outcome {
    /// Every value printed as `name=value`.
    pub fn figures(&self, name: &str) -> Vec<u64> {
        let values = self
            .stdout
            .split_whitespace()
            .filter_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        values.map(|value| value.parse().unwrap()).collect()
    }

    /// The one value printed as `name=value`.
    #[track_caller]
    pub fn figure(&self, name: &str) -> u64 {
        let [value] = self.figures(name)[..] else { panic!("not exactly one {name}=") };
        value
    }

    /// The JSON document that ends the output.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout[self.stdout.find('{').expect("no JSON")..]).unwrap()
    }
}
