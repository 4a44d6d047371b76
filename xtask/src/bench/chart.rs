//! A table as an SVG chart, with a group of bars for each row.

use super::table::Table;

const WIDTH: f64 = 900.0;
const MARGIN: f64 = 16.0;
const LINE: f64 = 16.0;
const BARS_START: f64 = 330.0;
const LONGEST_BAR: f64 = 470.0;
/// Okabe and Ito's, which stay apart for colour-blind readers.
const COLOURS: [&str; 7] =
    ["#999999", "#d55e00", "#e69f00", "#56b4e9", "#0072b2", "#009e73", "#cc79a7"];

fn text(x: f64, top: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.1}' y='{}' {attributes}>{content}</text>\n", top + 0.75 * LINE)
}

pub fn draw(table: &Table, footnote: &str) -> String {
    let values = table.rows.iter().flat_map(|row| row.values.iter().flatten());
    let largest = values.fold(f64::MIN_POSITIVE, |largest, &value| value.max(largest));

    let mut body = text(MARGIN, MARGIN, "font-size='15' font-weight='bold'", table.title);
    let mut top = MARGIN + 2.0 * LINE;
    for row in &table.rows {
        body += &text(MARGIN, top, "font-weight='bold'", &row.name);
        for ((column, value), colour) in
            table.columns.iter().zip(&row.values).zip(COLOURS.iter().cycle())
        {
            let Some(value) = *value else { continue };
            let length = LONGEST_BAR * (value / largest).max(0.0);
            body += &text(BARS_START - 6.0, top, "text-anchor='end'", column);
            body += &format!(
                "<rect x='{BARS_START}' y='{top}' width='{length:.1}' height='{}' fill='{colour}'/>\n",
                LINE - 2.0
            );
            body += &text(BARS_START + length + 6.0, top, "", &row.format(value));
            top += LINE;
        }
        top += LINE / 2.0;
    }
    body += &text(MARGIN, top, "fill='#555'", footnote);

    let height = top + LINE + MARGIN;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_in_proportion_and_what_was_not_measured_has_none() {
        let mut table = Table::new("id", "a < b", &["long", "absent", "short"]);
        table.add_row("row", 0, |column| {
            (column != "absent").then_some(if column == "long" { 10.0 } else { 1.0 })
        });
        let chart = draw(&table, "emulated");
        assert!(chart.contains("width='470.0'") && chart.contains("width='47.0'"));
        assert!(
            chart.contains("a &lt; b") && chart.contains("emulated") && !chart.contains("absent")
        );
    }
}
