//! What the binary prints for shells and for man.

use std::process::Command;

fn print(args: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_vmm-passthrough")).args(args).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bash_completes_an_option() {
    let script = print(&["completions", "bash"])
        + r#"COMP_WORDS=(vmm-passthrough --pmu-p) COMP_CWORD=1
             $(complete -p vmm-passthrough | sed 's/.*-F \([^ ]*\).*/\1/') vmm-passthrough --pmu-p vmm-passthrough
             echo "${COMPREPLY[@]}""#;
    let completed = Command::new("bash").args(["-c", &script]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&completed.stdout), "--pmu-passthrough\n");
}

#[test]
fn manual_page_has_every_option_of_the_help() {
    let (help, page) = (print(&["--help"]), print(&["man"]).replace(r"\-", "-"));
    assert!(page.contains(".TH vmm-passthrough 1"));
    let options: Vec<_> = help.split_whitespace().filter(|word| word.starts_with("--")).collect();
    assert!(options.len() > 15);
    for option in options {
        assert!(
            page.contains(option.trim_end_matches(|letter: char| !letter.is_alphabetic())),
            "{option}"
        );
    }
}
