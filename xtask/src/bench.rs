//! `cargo xtask bench`: what sampling costs in each mode.

use anyhow::Result;

use crate::comparison::{Platform, Runner, Sampling, print_table};

const PLATFORMS: [(&str, Platform); 4] = [
    ("bare host", Platform::BareHost),
    ("stock KVM", Platform::StockKvm),
    ("deferred", Platform::Shim("--pmu mode=deferred")),
    ("direct", Platform::Shim("--pmu mode=direct")),
];

pub fn run() -> Result<()> {
    let mut runner = Runner::new()?;
    let mut rows =
        vec![["", "samples", "exits per PMI", "ticks", "ticks / bare"].map(String::from).to_vec()];
    let mut bare_ticks = None;
    for (name, platform) in PLATFORMS {
        let sampling = Sampling::parse(&runner.run(platform, "./branch_loop")?)?;
        let ratio = sampling.ticks / *bare_ticks.get_or_insert(sampling.ticks);
        rows.push(vec![
            name.into(),
            sampling.samples.to_string(),
            runner.site.exits(sampling.exits_per_pmi(), 2),
            sampling.ticks.to_string(),
            format!("{ratio:.2}"),
        ]);
    }
    println!("100,000 user branches, sampled every 100\n");
    print_table(&rows);
    println!("\n{}", runner.site.footnote());
    Ok(())
}
