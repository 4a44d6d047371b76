//! Sends the files of `--copy-out` to the VMM.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::link::Link;
use crate::protocol::{Item, MAX_CHUNK, Request};

/// Sends all that it can, and reports the rest.
pub fn send_tree(link: &mut Link, root: usize, root_path: &Path) -> io::Result<()> {
    let mut pending = vec![(root_path.to_owned(), PathBuf::new())];
    while let Some((path, relative)) = pending.pop() {
        if let Err(error) = send_one(link, &path, Item { root, relative }, &mut pending) {
            let shown: String = path.to_string_lossy().chars().take(512).collect();
            link.call(&Request::NotCopied(&format!("{shown:?}: {error}")))?;
        }
    }
    Ok(())
}

fn send_one(
    link: &mut Link,
    path: &Path,
    item: Item,
    pending: &mut Vec<(PathBuf, PathBuf)>,
) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    if metadata.is_dir() {
        for child in fs::read_dir(path)? {
            let child = child?;
            // Links, sockets and devices stay behind.
            if child.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
                pending.push((child.path(), item.relative.join(child.file_name())));
            }
        }
        return link.call(&Request::Folder(item)).map(drop);
    }
    if !metadata.is_file() {
        return Err(io::Error::other("it is neither a file nor a folder"));
    }

    // The copy stops at the present length, in case a background job still appends to the file.
    let mut file = File::open(path)?.take(metadata.len());
    link.call(&Request::File(item, metadata.permissions().mode()))?;
    let mut chunk = [0; MAX_CHUNK];
    loop {
        match file.read(&mut chunk)? {
            0 => return link.call(&Request::FileEnd).map(drop),
            len => link.call(&Request::FileData(&chunk[..len]))?,
        };
    }
}
