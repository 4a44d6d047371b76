//! Opens a kernel or an initramfs.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use vmm_error::{Context, Error, Remedy, Result};

/// Returns the size too. `role` is the name of the file's option, and `remedy` the next step if
/// the path is wrong.
pub fn open_regular_file(path: &Path, role: &str, remedy: &str) -> Result<(File, u64)> {
    let action = format!("read the {role} {path:?}");
    // The open must not block, in case the path is a pipe.
    let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        // Several distributions keep the files in /boot from all but root.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            let cause = match fs::metadata(path) {
                Ok(file) => {
                    format!(
                        "it has mode {:04o} and belongs to user {}",
                        file.mode() & 0o7777,
                        file.uid()
                    )
                }
                Err(_) => "a folder on the way to it is closed to you".into(),
            };
            return Err(Error::new(format!("cannot {action}: {error}; {cause}")).try_this(format!(
                "a copy of your own: `sudo install -m 600 -o $USER {path:?} {role}`, and --{role} {role}"
            )));
        }
        opened => opened.cannot(&action).or_try(remedy)?,
    };
    let metadata = file.metadata().cannot(&action)?;
    if !metadata.is_file() {
        return Err(
            Error::new(format!("cannot {action}: it is not a regular file")).try_this(remedy)
        );
    }
    Ok((file, metadata.len()))
}
