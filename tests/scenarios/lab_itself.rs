//! The lab must fail when its host does, or the other scenarios would prove little.

use std::io::{self, Write};
use std::path::Path;
use std::process::Output;
use std::time::Duration;
use std::{fs, thread};

use lab::{Config, MAX_COPY_OUT_MIB, Machine, Vendor, build};

use crate::harness::Host::{Amd, Shim};

fn failure_of(command: &str, timeout: Duration) -> String {
    let mut machine =
        Machine::boot(&Config { vendor: Vendor::Amd, timeout, ..Config::default() }).unwrap();
    format!("{:#}", machine.output(command).unwrap_err())
}

#[test]
#[ignore = "needs the lab"]
fn streams_and_status_come_back_unchanged() {
    for host in [Amd, Shim] {
        let outcome = host.run(r"seq 5000; printf '\r\003\021'; echo oops >&2; exit 42");
        let expected: String = (1..=5000).map(|number| format!("{number}\n")).collect();
        assert_eq!(
            (&outcome.stdout, outcome.stderr.as_str(), outcome.status),
            (&(expected + "\r\x03\x11"), "oops\n", 42)
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn host_that_panics_warns_or_goes_away_fails_the_run_with_its_log() {
    for (command, cause) in [
        ("echo c > /proc/sysrq-trigger", "sysrq triggered crash"),
        ("echo '<4>WARNING: CPU: 0 PID: 1 at a.c:1' > /dev/kmsg", "WARNING: CPU: 0"),
        ("poweroff -f", "the emulator stopped"),
    ] {
        let failure = failure_of(command, Config::default().timeout);
        assert!(failure.contains(cause) && failure.contains("the host's log ends"), "{failure}");
    }
}

pub fn host_that_hangs_fails_the_run() {
    assert!(failure_of("halt -f", Config::default().timeout).contains("the lab's host hangs"));
    assert!(failure_of("sleep 1000", Duration::from_secs(2)).contains("still runs after 2 s"));
}

/// Takes a minute over each write, as a pager may.
struct SlowReader;

impl Write for SlowReader {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        thread::sleep(Duration::from_secs(61));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn time_in_which_the_lab_did_not_listen_is_no_hang() {
    let timeout = Duration::from_secs(90);
    let mut machine =
        Machine::boot(&Config { vendor: Vendor::Amd, timeout, ..Config::default() }).unwrap();
    let failure = machine.run("echo; sleep 1000", SlowReader, io::sink()).unwrap_err();
    assert!(failure.to_string().contains("still runs after 90 s"), "{failure}");
}

#[test]
#[ignore = "needs the lab"]
fn vector_registers_survive_context_switches_and_signals_on_the_host_and_in_a_guest() {
    let both = Shim.succeed("./keep_vectors && vmm -- ./keep_vectors");
    assert_eq!(both.figures("changed"), [0; 4]);
}

/// Runs `cargo xtask lab` in a folder.
fn lab_command(folder: &Path, arguments: &[&str]) -> Output {
    let mut cargo = build::cargo();
    cargo.current_dir(folder).args(["run", "--quiet", "--package", "xtask", "--manifest-path"]);
    cargo.arg(build::workspace().join("Cargo.toml")).args(["--", "lab"]).args(arguments);
    cargo.output().unwrap()
}

#[test]
#[ignore = "needs the lab"]
fn copy_out_brings_back_every_byte_of_files_and_folders() {
    let folder = tempfile::tempdir().unwrap();
    let bytes: Vec<u8> =
        (0..70_000u32).map(|index| (index ^ (index >> 8)).to_le_bytes()[0]).collect();
    fs::write(folder.path().join("in"), &bytes).unwrap();
    let long_name = "n".repeat(150);
    for vendor in [Vendor::Amd, Vendor::Intel] {
        let config = Config { vendor, copy: vec![folder.path().join("in")], ..Config::default() };
        let (mut machine, here) = (Machine::boot(&config).unwrap(), tempfile::tempdir().unwrap());
        let make = format!(
            r#"mv in "/tmp/-it's"; mkdir -p out/empty; cd out; echo a > {long_name}; ln {long_name} hard
               ln -s /init soft; mkfifo pipe"#
        );
        assert_eq!(machine.output(&make).unwrap().status, 0);
        for path in ["/tmp/-it's", "out/"] {
            machine.copy_out(path, here.path()).unwrap();
        }
        assert!(fs::read(here.path().join("-it's")).unwrap() == bytes);
        let out = here.path().join("out");
        assert_eq!([&long_name, "hard"].map(|name| fs::read(out.join(name)).unwrap()), [b"a\n"; 2]);
        assert_eq!(fs::read_link(out.join("soft")).unwrap(), Path::new("/init"));
        assert!(out.join("empty").is_dir() && !out.join("pipe").exists());
    }
}

pub fn copy_out_names_each_path_that_fails_and_brings_the_rest_even_after_a_failed_command() {
    for (status, expected) in [(7, 7), (0, 125)] {
        let here = tempfile::tempdir().unwrap();
        let command =
            format!("echo kept > log; truncate -s {}M large; exit {status}", MAX_COPY_OUT_MIB + 1);
        let paths = ["--copy-out=absent", "--copy-out=large", "--copy-out=log"];
        let run =
            lab_command(here.path(), &[&paths[..], &["--machine=amd", "--", &command]].concat());
        let said = String::from_utf8_lossy(&run.stderr);
        assert_eq!(run.status.code(), Some(expected), "{said}");
        assert!(said.contains("\"absent\": the lab has no such file"), "{said}");
        assert!(said.contains(&format!("\"large\": it holds more than {MAX_COPY_OUT_MIB} MiB")));
        assert_eq!(fs::read_to_string(here.path().join("log")).unwrap(), "kept\n");
        assert_eq!(fs::read_dir(&here).unwrap().count(), 1);
    }
}

#[test]
#[ignore = "needs the lab"]
fn copy_out_refuses_paths_that_could_not_arrive_before_it_boots() {
    let here = tempfile::tempdir().unwrap();
    for (second, cause) in [("..", "it has no last name"), ("b/log", "would arrive as \"log\" too")]
    {
        let run =
            lab_command(here.path(), &["--copy-out=a/log", "--copy-out", second, "--", "true"]);
        let said = String::from_utf8_lossy(&run.stderr);
        assert!(
            !run.status.success() && said.contains(cause) && !said.contains("Booting"),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn commands_of_every_length_arrive_whole() {
    for length in 1..=40 {
        let word = "x".repeat(length);
        assert_eq!(Shim.succeed(&format!("echo {word}")).stdout, word + "\n");
    }
}
