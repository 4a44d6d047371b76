//! Finds a kernel for a user who named none.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::{env, fs};

use nix::sys::utsname::uname;
use vmm_error::{Error, Remedy, Result};

use super::kernel::Kernel;
use super::modules::SYSTEM_FOLDER;
use crate::config::VmConfig;

const HOW_TO_GET_ONE: &str = "or unpack a distribution's kernel with its modules, as by `apt-get download linux-image-RELEASE` and `dpkg -x`, and give its boot/vmlinuz-RELEASE to --kernel; or `cargo xtask demo`, which fetches a kernel";

/// Where distributions keep a kernel.
fn paths_of(release: &str) -> [PathBuf; 2] {
    [format!("/boot/vmlinuz-{release}").into(), format!("{SYSTEM_FOLDER}/{release}/vmlinuz").into()]
}

/// Where `cargo xtask demo` leaves a file for the VMM.
pub fn demos_file(name: &str) -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty()).map(PathBuf::from);
    Some(
        cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("vmm-passthrough").join(name),
    )
}

/// The running kernel, the one that `cargo xtask demo` leaves, and the others from the newest down.
fn candidates() -> Vec<(PathBuf, &'static str)> {
    let running =
        uname().map(|system| system.release().to_string_lossy().into_owned()).unwrap_or_default();
    let installed = fs::read_dir(SYSTEM_FOLDER).into_iter().flatten().flatten();
    let mut others: Vec<_> = installed
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|release| *release != running)
        .collect();
    others.sort_by_cached_key(|release| {
        let numbers = release.split(|letter: char| !letter.is_ascii_digit());
        Reverse(numbers.filter_map(|number| number.parse().ok()).collect::<Vec<u64>>())
    });
    (paths_of(&running).into_iter().map(|path| (path, "the host's own")))
        .chain(demos_file("vmlinux").map(|path| (path, "the demo's")))
        .chain(
            others.iter().flat_map(|release| paths_of(release)).map(|path| (path, "an installed")),
        )
        .collect()
}

/// The VM's kernel, and a notice for the user if it is not one that they named.
pub fn kernel_for(config: &VmConfig) -> Result<(Kernel, Option<String>)> {
    if let Some(path) = &config.payload.kernel {
        return Ok((Kernel::open(&path.0).in_field("payload.kernel")?, None));
    }
    let mut obstacles = Vec::new();
    // A path in a folder that is closed to this user may well exist, so its error is told too.
    let may_exist = |path: &PathBuf| path.try_exists().unwrap_or(true);
    for (path, whose) in candidates().into_iter().filter(|(path, _)| may_exist(path)) {
        match Kernel::open(&path) {
            Ok(kernel) => {
                return Ok((kernel, Some(format!("using {whose} kernel, {}", path.display()))));
            }
            Err(error) => obstacles.push(error),
        }
    }
    let causes: String = obstacles.iter().map(|error| format!("; {error}")).collect();
    let remedy = obstacles.first().and_then(Error::remedy).unwrap_or("--kernel FILE");
    Err(Error::new(format!(
        "found no usable kernel, neither the host's own nor the demo's{causes}"
    ))
    .try_this(format!("{remedy}; {HOW_TO_GET_ONE}")))
}
