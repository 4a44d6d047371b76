//! Finds Debian's archive among a machine's apt sources.

use std::fs;
use std::path::{Path, PathBuf};

use crate::control::field;

/// Suites that only Debian's main archive has. Ubuntu's and the security archive's have other
/// names, and `stable` is left out because many vendors' repositories use it.
const DEBIAN_SUITES: [&str; 7] =
    ["buster", "bullseye", "bookworm", "trixie", "forky", "duke", "sid"];
const ALIASES: [&str; 4] = ["oldstable", "stable", "testing", "unstable"];

struct Source {
    uri: String,
    suite: String,
    has_main: bool,
    signed_by: Option<String>,
}

impl Source {
    fn is_debian(&self) -> bool {
        // A vendor that builds for Debian's suites brings a key of its own.
        let has_debians_key =
            self.signed_by.as_ref().is_none_or(|key| key.contains("debian-archive"));
        let has_debians_path = self.uri.trim_end_matches('/').ends_with("/debian");
        let suite = self.suite.as_str();
        let has_debians_suite = DEBIAN_SUITES.contains(&suite)
            || (ALIASES.contains(&suite) && (has_debians_path || self.signed_by.is_some()));
        self.has_main && has_debians_key && has_debians_suite
    }
}

/// The addresses of Debian's archive in a folder such as `/etc/apt`, in apt's order.
pub fn debian_mirrors(apt: &Path) -> Vec<String> {
    let parts = fs::read_dir(apt.join("sources.list.d")).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = parts.map(|entry| entry.path()).collect();
    files.sort();
    files.insert(0, apt.join("sources.list"));

    let sources = files.iter().flat_map(|file| {
        let text = fs::read_to_string(file).unwrap_or_default();
        match file.extension().and_then(|extension| extension.to_str()) {
            Some("list") => text.lines().filter_map(one_line_source).collect(),
            Some("sources") => deb822_sources(&text),
            _ => Vec::new(),
        }
    });
    let mut mirrors = Vec::new();
    for uri in sources.filter(Source::is_debian).flat_map(|source| expand(source.uri)) {
        if !mirrors.contains(&uri) {
            mirrors.push(uri);
        }
    }
    mirrors
}

/// Parses `deb [OPTIONS] URI SUITE COMPONENT...`.
fn one_line_source(line: &str) -> Option<Source> {
    let rest = line.split('#').next()?.trim().strip_prefix("deb")?.strip_prefix([' ', '\t'])?;
    let (options, rest) = match rest.trim_start().strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?,
        None => ("", rest),
    };
    let signed_by = options.split_whitespace().find_map(|word| word.strip_prefix("signed-by="));
    let mut words = rest.split_whitespace();
    Some(Source {
        uri: words.next()?.into(),
        suite: words.next()?.into(),
        has_main: words.any(|component| component == "main"),
        signed_by: signed_by.map(Into::into),
    })
}

fn deb822_sources(text: &str) -> Vec<Source> {
    let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim_end);
    let mut sources = Vec::new();
    for paragraph in lines.collect::<Vec<_>>().join("\n").split("\n\n") {
        let words = |name| field(paragraph, name).unwrap_or_default().split_whitespace();
        if words("Enabled").any(|word| word == "no") || !words("Types").any(|word| word == "deb") {
            continue;
        }
        for uri in words("URIs") {
            sources.extend(words("Suites").map(|suite| Source {
                uri: uri.into(),
                suite: suite.into(),
                has_main: words("Components").any(|component| component == "main"),
                signed_by: field(paragraph, "Signed-By").map(Into::into),
            }));
        }
    }
    sources
}

/// Replaces a `mirror+file:` address by those that its file lists.
fn expand(uri: String) -> Vec<String> {
    let Some(path) = uri.strip_prefix("mirror+file:") else { return vec![uri] };
    let list = fs::read_to_string(path).unwrap_or_default();
    let first_words = list.lines().filter_map(|line| line.split_whitespace().next());
    first_words.filter(|word| !word.starts_with('#')).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mirrors_in(files: &[(&str, &str)]) -> Vec<String> {
        let apt = tempfile::tempdir().unwrap();
        fs::create_dir(apt.path().join("sources.list.d")).unwrap();
        for (name, text) in files {
            let text = text.replace("@APT@", apt.path().to_str().unwrap());
            fs::write(apt.path().join(name), text).unwrap();
        }
        debian_mirrors(apt.path())
    }

    #[test]
    fn one_line_sources_give_only_the_main_archive() {
        let list = "# deb http://commented.example/debian trixie main
            deb-src http://source.example/debian trixie main
            deb http://security.example/debian-security bookworm-security main
            deb [signed-by=/etc/vendor.gpg] http://vendor.example/debian bookworm main
            deb http://vendor.example/deb stable main
            deb [ arch=amd64 ] http://a.example/debian bookworm contrib main # near
            deb http://b.example/debian/ stable main";
        assert_eq!(
            mirrors_in(&[("sources.list", list)]),
            ["http://a.example/debian", "http://b.example/debian/"]
        );
    }

    #[test]
    fn deb822_sources_may_be_folded_disabled_or_lists_of_mirrors() {
        let sources = "Types: deb\nURIs: http://off.example\nSuites: trixie\nComponents: main\nEnabled: no\n\n\
            types: deb-src deb\n# A comment\nURIs: mirror+file://@APT@/mirrors\n http://c.example\n\
            Suites: trixie-updates trixie\nComponents: main\n\
            Signed-By: /usr/share/keyrings/debian-archive-keyring.pgp\n";
        let files = [
            ("sources.list.d/debian.sources", sources),
            ("sources.list.d/old.list.disabled", "deb http://old.example/debian trixie main"),
            ("mirrors", "# Near\nhttps://a.example/debian\tpriority:1\n\nhttp://b.example\n"),
        ];
        assert_eq!(
            mirrors_in(&files),
            ["https://a.example/debian", "http://b.example", "http://c.example"]
        );
    }

    #[test]
    fn ubuntu_and_a_machine_without_apt_have_no_mirror() {
        let ubuntu = "deb http://ubuntu.example/ubuntu noble main universe";
        assert_eq!(mirrors_in(&[("sources.list", ubuntu)]), [""; 0]);
        assert_eq!(mirrors_in(&[]), [""; 0]);
    }
}
