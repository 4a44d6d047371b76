//! The VMM's modules import each other one way. Cargo sees to that only between crates.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::{Item, UseTree};

type Module = Vec<String>;
type Imports = BTreeMap<Module, Vec<Module>>;

fn flatten(prefix: &[String], tree: &UseTree) -> Vec<Module> {
    let then = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) if path.ident == "super" => {
            flatten(&prefix[..prefix.len() - 1], &path.tree)
        }
        UseTree::Path(path) if path.ident == "crate" => flatten(&[], &path.tree),
        UseTree::Path(path) if path.ident == "self" => flatten(prefix, &path.tree),
        UseTree::Path(path) => flatten(&then(&path.ident), &path.tree),
        UseTree::Name(name) => vec![then(&name.ident)],
        UseTree::Rename(rename) => vec![then(&rename.ident)],
        UseTree::Glob(_) => vec![prefix.into()],
        UseTree::Group(group) => {
            group.items.iter().flat_map(|tree| flatten(prefix, tree)).collect()
        }
    }
}

/// Adds the paths that each file in the folder imports. Inline modules of tests are left out.
fn read(folder: &Path, parent: &[String], imports: &mut Imports) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_parent = matches!(name, "lib" | "main" | "mod");
        let module = if is_parent { parent.into() } else { [parent, &[name.into()]].concat() };
        if path.is_dir() {
            read(&path, &module, imports);
            continue;
        }
        if path.extension().unwrap() != "rs" {
            continue;
        }
        let items = syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap().items;
        let paths = items.iter().flat_map(|item| match item {
            Item::Use(import) => flatten(&module, &import.tree),
            _ => Vec::new(),
        });
        imports.insert(module.clone(), paths.collect());
    }
}

/// Strips the modules that import none of the rest, until only rings and their users are left.
fn in_rings(imports: &Imports) -> BTreeSet<&Module> {
    let home = |path: &Module| {
        imports.keys().filter(|module| path.starts_with(module)).max_by_key(|module| module.len())
    };
    let mut left = BTreeSet::from_iter(imports.keys());
    while let Some(leaf) = left.iter().copied().find(|&module| {
        imports[module].iter().filter_map(home).all(|used| used == module || !left.contains(used))
    }) {
        left.remove(leaf);
    }
    left
}

#[test]
fn no_module_of_the_vmm_is_in_a_ring() {
    let binary = "vmm-passthrough/src/bin/vmm-passthrough";
    for folder in [
        "agent/src",
        "devices/src",
        "observe/src",
        "perf-data/src",
        "tcg-plugin/src",
        "vmm/src",
        binary,
    ] {
        let mut imports = Imports::new();
        read(&lab::build::workspace().join("crates").join(folder), &[], &mut imports);
        assert!(imports.len() > 2);
        assert_eq!(in_rings(&imports), BTreeSet::new(), "{folder}");
    }
}

#[test]
fn child_that_imports_from_the_parent_that_exports_it_is_a_ring() {
    let folder = tempfile::tempdir().unwrap();
    for (file, text) in
        [("lib.rs", "pub use self::a::A;"), ("a.rs", "use super::{B, c::C};"), ("c.rs", "")]
    {
        fs::write(folder.path().join(file), text).unwrap();
    }
    let mut imports = Imports::new();
    read(folder.path(), &[], &mut imports);
    assert_eq!(Vec::from_iter(in_rings(&imports)), [&vec![], &vec!["a"]]);
}
