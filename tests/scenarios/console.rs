//! The interactive console, and the terminal that it borrows.

use crate::harness::Host::Amd;
use crate::harness::Outcome;

/// Boots to a shell on a terminal, takes the steps, and checks the terminal's settings.
#[track_caller]
fn at_the_prompt(steps: &str) -> Outcome {
    let session = Amd.succeed(&format!(
        "./make_initramfs && ./on_terminal 'expect=guest> ' {steps} -- vmm-passthrough --kernel vmlinux --initramfs shell.cpio --cmdline quiet"
    ));
    assert_eq!([session.figure("raw"), session.figure("restored")], [1, 1]);
    session
}

#[test]
#[ignore = "needs the lab"]
fn shell_answers_takes_ctrl_c_and_powers_off() {
    let steps = [
        // The program that prints is the one to interrupt, so the signal cannot fall before an exec.
        r#"$'send=awk "BEGIN { print 6*7; fflush(); while (1); }"\r' expect=42"#,
        r"$'send=\003' 'expect=guest> ' $'send=poweroff -f\r'",
    ];
    assert_eq!(at_the_prompt(&steps.join(" ")).figure("status"), 0);
}

pub fn terminal_is_restored_however_the_vm_ends() {
    for (steps, status) in [
        (r"$'send=\001x'", 0),
        (r"$'send=reboot -f\r'", 0),
        (r"$'send=echo c > /proc/sysrq-trigger\r' 'expect=sysrq triggered crash'", 125),
        ("signal=15", 143),
        ("signal=6", 134),
        ("signal=9", 137),
    ] {
        assert_eq!(at_the_prompt(steps).figure("status"), status, "{steps}");
    }
}

#[test]
#[ignore = "needs the lab"]
fn input_piped_in_during_boot_is_not_lost_and_the_console_can_be_a_file() {
    let piped = Amd.succeed(r"./make_initramfs && printf 'echo $((6*7))\npoweroff -f\n' | vmm --initramfs shell.cpio --cmdline quiet");
    assert!(piped.stdout.contains("42\r\n"));
    let logged = Amd.succeed("vmm --serial file=console.log --cmdline ignore_loglevel -- true && grep -c 'Linux version' console.log");
    assert_eq!(logged.stdout, "1\n");
}

#[test]
#[ignore = "needs the lab"]
fn socket_gives_each_new_client_the_recent_output_and_the_keyboard() {
    let host = Amd.succeed(
        r#"./make_initramfs; vmm --initramfs shell.cpio --cmdline quiet --serial socket=console.sock & vmm=$!
           ./wait_for test -S console.sock; stat -c %a console.sock
           echo 'echo $((6*7))' | ./connect console.sock > first & ./wait_for grep 42 first
           echo 'poweroff -f' | ./connect console.sock | grep -c 42; wait $vmm && wait && ! test -e console.sock"#,
    );
    assert_eq!(host.stdout, "600\n1\n");
}
