//! Finds the file that a mapping came from, and the file with its symbols, where perf would.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use object::Object;

use crate::format;

pub type Elf<'a> = object::File<'a>;

pub struct MappedFile {
    pub path: PathBuf,
    pub bytes: Mmap,
}

impl MappedFile {
    pub fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: the bytes are only parsed. Linkers replace a file, and do not write over it.
        let bytes = unsafe { Mmap::map(&format::open(&path).ok()?) }.ok()?;
        Some(Self { path, bytes })
    }

    pub fn elf(&self) -> Option<Elf<'_>> {
        Elf::parse(&*self.bytes).ok()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.elf()?.build_id().ok()?.filter(|id| !id.is_empty())
    }

    fn has_build_id(&self, expected: &[u8]) -> bool {
        // Older kernels pad it with zeroes.
        self.build_id().is_some_and(|id| expected.starts_with(id))
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Where `perf record` keeps a copy of each file that it has sampled.
pub fn perf_cache() -> Option<PathBuf> {
    let in_home = || Some(env::home_dir()?.join(".debug"));
    env::var_os("PERF_BUILDID_DIR").map(PathBuf::from).or_else(in_home)
}

fn by_build_id(folder: &Path, id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_at_checked(1)?;
    Some(folder.join(".build-id").join(hex(first)).join(hex(rest)))
}

/// A guest's path under its root, unless it could lead out of that.
fn under(root: &Path, path: &Path) -> Option<PathBuf> {
    let relative = path.strip_prefix("/").ok()?;
    relative
        .components()
        .all(|part| matches!(part, Component::Normal(_)))
        .then(|| root.join(relative))
}

/// Without a build ID to prove it, a file is taken only if `trusts_paths`.
pub fn find_binary(
    root: &Path,
    path: &Path,
    build_id: &[u8],
    trusts_paths: bool,
) -> Option<MappedFile> {
    let cached = perf_cache().and_then(|cache| by_build_id(&cache, build_id));
    let copies = cached.iter().flat_map(|folder| ["elf", "vdso"].map(|name| folder.join(name)));
    (under(root, path).into_iter().chain(copies).filter_map(MappedFile::open))
        .find(|file| if build_id.is_empty() { trusts_paths } else { file.has_build_id(build_id) })
}

/// Looks where GDB does, by build ID and by debug link, and in perf's cache.
pub fn find_debug_file(root: &Path, path: &Path, binary: &MappedFile) -> Option<MappedFile> {
    let (id, link) = (binary.build_id(), binary.elf()?.gnu_debuglink().ok().flatten());
    let systems = [root, "/".as_ref()].map(|root| root.join("usr/lib/debug"));
    let mut candidates = Vec::new();
    if let Some(id) = id {
        let installed = systems.iter().filter_map(|folder| by_build_id(folder, id));
        candidates.extend(installed.map(|path| path.with_extension("debug")));
        candidates
            .extend(perf_cache().and_then(|cache| Some(by_build_id(&cache, id)?.join("debug"))));
    }
    let own_name = path.file_name().unwrap_or_default();
    let name = link.map_or_else(
        || [own_name, ".debug".as_ref()].join(OsStr::new("")),
        |(name, _)| OsStr::from_bytes(name).into(),
    );
    // A link may not lead to a folder of the guest's choice.
    if let Some(name) = Path::new(&name).file_name() {
        let beside = path.with_file_name(name);
        let hidden = path.with_file_name(".debug").join(name);
        let places =
            [(root, &*beside), (root, &hidden), (&systems[0], &beside), (&systems[0], path)];
        candidates.extend(places.into_iter().filter_map(|(root, path)| under(root, path)));
    }
    let is_its_own = |file: &MappedFile| match id {
        Some(id) => file.has_build_id(id),
        None => link.is_some_and(|(_, checksum)| crc32fast::hash(&file.bytes) == checksum),
    };
    candidates
        .into_iter()
        .filter(|path| *path != binary.path)
        .filter_map(MappedFile::open)
        .find(is_its_own)
}
