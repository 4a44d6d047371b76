//! Finds a kernel for a user who named none.

use std::env;
use std::path::PathBuf;

use nix::sys::utsname::uname;

use super::kernel::Kernel;
use vmm_error::{Error, Result};

/// Where distributions keep the running kernel, and where `cargo xtask demo` leaves its own.
fn candidates() -> Vec<(PathBuf, &'static str)> {
    let release =
        uname().map(|system| system.release().to_string_lossy().into_owned()).unwrap_or_default();
    let hosts_own = [format!("/boot/vmlinuz-{release}"), format!("/lib/modules/{release}/vmlinuz")];
    let cache = env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty()).map(PathBuf::from);
    let demos = cache
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .map(|cache| cache.join("vmm-passthrough/vmlinux"));
    let hosts_own = hosts_own.into_iter().map(|path| (path.into(), "the host's own"));
    hosts_own.chain(demos.map(|path| (path, "the demo's"))).collect()
}

/// The first usable kernel, and whose it is.
pub fn find_kernel() -> Result<(Kernel, &'static str)> {
    let mut obstacles = Vec::new();
    // A path in a folder that is closed to this user may well exist, so its error is told too.
    let may_exist = |path: &PathBuf| path.try_exists().unwrap_or(true);
    for (path, whose) in candidates().into_iter().filter(|(path, _)| may_exist(path)) {
        match Kernel::open(&path) {
            Ok(kernel) => return Ok((kernel, whose)),
            Err(error) => obstacles.push(error),
        }
    }
    let causes: String = obstacles.iter().map(|error| format!("; {error}")).collect();
    let remedy = obstacles.first().and_then(Error::remedy).unwrap_or("--kernel FILE");
    Err(Error::new(format!(
        "found no usable kernel, neither the host's own nor the demo's{causes}"
    ))
    .try_this(format!("{remedy}; or `cargo xtask demo`, which builds a kernel")))
}
