//! Figures in rows and columns.

use serde::Serialize;

use crate::comparison::print_table;

#[derive(Serialize)]
pub struct Table {
    /// Also the name of its chart.
    pub id: &'static str,
    pub title: &'static str,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Row>,
    /// Only then can one axis serve.
    #[serde(skip)]
    pub has_one_unit: bool,
}

#[derive(Serialize)]
pub struct Row {
    pub name: String,
    /// `None` where nothing was measured.
    pub values: Vec<Option<f64>>,
    #[serde(skip)]
    decimals: usize,
}

impl Row {
    pub fn format(&self, value: f64) -> String {
        let show = |value: f64| format!("{value:.0$}", self.decimals);
        // A difference that rounds to nothing would keep its minus sign.
        show(if show(value.abs()) == show(0.0) { 0.0 } else { value })
    }
}

impl Table {
    pub fn new(id: &'static str, title: &'static str, columns: &[&'static str]) -> Self {
        Self { id, title, columns: columns.into(), rows: Vec::new(), has_one_unit: true }
    }

    pub fn of_mixed_units(self) -> Self {
        Self { has_one_unit: false, ..self }
    }

    /// `cell` is given each column's name.
    pub fn add_row(
        &mut self,
        name: impl Into<String>,
        decimals: usize,
        cell: impl Fn(&str) -> Option<f64>,
    ) {
        let values = self.columns.iter().map(|column| cell(column)).collect();
        self.rows.push(Row { name: name.into(), values, decimals });
    }

    /// Drops the rows with no figure, and says whether any is left.
    pub fn trim(&mut self) -> bool {
        self.rows.retain(|row| row.values.iter().any(Option::is_some));
        !self.rows.is_empty()
    }

    pub fn print(&self) {
        let header = [""].iter().chain(&self.columns).map(|&name| name.to_owned()).collect();
        let rows = self.rows.iter().map(|row| {
            let cells =
                row.values.iter().map(|value| value.map_or("-".into(), |value| row.format(value)));
            [row.name.clone()].into_iter().chain(cells).collect()
        });
        println!("{}", self.title);
        print_table(&[header].into_iter().chain(rows).collect::<Vec<_>>());
        println!();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_figure_that_shows_a_digit_has_a_sign() {
        let row = Row { name: String::new(), values: Vec::new(), decimals: 2 };
        let shown = [-0.0, -0.004, -0.006, 0.004, f64::NAN].map(|value| row.format(value));
        assert_eq!(shown, ["0.00", "0.00", "-0.01", "0.00", "NaN"]);
    }
}
