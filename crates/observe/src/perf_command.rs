//! What a command asks of perf, if it is perf.

use std::ffi::OsString;
use std::path::Path;

pub fn is_perf_record(program: &Path, args: &[OsString]) -> bool {
    program.ends_with("perf") && args.first().is_some_and(|verb| verb == "record")
}

/// Whether it is a `perf record` with an option that needs the last branch records.
pub fn wants_branch_records(program: &Path, args: &[OsString]) -> bool {
    let options =
        Vec::from_iter(args.iter().map(|arg| arg.to_string_lossy()).take_while(|arg| arg != "--"));
    let asks = |option: &str| {
        let is_short = option.strip_prefix('-').is_some_and(|letters| {
            // Only these letters take no value, and so can come first in a group.
            letters.trim_start_matches(['a', 'g', 'q', 'd', 'T']).starts_with(['b', 'j'])
        });
        is_short || option.starts_with("--branch-") || option == "--call-graph=lbr"
    };
    is_perf_record(program, args)
        && (options.iter().any(|option| asks(option))
            || options.windows(2).any(|pair| pair == ["--call-graph", "lbr"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_ask_for_branches_is_seen() {
        let wants = |line: &str| {
            wants_branch_records(
                "/bin/perf".as_ref(),
                &Vec::from_iter(line.split(' ').map(Into::into)),
            )
        };
        for line in [
            "record -b x",
            "record -gb x",
            "record -j any,u x",
            "record --branch-any x",
            "record --call-graph lbr x",
        ] {
            assert!(wants(line), "{line}");
        }
        for line in ["record -ebranches x", "record -g -- ls -b", "stat -b x"] {
            assert!(!wants(line), "{line}");
        }
    }
}
