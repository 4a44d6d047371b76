//! The report as an SVG with no script in it. Each box's whole name is its tooltip.

use std::io::{self, Write};

use super::Report;
use crate::format::Layer;

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: f64 = 17.0;
const HEADING: f64 = 58.0;
/// Of the monospaced font, at its size.
const LETTER: f64 = 7.3;
const NARROWEST: f64 = 0.3;

/// A VM or a process has no layer.
type Label<'a> = (&'a str, Option<Layer>);

struct Span<'a> {
    label: Label<'a>,
    depth: usize,
    start: u128,
    end: u128,
}

/// Light tints of colours that the colour-blind can tell apart.
fn colour(layer: Option<Layer>) -> &'static str {
    match layer {
        None => "#d9d9d9",
        Some(Layer::GuestUser) => "#7fcfb0",
        Some(Layer::GuestKernel) => "#8cc4ec",
        Some(Layer::HostKernel) => "#f2b45c",
        Some(Layer::Vmm) => "#e3a3c8",
        Some(Layer::Translator) => "#f0e68c",
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn shortened(name: &str, width: f64) -> String {
    let room = (1..).take_while(|&letters| f64::from(letters) * LETTER <= width - 6.0).count();
    match name.chars().count() {
        length if length <= room => name.into(),
        _ if room < 3 => String::new(),
        _ => name.chars().take(room - 1).chain(['…']).collect(),
    }
}

impl Report {
    /// The stacks are sorted, so those with the same outer frames are neighbours.
    fn spans(&self, total: u128) -> Vec<Span<'_>> {
        let (mut spans, mut open, mut position) = (Vec::new(), Vec::<Span>::new(), 0);
        let mut close = |open: &mut Vec<_>, depth, end: u128| {
            let is_visible =
                |span: &Span| (end - span.start) as f64 / total as f64 * WIDTH >= NARROWEST;
            spans.extend(open.drain(depth..).filter(is_visible).map(|span| Span { end, ..span }));
        };
        for vm in &self.vms {
            for stack in &vm.stacks {
                let frames = stack.frames.iter().map(|frame| (&*frame.name, Some(frame.layer)));
                let labels = [(&*vm.name, None), (&*stack.process, None)].into_iter().chain(frames);
                let shared = open
                    .iter()
                    .zip(labels.clone())
                    .take_while(|(span, label)| span.label == *label)
                    .count();
                close(&mut open, shared, position);
                let fresh = labels.enumerate().skip(shared);
                open.extend(fresh.map(|(depth, label)| Span {
                    label,
                    depth,
                    start: position,
                    end: position,
                }));
                position += stack.cycles;
            }
            close(&mut open, 0, position);
        }
        spans
    }

    /// Writes a flame graph as SVG, coloured by layer.
    pub fn write_flame_graph(&self, mut out: impl Write) -> io::Result<()> {
        let total = self.stacks().map(|(_, stack)| stack.cycles).sum::<u128>().max(1);
        let spans = self.spans(total);
        let rows = spans.iter().map(|span| span.depth + 1).max().unwrap_or(0);
        let height = HEADING + rows as f64 * ROW + MARGIN;
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="monospace" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="{MARGIN}" y="20" font-size="15">Cycles of the guests, KVM and the VMMs</text>"#
        )?;
        for (place, layer) in (0..).zip(self.layers()) {
            let (x, fill, name) =
                (MARGIN + 130.0 * f64::from(place), colour(Some(layer)), layer.name());
            writeln!(
                out,
                r#"<rect x="{x}" y="31" width="12" height="12" fill="{fill}"/><text x="{}" y="41">{name}</text>"#,
                x + 17.0
            )?;
        }

        let scale = (WIDTH - 2.0 * MARGIN) / total as f64;
        for Span { label: (name, layer), depth, start, end } in spans {
            let (x, width) = (MARGIN + start as f64 * scale, (end - start) as f64 * scale);
            let y = height - MARGIN - (depth + 1) as f64 * ROW;
            let place = layer.map(|layer| format!(", {}", layer.name())).unwrap_or_default();
            writeln!(
                out,
                r#"<g><title>{} ({:.2}%{place})</title><rect x="{x:.2}" y="{y}" width="{width:.2}" height="{ROW}" fill="{}" stroke="white" stroke-width="0.5"/><text x="{:.2}" y="{}">{}</text></g>"#,
                escaped(name),
                100.0 * (end - start) as f64 / total as f64,
                colour(layer),
                x + 3.0,
                y + 12.5,
                escaped(&shortened(name, width)),
            )?;
        }
        writeln!(out, "</svg>")?;
        out.flush()
    }
}
