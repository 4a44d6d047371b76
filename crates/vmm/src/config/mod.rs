//! What to run. The options of a process, the API and snapshots all come down to a [`VmConfig`].

mod forward;
mod in_place;
mod json;
mod options;
mod pmu;
mod values;
mod vm;

pub use self::forward::Forward;
pub use self::in_place::{InPlace, Measurement};
pub use self::json::{parse_json, parse_vm_config};
pub use self::options::{Command, Config, Disk, Fs, Hypervisor, Net, Restore, Seccomp};
pub use self::values::{LossyPath, MacAddress, Serial, folder_of_url};
pub use self::vm::{CommandConfig, CpusConfig, VmConfig};
