//! However a run ends, each result arrives or is named.

use crate::harness::Host::Amd;
use crate::harness::Outcome;

/// Runs commands in a new folder, in which `small` is a disk of this size.
fn with_small_disk(size: &str, commands: &str) -> Outcome {
    Amd.succeed(&format!(
        "cd $(mktemp -d); mkdir small; mount -t tmpfs -o size={size} none small; trap 'umount small' EXIT
         alias vm='vmm --memory size=128M'
         {commands}"
    ))
}

/// Sends signals to a VMM whose script has printed a line, and prints its status and its result.
fn signalled(options: &str, script: &str, signals: &str) -> Outcome {
    Amd.succeed(&format!(
        "cd $(mktemp -d); mkfifo ready; exec 3<> ready
         vmm --memory size=128M {options} --copy-out result -- sh -c '{script}' > ready & read -r _ <&3
         for signal in {signals}; do kill -$signal $!; done; wait $!; echo status=$?; ! test -e result || cat result"
    ))
}

#[test]
#[ignore = "needs the lab"]
fn each_result_that_does_not_fit_is_named_and_the_others_arrive() {
    let host = with_small_disk(
        "64k",
        "vm --copy-out small/big --copy-out absent --copy-out small/all --copy-out other -- sh -c \
             'mkdir small/all; seq 99999 | tee small/all/big > small/big; echo 1 > small/all/little; ln -s . small/all/link; echo 2 > other'
         echo status=$?; cat small/all/little other; find small -type f",
    );
    assert_eq!(host.stdout, "status=125\n1\n2\nsmall/all/little\n");
    for named in [
        "small/big\": No space",
        "absent\": No such",
        "all/big\": No space",
        "link\" stays",
        "try: make room",
    ] {
        assert!(host.stderr.contains(named), "{named}");
    }
}

pub fn output_that_does_not_fit_and_a_limit_on_file_size_cost_no_other_result() {
    let host = with_small_disk(
        "4k",
        "vm --copy-out one -- sh -c 'echo 1 > one; seq 9999' > small/log; echo status=$?
         (ulimit -f 8; vm --copy-out big --copy-out two -- sh -c 'seq 9999 > big; echo 2 > two'; echo status=$?)
         vm --serial file=small/console --copy-out three -- sh -c 'echo lost > /dev/console; sleep 1; echo 3 > three'; echo status=$?
         cat one two three",
    );
    assert_eq!(host.stdout, "status=125\nstatus=125\nstatus=125\n1\n2\n3\n");
    assert!(
        host.stderr.contains("command's output: No space") && host.stderr.contains("ulimit -f")
    );
}

#[test]
#[ignore = "needs the lab"]
fn termination_and_hangup_reach_the_command_and_the_programs_that_it_started() {
    let script = r#"(trap "sleep 1; echo saved=1 > result; exit" TERM HUP; echo; while :; do sleep 1; done) & wait"#;
    for (signals, status) in [("TERM", 143), ("HUP HUP", 129)] {
        let host = signalled("--stop-timeout 1min", script, signals);
        assert_eq!([host.figure("status"), host.figure("saved")], [status, 1]);
        assert!(host.stderr.contains("has 60 s to finish"));
    }
}

#[test]
#[ignore = "needs the lab"]
fn command_that_will_not_end_is_killed_and_what_it_wrote_arrives() {
    let host = signalled(
        "--stop-timeout 500ms",
        r#"trap "" TERM; echo saved=1 > result; echo; sleep 1000"#,
        "TERM",
    );
    assert_eq!([host.figure("status"), host.figure("saved")], [143, 1]);
    assert!(host.stderr.contains("the command is killed"));
}

#[test]
#[ignore = "needs the lab"]
fn results_of_a_guest_that_dies_are_named() {
    let host = Amd.run("cd $(mktemp -d); vmm --copy-out lost -- sh -c 'touch lost; reboot -f'");
    assert!(host.status == 125 && host.stderr.contains("lost\" was copied out"));
}

