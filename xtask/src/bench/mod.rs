//! `cargo xtask bench`: the evaluation of the paper behind this project, for every mode.

mod chart;
mod jobs;
mod machine_tables;
mod results;
mod table;
mod tables;
mod targets;
mod translation;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::json;

use self::jobs::{Group, Scale};
use self::results::Results;
use self::table::Table;
use crate::comparison::{Runner, Site};

const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these
    #[arg(value_enum)]
    groups: Vec<Group>,
    /// Where results.json and the charts go [default: target/bench]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let folder = args.out.clone().unwrap_or_else(|| lab::build::workspace().join("target/bench"));
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {folder:?}"))?;
    let groups = if args.groups.is_empty() { Group::value_variants() } else { &args.groups };

    let software = groups.iter().flat_map(|group| group.software()).copied().collect();
    let runner = Runner::new(Site::choose()?, software)?;
    let (site, scale) = (runner.site, Scale::of(runner.site));
    let jobs = groups.iter().flat_map(|group| group.jobs(site, scale)).collect();
    let results = Results::gather(&runner, jobs)?;

    let mut tables = tables::all(&results, scale);
    tables.extend(machine_tables::all(&results));
    let mut targets = if site == Site::Lab { targets::all(&results, scale) } else { Vec::new() };
    // These take wall time, so they come when all else has ended.
    if groups.contains(&Group::Translation) {
        targets.extend(translation::overheads()?);
    }
    if groups.contains(&Group::Cachegrind) {
        let (table, its_targets) = translation::rivals()?;
        tables.push(table);
        targets.extend(its_targets);
    }
    tables.push(targets::table(&targets));
    tables.retain_mut(Table::trim);
    tables.iter().for_each(Table::print);
    println!("{}\n{}", site.footnote(), scale.note());
    if groups.iter().any(|group| matches!(group, Group::Translation | Group::Cachegrind)) {
        println!("The figures of translated guests are wall time on this machine.");
    }
    save(&tables, site, scale, &folder).with_context(|| format!("cannot write to {folder:?}"))?;
    eprintln!("Wrote results.json and the charts to {}", folder.display());
    targets::check(&targets, args.groups.is_empty())
}

fn save(tables: &[Table], site: Site, scale: Scale, folder: &Path) -> Result<()> {
    let document = json!({
        "format_version": FORMAT_VERSION,
        "site": if site == Site::Lab { "lab" } else { "real_host" },
        "units": site.footnote(),
        "scale": scale.note(),
        "tables": tables,
    });
    fs::write(folder.join("results.json"), format!("{document:#}\n"))?;
    for table in tables.iter().filter(|table| table.has_one_unit) {
        fs::write(
            folder.join(table.id).with_extension("svg"),
            chart::draw(table, site.footnote()),
        )?;
    }
    Ok(())
}
