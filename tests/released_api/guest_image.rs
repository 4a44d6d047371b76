//! Users of `guest-image`.

use std::ffi::OsStr;
use std::fmt::Debug;
use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use guest_image::{Error, Image};

fn find_program(name: &OsStr) {
    let _: Option<PathBuf> = guest_image::find_program(name);
}

fn image_type(value: &Image) {
    fn is(_: &(impl Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn image_archive_size(this: &Image) {
    let _: u64 = Image::archive_size(this);
}

fn image_unpacked_size(this: &Image) {
    let _: u64 = Image::unpacked_size(this);
}

fn image_write_to(this: &Image, output: impl Write) {
    let _: Result<(), Error> = Image::write_to(this, output);
}

fn image_add_program(this: &mut Image, path: &Path) {
    let _: Result<(), Error> = Image::add_program(this, path);
}

fn image_add_tree(this: &mut Image, path: &Path) {
    let _: Result<(), Error> = Image::add_tree(this, path);
}

fn image_add_tree_at(this: &mut Image, source: &Path, destination: &Path) {
    let _: Result<(), Error> = Image::add_tree_at(this, source, destination);
}

fn image_add_host_path(this: &mut Image, path: &Path) {
    let _: Result<PathBuf, Error> = Image::add_host_path(this, path);
}

fn image_add_bytes(this: &mut Image, path: &Path, bytes: Vec<u8>, permissions: u32) {
    Image::add_bytes(this, path, bytes, permissions);
}

fn image_add_link(this: &mut Image, path: &Path, target: &Path) {
    Image::add_link(this, path, target);
}

fn image_add_folder(this: &mut Image, path: &Path, permissions: u32) {
    Image::add_folder(this, path, permissions);
}

fn error_type(value: &Error) {
    match value {
        Error::Read { path, source } => {
            let _: (&PathBuf, &std::io::Error) = (path, source);
        }
        Error::Unsupported { path, reason } => {
            let _: (&PathBuf, &String) = (path, reason);
        }
        Error::Write(f0) => {
            let _: &std::io::Error = f0;
        }
        _ => unreachable!(),
    }
    fn is(_: &(impl Send + Sync + std::error::Error)) {}
    is(value);
}
