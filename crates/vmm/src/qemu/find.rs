//! Finds a QEMU that can load the plugin.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use guest_image::find_program;
use tcg_plugin::protocol::OLDEST_QEMU;
use vmm_error::{Context, Error, Result, printable};

use crate::boot::find_kernel::demos_file;

const PROGRAM: &str = "qemu-system-x86_64";
/// Names the only QEMU to try.
const VARIABLE: &str = "VMM_PASSTHROUGH_QEMU";

pub struct Qemu {
    pub path: PathBuf,
    pub version: String,
}

/// The version in what `--version` prints, and its first two numbers.
fn version_in(banner: &str) -> Option<(&str, (u32, u32))> {
    let version = banner.strip_prefix("QEMU emulator version ")?.split_whitespace().next()?;
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    Some((version, (numbers.next()??, numbers.next()??)))
}

impl Qemu {
    fn at(path: PathBuf) -> Result<Self> {
        let output = Command::new(&path).arg("--version").stdin(Stdio::null()).output();
        let banner = output.cannot(format_args!("run {path:?}"))?.stdout;
        match version_in(&String::from_utf8_lossy(&banner)) {
            Some((version, numbers)) if numbers >= OLDEST_QEMU => {
                Ok(Self { path, version: printable(version) })
            }
            Some((version, _)) => {
                Err(Error::new(format!("{path:?} is version {}", printable(version))))
            }
            None => Err(Error::new(format!("{path:?} does not give a version of QEMU"))),
        }
    }

    /// Takes the first that is new enough of the one on `PATH` and the one that `cargo xtask demo` leaves.
    pub fn find() -> Result<Self> {
        let candidates = match env::var_os(VARIABLE).filter(|named| !named.is_empty()) {
            Some(named) => vec![named.into()],
            None => (find_program(PROGRAM.as_ref()).into_iter())
                .chain(demos_file(PROGRAM).filter(|path| path.exists()))
                .collect(),
        };
        let mut causes = String::new();
        for path in candidates {
            match Self::at(path) {
                Ok(found) => return Ok(found),
                Err(error) => causes += &format!("; {error}"),
            }
        }
        let (major, minor) = OLDEST_QEMU;
        Err(Error::new(format!("found no {PROGRAM} of version {major}.{minor} or later{causes}")).try_this(format!(
            "install one (on Debian 13, `sudo apt install -t trixie-backports qemu-system-x86`), name one in {VARIABLE}, or run `cargo xtask demo`, which fetches one without root"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_compared_by_number_whatever_a_distribution_adds() {
        for (version, rest, is_new_enough) in [
            ("11.1.4", " (Debian 1:11.1.4+ds-1~bpo13+2)\nCopyright", true),
            ("11.10.0", "\n", true),
            ("12.0.0", "", true),
            ("11.0.2", "", false),
            ("9.2.0", " (qemu-9.2.0-1.fc42)", false),
        ] {
            let banner = format!("QEMU emulator version {version}{rest}");
            let (found, numbers) = version_in(&banner).unwrap();
            assert_eq!((found, numbers >= OLDEST_QEMU), (version, is_new_enough));
        }
        assert_eq!(version_in("true (GNU coreutils) 9.1"), None);
    }
}