pub fn names_are_bytes_on_the_way_in_and_out_and_in_a_profile() {
    let host = Amd.succeed(
        r#"cd $(mktemp -d); odd=$(printf 'caf\351'); mkdir $odd; cd $odd; cp /lab/run/in_c $odd
           vmm --profile p$odd,period=500k --serial file=s$odd --copy $odd --copy-out o$odd -- \
               sh -c "./$odd 10000000; mkdir o$odd; echo whole > o$odd/$odd" &&
           cat o$odd/$odd && vmm-passthrough report --folded p$odd"#,
    );
    assert!(host.stdout.starts_with("whole\n") && host.stdout.contains(";main;b;a;"));
}

pub fn start_that_failed_does_not_block_the_next_and_a_profile_does() {
    let host = with_small_disk(
        "64k",
        "vm --profile small/p -- true; echo status=$?; mount -o remount,size=64m small
         vm --profile small/p --cmdline rdinit=/absent -- true; echo status=$?
         for _ in 1 2; do vm --profile small/p,period=500k -- /lab/run/in_c 5000000; echo status=$?; done",
    );
    assert_eq!(host.figures("status"), [125, 125, 0, 125]);
    assert!(host.stderr.contains("try: make room") && host.stderr.contains("holds one already"));
}

pub fn no_spelling_of_a_path_meets_the_seccomp_filter() {
    let host = Amd.succeed(
        r#"cd $(mktemp -d); export HOME=$PWD; mkdir -p a/b; ln -s a link; ln -s a/stats to-stats
           for folder in a/1/ ./a//2/. link/b/../3//; do
               vmm --profile $folder,delegation=full --stats to-stats --log-file link//log --serial file=./a/../console \
                   --copy-out link/b/../perf.data --copy-out link/. -- perf record -q -o a/perf.data perf --version > /dev/null || exit
               ls $folder | grep -c guest-0.perf.data
           done"#,
    );
    assert_eq!(host.stdout, "1\n1\n1\n");
}

/// The seed picks the room on the disk, and the step and the moment of a signal.
pub fn full_disk_or_a_signal_at_any_step_loses_no_result_in_silence() {
    const STEPS: [&str; 4] = [
        "usleep 300000",
        "read -r _ <&3",
        "read -r _ <&3; read -r _ <&3",
        "wait_for test -e small/first",
    ];
    for (seed, step) in (0..12).zip(STEPS.iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (room, delay) =
            (random.choice([8, 300, 900, 1500, 9000]).unwrap(), random.u32(..30_000));
        let signal = random.choice(["TERM", "HUP", "0"]).unwrap();
        let host = with_small_disk(
            &format!("{room}k"),
            &format!(
                "PATH=$PATH:/lab/run; mkfifo steps; exec 3<> steps; seq 99999 > expected
                 vm --copy expected --stats small/stats --copy-out small/first --copy-out small/big --copy-out small/folder -- sh -c \
                     'echo 1 > small/first; mkdir small/folder; cp expected small/big; cp expected small/folder/inner; echo; sleep 0.3; echo' > steps &
                 {step}; usleep {delay}; kill -{signal} $! 2> /dev/null; wait $!; echo status=$?
                 for file in big folder/inner; do ! test -e small/$file || cmp expected small/$file || exit; done
                 find small -type f -size +0"
            ),
        );
        let arrived =
            Vec::from_iter(host.stdout.lines().filter_map(|line| line.strip_prefix("small/")));
        let results = [
            ("first", "small/first"),
            ("big", "small/big"),
            ("folder/inner", "small/folder"),
            ("stats", "--stats"),
        ];
        assert!(
            arrived.iter().all(|file| results.iter().any(|result| result.0 == *file)),
            "seed {seed} left litter"
        );
        // A signal that comes while the files are being packed ends a run that has made nothing.
        let has_begun =
            !(step.starts_with("usleep") && host.stderr.is_empty() && host.figure("status") > 128);
        for (file, name) in results.iter().filter(|_| has_begun) {
            assert!(
                arrived.contains(file) || host.stderr.contains(name) && host.figure("status") != 0,
                "seed {seed} lost {file}"
            );
        }
    }
}
