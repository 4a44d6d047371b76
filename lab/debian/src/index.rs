//! The list of a suite's packages.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};

use crate::control::field;

/// One version of a binary package.
#[derive(Clone, Debug)]
pub struct Package {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// The names of the packages that it depends on. Of alternatives, only the first is listed.
    pub depends: Vec<String>,
    pub(crate) file: ListedFile,
}

/// A file on the mirror, as the list above it in the chain of trust describes it.
#[derive(Clone, Debug)]
pub struct ListedFile {
    pub path: String,
    pub size: u64,
    pub sha256: String,
}

/// Paragraphs by package name. They are parsed on demand, as few of the 70,000 are wanted.
pub struct Index(HashMap<String, Vec<String>>);

impl Index {
    pub fn parse(text: &str) -> Self {
        let mut paragraphs = HashMap::<_, Vec<_>>::new();
        for paragraph in text.split("\n\n") {
            if let Some(name) = field(paragraph, "Package") {
                paragraphs.entry(name.to_owned()).or_default().push(paragraph.to_owned());
            }
        }
        Self(paragraphs)
    }

    /// Adds the packages of which this index has no version.
    pub fn fill_from(&mut self, other: &Self) {
        for (name, versions) in &other.0 {
            self.0.entry(name.clone()).or_insert_with(|| versions.clone());
        }
    }

    pub fn newest(&self, name: &str) -> Result<Package> {
        let versions = self.0.get(name).into_iter().flatten().filter_map(|text| parse(text));
        versions
            .max_by_key(|package| numbers_in(&package.version))
            .with_context(|| format!("Debian's index has no package {name}"))
    }

    pub fn with_libraries(&self, names: &[&str]) -> Result<Vec<Package>> {
        let mut chosen = BTreeMap::new();
        let mut wanted: Vec<String> = names.iter().map(|&name| name.into()).collect();
        while let Some(name) = wanted.pop() {
            if let Entry::Vacant(slot) = chosen.entry(name) {
                let package = self.newest(slot.key())?;
                let needed = |name: &&String| is_library(name) && self.0.contains_key(*name);
                wanted.extend(package.depends.iter().filter(needed).cloned());
                slot.insert(package);
            }
        }
        Ok(chosen.into_values().collect())
    }
}

fn is_library(name: &str) -> bool {
    let holds_no_code = name.ends_with("-common") || name.ends_with("-data");
    (name.starts_with("lib") || name.starts_with("zlib")) && !holds_no_code
}

/// Orders the versions that one stable suite has of a package, which differ only in their numbers.
fn numbers_in(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

fn parse(paragraph: &str) -> Option<Package> {
    let text = |name| field(paragraph, name).map(str::to_owned);
    let relations =
        ["Pre-Depends", "Depends"].into_iter().filter_map(|name| field(paragraph, name));
    let depends = relations
        .flat_map(|list| list.split(','))
        .filter_map(|relation| relation.trim().split([' ', ':', '(', '|']).next());
    Some(Package {
        name: text("Package")?,
        version: text("Version")?,
        depends: depends.map(Into::into).collect(),
        file: ListedFile {
            path: text("Filename")?,
            size: text("Size")?.parse().ok()?,
            sha256: text("SHA256")?,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(packages: &[(&str, &str, &str)]) -> Index {
        let paragraphs = packages.iter().map(|(name, version, depends)| {
            format!("Package: {name}\nVersion: {version}\nDepends: {depends}\nFilename: f\nSize: 1\nSHA256: 0\n\n")
        });
        Index::parse(&paragraphs.collect::<String>())
    }

    #[test]
    fn newest_version_wins_whatever_its_place_and_number_of_digits() {
        let index =
            index(&[("a", "6.12.99-1", ""), ("a", "6.12.117-1", ""), ("a", "6.12.9-3", "")]);
        assert_eq!(index.newest("a").unwrap().version, "6.12.117-1");
        assert!(index.newest("b").unwrap_err().to_string().contains("no package b"));
    }

    #[test]
    fn libraries_are_followed_through_cycles_and_other_dependencies_are_not() {
        let index = index(&[
            ("tool", "1", "libone (>= 2) | libother, perl:any, libone-data, libvirtual"),
            ("libone", "1", "zlib1g:any"),
            ("zlib1g", "1", "libone"),
            ("libother", "1", ""),
            ("libone-data", "1", ""),
            ("perl", "1", ""),
        ]);
        let chosen = index.with_libraries(&["tool"]).unwrap();
        let names: Vec<_> = chosen.iter().map(|package| &package.name).collect();
        assert_eq!(names, ["libone", "tool", "zlib1g"]);
    }
}
