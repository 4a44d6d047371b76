//! Other projects' readers of what `report` and a guest's perf write.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::tree::Recipe;

const GO_TOOLS: &str = "usr/lib/go-1.24/pkg/tool/linux_amd64";
const GO: Recipe =
    Recipe { name: "pprof", title: "pprof", packages: &["golang-1.24-go"], without: &[] };

const BOLT: Recipe = Recipe { name: "bolt", title: "BOLT", packages: &["bolt-19"], without: &[] };

/// The folder with LLVM's `perf2bolt` and `llvm-bolt`.
pub fn bolt() -> Result<PathBuf> {
    Ok(BOLT.fetch()?.join("usr/lib/llvm-19/bin"))
}

/// Google's pprof, as Debian ships it with Go.
pub fn pprof() -> Result<Command> {
    Ok(Command::new(GO.fetch()?.join(GO_TOOLS).join("pprof")))
}
