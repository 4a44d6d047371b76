//! Command lines that need no VM.

use std::process::Command;

/// The kernel is missing, so options that are accepted end with the status of a VM that cannot start.
fn run(options: &str) -> (i32, String) {
    let mut vmm = Command::new(env!("CARGO_BIN_EXE_vmm-passthrough"));
    let output = vmm.args(["--kernel", "/absent"]).args(options.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn usual_spellings_are_accepted() {
    for options in [
        "--pmu mode=Direct --pmu lbr=yes --pmu deny=cycles --pmu direct,deny=branches",
        "--seccomp on --console off --serial tty --cpus boot=2,max=4 --memory size=1G,shared=on",
    ] {
        assert_eq!(run(options).0, 125, "{options}");
    }
}

#[test]
fn what_cannot_work_is_refused_by_name_with_what_to_use() {
    for (options, words) in [
        ("--pmu direct --pmu deferred", "two values for mode="),
        ("--console tty", "use --serial"),
        ("--vsock cid=3,socket=s", "--vsock is not supported: use --net"),
        ("--firmware=fw", "--firmware is not supported: use --kernel"),
        ("--frobnicate", "'--frobnicate'"),
    ] {
        let (status, message) = run(options);
        assert!(status == 2 && message.contains(words) && !message.contains("'-- --"), "{message}");
    }
}

#[test]
fn trace_is_read_from_the_folder_that_perf_writes_with_kcore() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("with-kcore");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("data"), [b"\x02\x82".repeat(8), b"\x02\x23".into()].concat())
        .unwrap();
    let mut trace = Command::new(env!("CARGO_BIN_EXE_vmm-passthrough"));
    let counts = trace.args(["trace", "--counts"]).arg(folder).output().unwrap().stdout;
    assert!(String::from_utf8(counts).unwrap().contains("ALL=2"));
}
