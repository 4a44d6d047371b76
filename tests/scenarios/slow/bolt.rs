//! The how-to for BOLT. Its guests run in the lab, and its other steps on this machine.

use std::process::Command;
use std::{env, fs};

use lab::Machine;
use lab::build::{self, capture, workspace};

use crate::harness::Host::Sapphire;
use crate::harness::run_on;

#[test]
#[ignore = "needs the lab"]
fn branch_stacks_from_a_guest_let_bolt_straighten_a_program() {
    let manual = fs::read_to_string(workspace().join("docs/bolt.md")).unwrap();
    let blocks = manual.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    let [compile, record, rewrite, compare] = Vec::from_iter(blocks).try_into().unwrap();

    let folder = tempfile::tempdir().unwrap();
    fs::copy(workspace().join("tests/profiled/misled.c"), folder.path().join("app.c")).unwrap();
    let tools = [build::bolt().unwrap(), build::perf().unwrap().with_file_name("")];
    let path =
        env::join_paths(tools.into_iter().chain(env::split_paths(&env::var("PATH").unwrap())));
    let here = |commands| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", commands]).current_dir(&folder).env("PATH", path.as_ref().unwrap());
        println!(
            "{}",
            capture(shell.env("PERF_BUILDID_DIR", folder.path().join(".debug"))).unwrap()
        );
    };
    let boot_with = |files: &[&str]| {
        let mut config = Sapphire.config();
        config.copy.extend(files.iter().map(|file| folder.path().join(file)));
        Machine::boot(&config).unwrap()
    };

    here(compile);
    let mut machine = boot_with(&["app"]);
    assert_eq!(run_on(&mut machine, record).status, 0);
    machine.copy_out("perf.data", folder.path()).unwrap();
    here(rewrite);

    let both = run_on(&mut boot_with(&["app", "app.bolt"]), compare);
    let results = both.figures("rare_cases");
    assert!(results.len() == 2 && results[0] == results[1]);
    let counts = both.stderr.lines().filter_map(|line| line.split_once(",,")?.0.parse().ok());
    let [before, after]: [u64; 2] = Vec::from_iter(counts).try_into().unwrap();
    // A turn cannot do without its call, its return and its loop.
    assert!(before > 5_000_000 && after < 3_500_000, "{before} {after}");
}
