//! Debian's control format: paragraphs of `Name: value` fields.

/// The value of a field, with its continuation lines.
pub fn field<'a>(paragraph: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = paragraph.split_inclusive('\n');
    let mut start = 0;
    let first = lines.find(|line| {
        let is_wanted = line.split_once(':').is_some_and(|(key, _)| key.eq_ignore_ascii_case(name));
        start += if is_wanted { 0 } else { line.len() };
        is_wanted
    })?;
    let continued: usize =
        lines.take_while(|line| line.starts_with([' ', '\t'])).map(str::len).sum();
    Some(paragraph[start + name.len() + 1..start + first.len() + continued].trim())
}
