//! Build products, kept outside the checkout and named by a hash of what they were made from.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// `$XDG_CACHE_HOME/vmm-passthrough`, where the VMM also looks for the demo's kernel.
pub fn cache_folder() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .filter(|base| !base.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no folder for the lab's cache: set XDG_CACHE_HOME")?;
    let folder = path::absolute(base.join("vmm-passthrough"))?;
    // Linux's Makefiles, PATH and the linker's options would each split the path.
    let is_separator = |c: char| c.is_whitespace() || ":,'\"$#".contains(c);
    ensure!(
        folder.to_str().is_some_and(|path| !path.contains(is_separator)),
        "the lab cannot build in {folder:?}\n  try: set XDG_CACHE_HOME to a path without spaces or punctuation"
    );
    fs::create_dir_all(&folder).with_context(|| {
        format!("cannot create {folder:?}: set XDG_CACHE_HOME to another folder")
    })?;
    Ok(folder)
}

/// Keeps other threads and processes from taking the lock of this name until the result is dropped.
pub fn lock(name: &str) -> Result<File> {
    let folder = cache_folder()?.join("locks");
    fs::create_dir_all(&folder)?;
    let mut file = File::options().read(true).append(true).create(true).open(folder.join(name))?;
    let own_id = process::id().to_string();
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        // This process's own threads show their progress already.
        let holder = io::read_to_string(&file)?;
        if !holder.is_empty() && holder != own_id {
            eprintln!("Waiting for process {holder}, which is making the lab's {name}");
        }
        file.lock()?;
    }
    file.set_len(0)?;
    file.write_all(own_id.as_bytes())?;
    Ok(file)
}

/// The inputs of a product.
#[derive(Clone, Default)]
pub struct Key(Sha256);

impl Key {
    pub fn text(mut self, text: impl AsRef<[u8]>) -> Self {
        self.0.update(text.as_ref().len().to_le_bytes());
        self.0.update(text);
        self
    }

    /// Adds a file's contents, or the names and contents of all in a folder.
    pub fn files(self, path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(self.text(fs::read(path).with_context(|| format!("cannot read {path:?}"))?));
        }
        children(path)?.iter().try_fold(self, |key, child| {
            key.text(child.file_name().unwrap_or_default().as_encoded_bytes()).files(child)
        })
    }

    pub fn digest(&self) -> String {
        self.0.clone().finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// What a folder holds, in order.
pub fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Where a product is, or will be.
pub fn product_folder(name: &str, key: &Key) -> Result<PathBuf> {
    Ok(cache_folder()?.join(format!("{name}-{}", key.digest())))
}

/// The folder of a product, which `make` fills if the cache lacks it. The folder appears whole or
/// not at all, so an interrupted build leaves nothing that passes for a product.
pub fn product(name: &str, key: &Key, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = product_folder(name, key)?;
    if !folder.exists() {
        let _lock = lock(name)?;
        if !folder.exists() {
            fill_atomically(&folder, make)?;
        }
    }
    Ok(folder)
}

/// Makes `folder` by filling another and renaming it. The caller holds a lock.
pub fn fill_atomically(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let partial = folder.with_extension("partial");
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir_all(&partial)?;
    fill(&partial)?;
    Ok(fs::rename(partial, folder)?)
}

/// Gives a file a name in the cache that stays the same from version to version.
pub fn link(name: &str, target: &Path) -> Result<()> {
    let (link, _lock) = (cache_folder()?.join(name), lock(name)?);
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    Ok(std::os::unix::fs::symlink(target, link)?)
}
