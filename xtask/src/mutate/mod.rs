//! `cargo xtask mutate`: takes each safeguard out of a copy of the shim, and expects the scenario
//! that guards it to fail. The shim itself has no switch for any of them.

mod safeguards;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use lab::build::{SHIM_OVERRIDE, Step, capture, cargo, workspace};

use self::safeguards::{MUTATIONS, Mutation, ON_BOTH_VENDORS, ONLY_ON_LINUX_7};

#[derive(clap::Args)]
pub struct Args {
    /// Take out only these safeguards
    safeguards: Vec<String>,
}

impl Mutation {
    fn apply(&self, shim: &Path) -> Result<()> {
        let path = shim.join("src").join(self.file);
        let source = fs::read_to_string(&path)?;
        ensure!(
            source.matches(self.original).count() == 1,
            "the mutation {} does not fit {}",
            self.safeguard,
            self.file
        );
        Ok(fs::write(path, source.replace(self.original, self.replacement))?)
    }

    /// The filter that picks its scenario, for each vendor whose shim has the safeguard.
    fn scenarios(&self) -> Vec<String> {
        let (_, function) = self.scenario.rsplit_once("::").unwrap_or_default();
        let (on_intel, on_zen) = (self.scenario.to_owned(), format!("zen_4::{function}"));
        match self.file.starts_with("svm/") {
            true => vec![on_zen],
            false if ON_BOTH_VENDORS.contains(&self.safeguard) => vec![on_intel, on_zen],
            false => vec![on_intel],
        }
    }

    /// The line of the scenario's failure that shows the symptom, unless it passed.
    fn symptom_shown(&self, scenario: &str) -> Result<Option<String>> {
        let copy = tempfile::tempdir()?;
        capture(
            Command::new("cp").arg("-r").arg(workspace().join("kernel-shim/.")).arg(copy.path()),
        )?;
        self.apply(copy.path())?;

        let step = Step::begin(format!("Without {}: {scenario}", self.safeguard));
        let mut test = cargo();
        test.args(["test", "--workspace", "--test", "scenarios", "--", "--ignored", scenario]);
        if self.file == ONLY_ON_LINUX_7 {
            test.env("LAB_LINUX_7", "1");
        }
        let output = test.env(SHIM_OVERRIDE, copy.path()).output()?;
        step.finish();
        if output.status.success() {
            return Ok(None);
        }
        let log = String::from_utf8_lossy(&output.stdout);
        let shows = |line: &str| self.symptom.split('|').any(|symptom| line.contains(symptom));
        let line = log
            .lines()
            .find(|line| !line.starts_with("test ") && !line.starts_with('$') && shows(line));
        let line = line.with_context(|| {
            format!(
                "it failed for another reason:\n{log}{}",
                String::from_utf8_lossy(&output.stderr)
            )
        })?;
        Ok(Some(line.trim().to_owned()))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let names: Vec<_> = MUTATIONS.iter().map(|mutation| mutation.safeguard).collect();
    if let Some(unknown) = args.safeguards.iter().find(|name| !names.contains(&name.as_str())) {
        bail!("no safeguard is called {unknown:?}\n  try: {}", names.join(", "));
    }
    let chosen = |mutation: &&Mutation| {
        args.safeguards.is_empty() || args.safeguards.iter().any(|name| name == mutation.safeguard)
    };
    let mut unnoticed = Vec::new();
    for mutation in MUTATIONS.iter().filter(chosen) {
        for scenario in mutation.scenarios() {
            match mutation.symptom_shown(&scenario)? {
                Some(line) => println!("caught  {}: {line}", mutation.safeguard),
                None => unnoticed.push(format!("{} ({scenario})", mutation.safeguard)),
            }
        }
    }
    ensure!(unnoticed.is_empty(), "no scenario failed without: {}", unnoticed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mutation_still_fits_the_shim() {
        for mutation in MUTATIONS {
            let source =
                fs::read_to_string(workspace().join("kernel-shim/src").join(mutation.file))
                    .unwrap();
            assert_eq!(source.matches(mutation.original).count(), 1, "{}", mutation.safeguard);
        }
    }
}
