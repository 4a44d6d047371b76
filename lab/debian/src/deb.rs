//! Reads the files of a `.deb`.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use liblzma::read::XzDecoder;

pub type Entry<'a, 'b> = tar::Entry<'a, &'b mut dyn Read>;

/// Calls `visit` with each file and its path, which is relative to the root.
pub fn for_each_file(
    deb: &[u8],
    mut visit: impl FnMut(&Path, &mut Entry) -> Result<()>,
) -> Result<()> {
    let mut members = ar::Archive::new(deb);
    while let Some(member) = members.next_entry().transpose()? {
        let mut data: Box<dyn Read> = match member.header().identifier() {
            b"data.tar" => Box::new(member),
            b"data.tar.xz" => Box::new(XzDecoder::new(member)),
            _ => continue,
        };
        for entry in tar::Archive::new(&mut data as &mut dyn Read).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            visit(path.strip_prefix(".").unwrap_or(&path), &mut entry)?;
        }
        return Ok(());
    }
    bail!("it has neither a data.tar nor a data.tar.xz")
}
