//! Gives recorded samples their names, and adds them up.

mod flame_graph;
mod guest_recording;
mod host_recording;
mod perf_data;
mod symbols;
mod table;
mod tally;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::perf_data::open as open_perf_data;
use self::tally::Vm;
use crate::Error;
use crate::format::Layer;

/// Where a guest's symbols are, beyond what its profile says.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SymbolSources {
    /// A folder with the guest's files, such as its disk mounted read-only.
    pub guest_root: Option<PathBuf>,
    /// Its kernel as an ELF file or a `System.map`, for a guest that had no agent.
    pub guest_kernel: Option<PathBuf>,
}

/// The profiles of one or more VMs. Its size follows their distinct stacks, not their samples.
pub struct Report {
    vms: Vec<Vm>,
}

impl Layer {
    const ALL: [Self; 4] = [Self::GuestUser, Self::GuestKernel, Self::HostKernel, Self::Vmm];

    fn name(self) -> &'static str {
        match self {
            Self::GuestUser => "guest user",
            Self::GuestKernel => "guest kernel",
            Self::HostKernel => "host kernel",
            Self::Vmm => "VMM",
        }
    }

    /// Flame graph tools take such a suffix as an annotation.
    fn suffix(self) -> &'static str {
        match self {
            Self::GuestUser => "",
            Self::GuestKernel => "_[g]",
            Self::HostKernel => "_[k]",
            Self::Vmm => "_[v]",
        }
    }
}

impl Report {
    /// Reads profiles' folders. One may be followed by `perf.data` files that were recorded in its
    /// guest, which then stand in for any in the folder.
    pub fn read(paths: &[impl AsRef<Path>], sources: &SymbolSources) -> Result<Self, Error> {
        let mut profiles = Vec::<(&Path, Vec<PathBuf>)>::new();
        for path in paths.iter().map(AsRef::as_ref) {
            match profiles.last_mut() {
                Some((_, recordings)) if path.is_file() => recordings.push(path.into()),
                _ => profiles.push((path, Vec::new())),
            }
        }
        let mut vms = Vec::new();
        for (folder, recordings) in &profiles {
            let namesakes =
                profiles.iter().filter(|(other, _)| other.file_name() == folder.file_name());
            let name =
                folder.file_name().filter(|_| namesakes.count() == 1).unwrap_or(folder.as_os_str());
            vms.push(host_recording::read(&name.to_string_lossy(), folder, recordings, sources)?);
        }
        Ok(Self { vms })
    }

    /// What is missing from the report or doubtful in it, a line each.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.vms
            .iter()
            .flat_map(|vm| vm.warnings.iter().map(|warning| format!("{}: {warning}", vm.name)))
    }

    /// Writes a line for each stack: the VM, the process and the frames, joined by semicolons, and
    /// then its cycles.
    pub fn write_folded(&self, mut out: impl Write) -> io::Result<()> {
        for vm in &self.vms {
            for stack in &vm.stacks {
                write!(out, "{};{}", vm.name, stack.process)?;
                for frame in &stack.frames {
                    write!(out, ";{}{}", frame.name, frame.layer.suffix())?;
                }
                writeln!(out, " {}", stack.cycles)?;
            }
        }
        out.flush()
    }
}
