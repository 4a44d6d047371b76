//! The packages' energy counters, through Linux's powercap.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use energy_shares::WrappingCounter;

use vmm_error::{Context, Error, Remedy, Result};

const POWERCAP: &str = "/sys/class/powercap";

struct Zone {
    package: usize,
    path: PathBuf,
    file: File,
    counter: WrappingCounter,
}

pub struct Rapl {
    zones: Vec<Zone>,
    /// The hardware's number of each package, by our index.
    pub packages: Vec<u64>,
}

pub fn read_number(path: impl AsRef<Path>) -> io::Result<u64> {
    fs::read_to_string(path)?.trim().parse().map_err(io::Error::other)
}

fn read_counter(file: &File, path: &Path) -> Result<u64> {
    let mut digits = [0; 32];
    let length = file.read_at(&mut digits, 0);
    let parse = |length| {
        String::from_utf8_lossy(&digits[..length]).trim().parse().map_err(io::Error::other)
    };
    length
        .and_then(parse)
        .cannot(format_args!("read the energy counter {path:?}"))
        .or_try("see dmesg")
}

impl Rapl {
    pub fn open() -> Result<Self> {
        Self::open_in(POWERCAP.as_ref())
    }

    fn open_in(powercap: &Path) -> Result<Self> {
        // A package of several dies has a zone for each. The zones of the MMIO interface repeat these.
        let package_of = |zone: PathBuf| {
            zone.file_name()?.to_str()?.strip_prefix("intel-rapl:")?;
            let name = fs::read_to_string(zone.join("name")).ok()?;
            Some((
                name.trim().strip_prefix("package-")?.split('-').next()?.parse::<u64>().ok()?,
                zone,
            ))
        };
        let entries = fs::read_dir(powercap).into_iter().flatten().flatten();
        let found: Vec<_> = entries.filter_map(|entry| package_of(entry.path())).collect();
        if found.is_empty() {
            return Err(Error::new(format!(
                "cannot measure energy: the host has no RAPL counters in {powercap:?}"
            ))
            .try_this(
                "sudo modprobe intel_rapl_msr, on AMD too; a host that is itself a VM has none",
            ));
        }

        let packages =
            Vec::from_iter(BTreeSet::from_iter(found.iter().map(|(package, _)| *package)));
        let open = |(package, zone): (u64, PathBuf)| {
            let path = zone.join("energy_uj");
            let file = File::open(&path);
            let is_denied =
                file.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
            let remedy = if is_denied {
                "run as root: energy is a side channel, so Linux hides it from others"
            } else {
                "see dmesg"
            };
            let file =
                file.cannot(format_args!("read the energy counter {path:?}")).or_try(remedy)?;
            let range = read_number(zone.join("max_energy_range_uj"))
                .cannot(format_args!("read the range of {path:?}"))?;
            let counter = WrappingCounter::new(read_counter(&file, &path)?, range);
            Ok(Zone {
                package: packages.partition_point(|&other| other < package),
                path,
                file,
                counter,
            })
        };
        Ok(Self { zones: found.into_iter().map(open).collect::<Result<_>>()?, packages })
    }

    /// Microjoules by package since the last time. `must_have_moved` says that a few milliseconds have
    /// passed, so that nothing would be no measurement.
    pub fn advance(&mut self, must_have_moved: bool) -> Result<Vec<u64>> {
        let mut microjoules = vec![0; self.packages.len()];
        for Zone { package, path, file, counter } in &mut self.zones {
            let fault =
                |what| Error::new(format!("cannot measure energy: the counter {path:?} {what}"));
            microjoules[*package] += match counter.advance(read_counter(file, path)?) {
                None => {
                    return Err(fault("has gone backwards")
                        .try_this("start again, if the host was suspended"));
                }
                Some(0) if must_have_moved => {
                    return Err(fault("stands still").try_this("a host that is not itself a VM"));
                }
                Some(more) => more,
            };
        }
        Ok(microjoules)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dies_add_up_and_a_counter_that_is_unreadable_or_stuck_is_an_error_and_never_zero() {
        let powercap = tempfile::tempdir().unwrap();
        let write = |zone: &str, file, text: &str| {
            fs::create_dir_all(powercap.path().join(zone)).unwrap();
            fs::write(powercap.path().join(zone).join(file), text).unwrap();
        };
        assert!(Rapl::open_in(powercap.path()).err().unwrap().to_string().contains("no RAPL"));
        for (zone, name) in [
            ("intel-rapl:0", "package-4-die-0"),
            ("intel-rapl:1", "package-4-die-1"),
            ("intel-rapl:0:0", "core"),
            ("intel-rapl:2", "psys"),
            ("intel-rapl-mmio:0", "package-4"),
        ] {
            for (file, text) in
                [("name", name), ("energy_uj", "990\n"), ("max_energy_range_uj", "1000\n")]
            {
                write(zone, file, text);
            }
        }
        let mut rapl = Rapl::open_in(powercap.path()).unwrap();
        write("intel-rapl:0", "energy_uj", "995\n");
        write("intel-rapl:1", "energy_uj", "20\n");
        assert_eq!((rapl.advance(true).unwrap(), &rapl.packages[..]), (vec![35], &[4][..]));
        assert!(rapl.advance(true).unwrap_err().to_string().contains("stands still"));
        write("intel-rapl:1", "energy_uj", "");
        assert!(rapl.advance(false).unwrap_err().to_string().contains("cannot read"));
    }
}
