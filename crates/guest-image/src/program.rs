//! What a program needs in order to start.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use object::elf::{DT_NEEDED, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{LittleEndian, ReadCache};

use crate::Error;

/// The part of a script that Linux searches for its interpreter.
const SHEBANG_LIMIT: u64 = 256;

/// Finding a program's libraries runs its loader on the host, and a program may name any file as
/// its loader. So only the system's are run.
const TRUSTED_LOADER_FOLDERS: [&str; 5] =
    ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/nix/store"];

/// Without it the loader misses libraries outside its built-in folders.
const LOADER_CACHE: &str = "/etc/ld.so.cache";

#[derive(Default)]
pub(crate) struct Needs {
    /// Files that need nothing further.
    pub files: Vec<PathBuf>,
    /// Interpreters, with needs of their own.
    pub programs: Vec<PathBuf>,
}

/// Finds a program as a shell does: on `PATH`, unless its name has a slash.
pub fn find_program(name: &OsStr) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    if name.as_bytes().contains(&b'/') {
        return Some(name.into()).filter(is_program);
    }
    let search_path = env::var_os("PATH").unwrap_or_else(|| OsString::from("/usr/bin:/bin"));
    env::split_paths(&search_path).map(|folder| folder.join(name)).find(is_program)
}

pub(crate) fn inspect(program: &Path) -> Result<Needs, Error> {
    let mut file = File::open(program).map_err(Error::reading(program))?;
    let mut start = Vec::new();
    file.by_ref().take(SHEBANG_LIMIT).read_to_end(&mut start).map_err(Error::reading(program))?;
    if let Some(line) = start.strip_prefix(b"#!") {
        return Ok(Needs { programs: script_interpreters(line), ..Needs::default() });
    }
    file.rewind().map_err(Error::reading(program))?;
    let loader = elf_loader(file).map_err(|_| {
        Error::unsupported(program, "it is neither a 64-bit ELF program nor a #! script")
    })?;
    let files = loader.map(|loader| libraries(program, loader)).transpose()?;
    Ok(Needs { files: files.unwrap_or_default(), ..Needs::default() })
}

/// The libraries of a shared object, which names no loader of its own.
pub(crate) fn needs_of_plug_in(path: &Path) -> Option<Vec<PathBuf>> {
    let data = &ReadCache::new(File::open(path).ok()?);
    let segments =
        FileHeader64::<LittleEndian>::parse(data).ok()?.program_headers(LittleEndian, data).ok()?;
    let dynamic =
        segments.iter().find_map(|segment| segment.dynamic(LittleEndian, data).ok()?)?;
    let is_plug_in = dynamic.iter().any(|entry| entry.d_tag(LittleEndian) == DT_NEEDED)
        && segments.iter().all(|segment| segment.p_type(LittleEndian) != PT_INTERP);
    let loader_of = |program| elf_loader(File::open(program).ok()?).ok()?;
    let loader =
        ["/bin/sh", "/proc/self/exe"].into_iter().filter(|_| is_plug_in).find_map(loader_of)?;
    libraries(path, loader).ok()
}

fn script_interpreters(after_shebang: &[u8]) -> Vec<PathBuf> {
    let line = after_shebang.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut programs: Vec<PathBuf> =
        words.next().map(OsStr::from_bytes).map(Into::into).into_iter().collect();
    if programs.first().is_some_and(|interpreter| interpreter.ends_with("env")) {
        let name = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
        programs.extend(name.map(OsStr::from_bytes).and_then(find_program));
    }
    programs
}

fn elf_loader(file: File) -> object::Result<Option<PathBuf>> {
    let data = &ReadCache::new(file);
    for segment in FileHeader64::<LittleEndian>::parse(data)?.program_headers(LittleEndian, data)? {
        if let Some(path) = segment.interpreter(LittleEndian, data)? {
            return Ok(Some(OsStr::from_bytes(path).into()));
        }
    }
    Ok(None)
}

/// Asks the loader, which alone knows its search rules. It maps the program but runs none of it.
fn libraries(program: &Path, loader: PathBuf) -> Result<Vec<PathBuf>, Error> {
    let real_loader = fs::canonicalize(&loader).map_err(Error::reading(&loader))?;
    // musl's loader is its C library.
    let named_as_loader = real_loader
        .file_name()
        .is_some_and(|name| name.as_bytes().starts_with(b"ld-") || name == "libc.so");
    if !named_as_loader
        || !TRUSTED_LOADER_FOLDERS.iter().any(|folder| real_loader.starts_with(folder))
    {
        return Err(Error::unsupported(
            program,
            format!("its loader {loader:?} is not one of the system's"),
        ));
    }
    let listing = Command::new(&real_loader)
        .arg("--list")
        .arg(path::absolute(program).map_err(Error::reading(program))?)
        .stdin(Stdio::null())
        .output()
        .map_err(Error::reading(&loader))?;
    if !listing.status.success() {
        let complaint = String::from_utf8_lossy(&listing.stderr);
        return Err(Error::unsupported(program, format!("its loader says {:?}", complaint.trim())));
    }
    let mut files: Vec<_> =
        listing.stdout.split(|&byte| byte == b'\n').filter_map(listed_library).collect();
    files.push(loader);
    files.extend(Some(PathBuf::from(LOADER_CACHE)).filter(|cache| cache.exists()));
    Ok(files)
}

/// The path in a line such as `libc.so.6 => /lib/libc.so.6 (0x7f00)` or `/opt/a.so (0x7f00)`.
fn listed_library(line: &[u8]) -> Option<PathBuf> {
    let end = line.windows(4).rposition(|bytes| bytes == b" (0x")?;
    let start = line.windows(4).position(|bytes| bytes == b" => ").map_or(0, |arrow| arrow + 4);
    let path = line.get(start..end)?.trim_ascii_start();
    // The vDSO is listed too, by a bare name.
    path.contains(&b'/').then(|| OsStr::from_bytes(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loader_listing_gives_paths_with_spaces_and_skips_the_vdso() {
        assert_eq!(
            listed_library(b"\tliba.so => /my libs/liba.so (0x7f)"),
            Some("/my libs/liba.so".into())
        );
        assert_eq!(listed_library(b"\t/lib64/ld.so (0x7f)"), Some("/lib64/ld.so".into()));
        assert_eq!(listed_library(b"\tlinux-vdso.so.1 (0x7f)"), None);
    }

    #[test]
    fn env_scripts_need_the_program_that_env_runs() {
        let expected = ["/usr/bin/env".into(), find_program("sh".as_ref()).unwrap()];
        assert_eq!(script_interpreters(b" /usr/bin/env -S A=b sh -e\r\necho"), expected);
    }
}
