//! The kernel's own KVM selftests for the PMU, built from Debian's source.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::cache;
use super::kernel::Kernel;
use super::kernel_source::Series;
use super::step::Step;

const TESTS: [&str; 3] = ["pmu_counters_test", "pmu_event_filter_test", "vmx_pmu_caps_test"];

/// The three programs, linked statically.
pub fn kvm_selftests(kernel: &Kernel) -> Result<Vec<PathBuf>> {
    let tree = &kernel.tree;
    let folder = cache::product("kvm-selftests", &tree.key, |product| {
        let _lock = tree.bring_up_to_date()?;
        let step = Step::begin("Building the KVM selftests");
        step.run(tree.make(&["headers"]))?;

        let output = tree.objects().with_extension("selftests");
        fs::create_dir_all(&output)?;
        let architecture = if tree.series == Series::Linux6_12 { "x86_64" } else { "x86" };
        let programs = TESTS.map(|test| output.join(architecture).join(test));
        let mut make = tree.toolchain.make(&tree.source().join("tools/testing/selftests/kvm"));
        make.arg(format!("OUTPUT={}", output.display()))
            .arg(format!("KHDR_INCLUDES=-isystem {}", tree.objects().join("usr/include").display()))
            // Linux 7 links its library for VFIO, and so libuuid, into tests that use neither.
            .args(["LIBVFIO_O=", "LDLIBS=-ldl"])
            .env("LDFLAGS", "-static")
            .args(&programs);
        step.run(make)?;
        for (program, test) in programs.iter().zip(TESTS) {
            fs::copy(program, product.join(test))?;
        }
        step.finish();
        Ok(())
    })?;
    cache::children(&folder)
}
