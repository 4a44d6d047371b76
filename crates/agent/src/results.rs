//! Sends the files of `--copy-out` to the VMM.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::link::Link;
use crate::protocol::{Item, Job, MAX_CHUNK, Reply, Request, kernel_symbols_cache};

/// A path for a message, which must fit a page.
fn shown(path: &Path) -> String {
    format!("{path:?}").chars().take(512).collect()
}

/// Sends all that it can, and reports the rest.
pub fn send_tree(link: &mut Link, root: usize, root_path: &Path) -> io::Result<()> {
    let mut pending = vec![(root_path.to_owned(), PathBuf::new())];
    while let Some((path, relative)) = pending.pop() {
        if let Err(error) = send_one(link, &path, Item { root, relative }, &mut pending) {
            link.call(&Request::NotCopied(&format!("{}: {error}", shown(&path))))?;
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
    if metadata.is_file() {
        return send_file(link, path, &Request::File(item, metadata.permissions().mode()));
    } else if !metadata.is_dir() {
        return Err(io::Error::other("it is neither a file nor a folder"));
    }
    let (children, relative) = (fs::read_dir(path)?, item.relative.clone());
    if link.call(&Request::Folder(item))? == Reply::Closed {
        return Ok(());
    }
    for child in children {
        let child = child?;
        if child.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
            pending.push((child.path(), relative.join(child.file_name())));
        } else {
            let path = shown(&child.path());
            link.call(&Request::Notice(&format!(
                "{path} stays behind, as it is a link, a socket, a pipe or a device"
            )))?;
        }
    }
    Ok(())
}

fn send_file(link: &mut Link, path: &Path, opening: &Request) -> io::Result<()> {
    let file = File::open(path)?;
    // The copy stops at the present length, in case a background job still appends to the file.
    let (mut file, mut chunk) = ((&file).take(file.metadata()?.len()), [0; MAX_CHUNK]);
    let mut reply = link.call(opening)?;
    while reply != Reply::Closed {
        reply = match file.read(&mut chunk)? {
            0 => return link.call(&Request::FileEnd).map(drop),
            len => link.call(&Request::FileData(&chunk[..len]))?,
        };
    }
    Ok(())
}

/// `perf record` leaves the kernel's symbols in its cache, and `perf report` looks for them there.
pub fn send_kernel_symbols(link: &mut Link, job: &Job) -> io::Result<()> {
    let variable = |wanted: &str| {
        job.environment.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone())
    };
    let kernels = kernel_symbols_cache(variable).and_then(|cache| fs::read_dir(cache).ok());
    let Some(kernel) = kernels.into_iter().flatten().next().transpose()? else { return Ok(()) };
    let build_id = kernel.file_name();
    let opening = Request::KernelSymbols(&build_id.to_string_lossy());
    send_file(link, &kernel.path().join("kallsyms"), &opening)
}
