//! Users of `vm-profile`.

use std::fmt::Debug;
use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use vm_profile::{Error, Report, SymbolSources};

fn error_type(value: &Error) {
    fn is(_: &(impl Send + Sync + std::error::Error + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn error_remedy(this: &Error) {
    let _: &str = Error::remedy(this);
}

fn report_type(value: &Report) {
    fn is(_: &(impl RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn report_write_flame_graph(this: &Report, out: impl Write) {
    let _: std::io::Result<()> = Report::write_flame_graph(this, out);
}

fn report_write_table(this: &Report, top: usize, out: impl Write) {
    let _: std::io::Result<()> = Report::write_table(this, top, out);
}

fn report_read(paths: &[impl AsRef<Path>], sources: &SymbolSources) {
    let _: Result<Report, Error> = Report::read(paths, sources);
}

fn report_warnings(this: &Report) {
    fn is(_: impl Iterator<Item = String>) {}
    is(Report::warnings(this));
}

fn report_write_folded(this: &Report, out: impl Write) {
    let _: std::io::Result<()> = Report::write_folded(this, out);
}

fn symbol_sources_type(value: &SymbolSources) {
    let SymbolSources { guest_root, guest_kernel, .. } = value;
    let _: &Option<PathBuf> = guest_root;
    let _: &Option<PathBuf> = guest_kernel;
    fn is(_: &(impl Clone + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}
