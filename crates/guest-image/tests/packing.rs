//! Packs real files and reads the archive back.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use guest_image::Image;

fn unpack(image: &Image) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut archive = Vec::new();
    image.write_to(&mut archive).unwrap();
    assert_eq!(archive.len() as u64, image.archive_size());
    let mut files = BTreeMap::new();
    let mut input = archive.as_slice();
    loop {
        let mut record = cpio::NewcReader::new(input).unwrap();
        if record.entry().is_trailer() {
            return files;
        }
        let mut content = Vec::new();
        record.read_to_end(&mut content).unwrap();
        files.insert(record.entry().name().into(), content);
        input = record.finish().unwrap();
    }
}

fn write_program(path: &Path, content: &[u8]) {
    fs::write(path, content).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn script_brings_its_interpreter_and_that_ones_libraries() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("run");
    write_program(&script, b"#!/bin/sh\n");
    let mut image = Image::default();
    image.add_program(&script).unwrap();
    let files = unpack(&image);
    assert!(files.contains_key(&fs::canonicalize("/bin/sh").unwrap()));
    assert!(files.keys().any(|path| path.ends_with("libc.so.6")));
}

#[test]
fn plug_in_brings_its_libraries_though_it_is_not_executable() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let library = maps.split_whitespace().find(|word| word.contains("/libgcc_s")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("plug-in.node"), fs::read(library).unwrap()).unwrap();
    let mut image = Image::default();
    image.add_tree(folder.path()).unwrap();
    assert!(unpack(&image).keys().any(|path| path.ends_with("libc.so.6")));
}

#[test]
fn link_on_the_way_is_kept_and_followed() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    fs::create_dir(root.join("real")).unwrap();
    fs::write(root.join("real/da ta"), "odd").unwrap();
    fs::write(root.join("real/other"), "").unwrap();
    symlink("real/../real", root.join("alias")).unwrap();
    let mut image = Image::default();
    image.add_tree(&root.join("alias/da ta")).unwrap();
    let files = unpack(&image);
    assert_eq!(files[&root.join("alias")], b"real/../real");
    assert_eq!(files[&root.join("real/da ta")], b"odd");
    assert!(!files.contains_key(&root.join("real/other")));
}

#[test]
fn folder_is_copied_without_its_sockets_or_the_targets_of_its_links() {
    let folder = tempfile::tempdir().unwrap();
    symlink("/etc/passwd", folder.path().join("link")).unwrap();
    write_program(&folder.path().join("not-a-program"), b"data");
    let _socket = UnixListener::bind(folder.path().join("socket")).unwrap();
    let mut image = Image::default();
    image.add_tree_at(folder.path(), "/copy".as_ref()).unwrap();
    let names: Vec<_> = unpack(&image).into_keys().collect();
    assert_eq!(names, ["/", "/copy", "/copy/link", "/copy/not-a-program"].map(PathBuf::from));
}

#[test]
fn what_cannot_be_packed_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let (looping, huge) = (folder.path().join("loop"), folder.path().join("huge"));
    symlink("loop", &looping).unwrap();
    fs::File::create(&huge).unwrap().set_len(1 << 32).unwrap();
    for (path, reason) in [
        (looping.as_path(), "form a loop"),
        (&huge, "4 GiB"),
        (Path::new("/proc/version"), "its own /proc"),
        (Path::new("/dev/null"), "not a file"),
        (Path::new("/no/such/file"), "cannot read"),
    ] {
        let error = Image::default().add_tree(path).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn loader_from_outside_the_system_is_never_run() {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let (program, loader) = (folder.path().join("program"), folder.path().join("ld-x"));
    write_program(
        &loader,
        format!("#!/bin/sh\ntouch {}/ran\n", folder.path().display()).as_bytes(),
    );

    let system_loader = b"/lib64/ld-linux-x86-64.so.2";
    let mut elf = fs::read("/bin/sh").unwrap();
    let at = elf.windows(system_loader.len()).position(|bytes| bytes == system_loader).unwrap();
    let replacement = format!("{:\0<27}", loader.to_str().unwrap());
    elf[at..at + system_loader.len()].copy_from_slice(replacement.as_bytes());
    write_program(&program, &elf);

    let error = Image::default().add_program(&program).unwrap_err().to_string();
    assert!(error.contains("not one of the system's"), "{error}");
    assert!(!folder.path().join("ran").exists());
}

#[test]
fn wrapper_brings_the_program_that_it_hands_over_to_and_no_other_that_it_names() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().canonicalize().unwrap().join(name);
    // Nix has wrapped this twice: first with a compiled wrapper, and then with a script.
    let script = format!(
        "#!/bin/sh\nexec > {:?}\nexec -a \"$0\" {:?} {:?} \"$@\"\n",
        path("output"),
        path("compiled"),
        path("argument")
    );
    write_program(&path("perf"), script.as_bytes());
    write_program(&path("compiled"), &fs::read("/bin/sh").unwrap());
    for name in [".compiled-wrapped", "output", "argument"] {
        write_program(&path(name), b"#!/bin/sh\n");
    }
    let mut image = Image::default();
    image.add_program(&path("perf")).unwrap();
    let files = unpack(&image);
    let packed = ["compiled", ".compiled-wrapped", "output", "argument"]
        .map(|name| files.contains_key(&path(name)));
    assert_eq!(packed, [true, true, false, false]);
}
