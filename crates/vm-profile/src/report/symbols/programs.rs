//! The code in processes: the files that they map, and what they generate.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use foldhash::HashMap;
use guest_processes::Mapping;

use super::binary::Binary;
use super::files::{find_binary, find_debug_file};
use super::table::GeneratedCode;
use crate::format;

/// What an address lacks, if it has no name.
pub enum Missing {
    File,
    Symbol,
    JitMap,
}

/// A file, and an address that the linker gave in it.
pub type Place = (Rc<Binary>, u64);

/// The programs under one root.
pub struct Programs {
    root: PathBuf,
    /// Whether a file under it may be taken for the guest's without a build ID to prove it.
    trusts_paths: bool,
    binaries: HashMap<(PathBuf, Vec<u8>), Option<Rc<Binary>>>,
    /// By process.
    generated: HashMap<u32, GeneratedCode>,
}

impl Programs {
    pub fn new(root: &Path, trusts_paths: bool) -> Self {
        let (binaries, generated) = Default::default();
        Self { root: root.into(), trusts_paths, binaries, generated }
    }

    pub fn add_jit_symbols(&mut self, pid: u32, lines: &str) {
        self.generated.entry(pid).or_default().add_map(lines);
    }

    pub fn locate(&mut self, mapping: &Mapping, address: u64) -> Option<Place> {
        let Self { root, trusts_paths, binaries, .. } = self;
        let open = |(path, build_id): &(PathBuf, Vec<u8>)| {
            let file = find_binary(root, path, build_id, *trusts_paths)?;
            let debug_file = find_debug_file(root, path, &file);
            Binary::new(file, debug_file).map(Rc::new)
        };
        let key = (mapping.path.clone(), mapping.build_id.clone());
        let binary = binaries.entry(key).or_insert_with_key(open).clone()?;
        binary.address_of(mapping.offset_of(address)).map(|address| (binary, address))
    }

    pub fn function_at(
        &mut self,
        pid: u32,
        mapping: &Mapping,
        address: u64,
    ) -> Result<String, Missing> {
        if mapping.is_anonymous() {
            return self.generated_by(pid).name_at(address).map(Into::into).ok_or(Missing::JitMap);
        }
        let (binary, address) = self.locate(mapping, address).ok_or(Missing::File)?;
        binary.function_at(address).ok_or(Missing::Symbol)
    }

    /// If no agent sent the process's map, it may still be among the guest's files.
    fn generated_by(&mut self, pid: u32) -> &GeneratedCode {
        self.generated.entry(pid).or_insert_with(|| {
            let (mut code, mut text) = (GeneratedCode::default(), Vec::new());
            if self.trusts_paths
                && let Ok(mut file) = format::open(&self.root.join(format!("tmp/perf-{pid}.map")))
                && file.read_to_end(&mut text).is_ok()
            {
                code.add_map(&String::from_utf8_lossy(&text));
            }
            code
        })
    }
}
