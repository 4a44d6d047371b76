//! The report as text.

use std::collections::BTreeMap;
use std::io::{self, Write};

use super::Report;
use super::tally::{Frame, Stack, Vm};
use crate::format::Layer;

/// Figures by the cells that follow them.
type Rows<'a> = BTreeMap<Vec<&'a str>, u128>;

/// The first column is of figures, and the last is not padded.
pub fn write_rows(
    out: &mut impl Write,
    title: &str,
    header: &[&str],
    rows: &[Vec<String>],
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let header: Vec<_> = header.iter().map(|&name| name.to_owned()).collect();
    let all = || [&header].into_iter().chain(rows);
    let widths: Vec<_> = (0..header.len())
        .map(|column| all().map(|row| row[column].chars().count()).max().unwrap_or(0))
        .collect();
    writeln!(out, "{title}")?;
    for row in all() {
        let cells =
            row.iter().zip(&widths).skip(1).map(|(cell, &width)| format!("  {cell:width$}"));
        writeln!(out, "  {:>2$}{}", row[0], cells.collect::<String>().trim_end(), widths[0])?;
    }
    writeln!(out)
}

fn largest(rows: Rows, top: usize, figure: impl Fn(u128) -> String) -> Vec<Vec<String>> {
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(_, total)| std::cmp::Reverse(*total));
    let cells = |(names, total): (Vec<&str>, u128)| {
        [figure(total)].into_iter().chain(names.into_iter().map(Into::into)).collect()
    };
    rows.into_iter().take(top).map(cells).collect()
}

fn is_guests(frame: &Frame) -> bool {
    matches!(frame.layer, Layer::GuestUser | Layer::GuestKernel)
}

impl Report {
    /// The layers to show. Only a report with a translated guest has that of the translator.
    pub(super) fn layers(&self) -> impl Iterator<Item = Layer> + use<> {
        let mut frames = self.stacks().flat_map(|(_, stack)| &stack.frames);
        let is_translated = frames.any(|frame| frame.layer == Layer::Translator);
        Layer::ALL.into_iter().filter(move |&layer| is_translated || layer != Layer::Translator)
    }

    fn add_up<'a>(
        &'a self,
        key: impl Fn(&'a Vm, &'a Stack, &'a Frame) -> Option<Vec<&'a str>>,
    ) -> Rows<'a> {
        let mut rows = Rows::new();
        for (vm, stack) in self.stacks() {
            if let Some(key) = key(vm, stack, stack.innermost()) {
                *rows.entry(key).or_default() += stack.cycles;
            }
        }
        rows
    }

    /// Writes shares of all cycles by layer, VM, process and function, and the VM exits. The longer
    /// tables end after `top` rows.
    pub fn write_table(&self, top: usize, mut out: impl Write) -> io::Result<()> {
        let mut layers = self.add_up(|_, _, innermost| Some(vec![innermost.layer.name()]));
        let total = layers.values().sum::<u128>().max(1) as f64;
        let share = |cycles: u128| format!("{:.2}%", 100.0 * cycles as f64 / total);

        let vms = self.vms.iter().map(|vm| {
            let cycles = share(vm.stacks.iter().map(|stack| stack.cycles).sum());
            vec![
                cycles,
                vm.name.to_string(),
                vm.samples.to_string(),
                vm.lost.to_string(),
                vm.method.clone(),
            ]
        });
        write_rows(
            &mut out,
            "VMs",
            &["share", "VM", "samples", "lost", "sampled by"],
            &Vec::from_iter(vms),
        )?;
        let layers = self.layers().map(|layer| {
            vec![share(layers.remove(&vec![layer.name()]).unwrap_or(0)), layer.name().into()]
        });
        write_rows(&mut out, "Layers", &["share", "layer"], &Vec::from_iter(layers))?;

        let mut write_shares = |title, header: &[&str], rows| {
            write_rows(&mut out, title, header, &largest(rows, top, share))
        };
        write_shares(
            "Processes, with the host's work for them",
            &["share", "VM", "process"],
            self.add_up(|vm, stack, _| Some(vec![&vm.name, &stack.process])),
        )?;
        write_shares(
            "Functions",
            &["share", "layer", "VM", "process", "function"],
            self.add_up(|vm, stack, frame| {
                Some(vec![frame.layer.name(), &vm.name, &stack.process, &frame.name])
            }),
        )?;
        write_shares(
            "The host's work, by the guest function behind it",
            &["share", "layer", "VM", "process", "guest function"],
            self.add_up(|vm, stack, innermost| {
                let cause = stack
                    .functions()
                    .rfind(|frame| is_guests(frame))
                    .filter(|_| !is_guests(innermost))?;
                Some(vec![innermost.layer.name(), &vm.name, &stack.process, &cause.name])
            }),
        )?;

        let mut exits = Rows::new();
        for vm in &self.vms {
            for ([reason, process, function], count) in &vm.exits {
                *exits.entry(vec![reason, &vm.name, process, function]).or_default() += count;
            }
        }
        let header = ["exits", "reason", "VM", "process", "guest function"];
        let rows = largest(exits, top, |count| count.to_string());
        write_rows(&mut out, "VM exits, estimated from samples", &header, &rows)?;
        out.flush()
    }
}
