//! Users of `vpmu-selftest`.

use std::fmt::Debug;
use std::io::Write;
use std::panic::{RefUnwindSafe, UnwindSafe};

use vpmu_selftest::Tally;

fn tally_type(value: &Tally) {
    let Tally { passed, failed, skipped, .. } = value;
    let _: &u32 = passed;
    let _: &u32 = failed;
    let _: &u32 = skipped;
    fn is(_: &(impl Copy + Default + Send + Sync + Debug + RefUnwindSafe + UnwindSafe)) {}
    is(value);
}

fn run(filter: &str, out: &mut impl Write) {
    let _: std::io::Result<Tally> = vpmu_selftest::run(filter, out);
}
