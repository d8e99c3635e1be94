//! The two files that a task writes: its outputs and its progress.

use crate::protocol::Outputs;

/// The most that one attempt's outputs may take as JSON. They must fit a termination message, of which the kubelet
/// keeps 12 KiB divided by the number of containers, and at most 4 KiB.
pub const MAX_OUTPUT_BYTES: usize = 2000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum OutputError {
    #[error("$EVENKEEL_OUTPUT is not UTF-8 text")]
    NotText,
    #[error(
        "line {0} of $EVENKEEL_OUTPUT is not name=value, with a name of letters, digits, '_', '-' and '.': \
         write a multi-line value between the lines name<<END and END"
    )]
    BadLine(usize),
    #[error(
        "line {0} of $EVENKEEL_OUTPUT continues a wrapped base64 value: \
         use base64 -w0, or write the value between the lines name<<END and END"
    )]
    WrappedValue(usize),
    #[error("the multi-line value that starts on line {0} of $EVENKEEL_OUTPUT has no closing delimiter")]
    UnterminatedValue(usize),
    #[error("$EVENKEEL_OUTPUT holds more than {MAX_OUTPUT_BYTES} bytes: store large results and output their path")]
    TooLarge,
}

/// Reads `name=value` lines, and multi-line values between the lines `name<<DELIMITER` and `DELIMITER`. The last value
/// for a name counts.
pub fn parse_outputs(bytes: &[u8]) -> Result<Outputs, OutputError> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or(OutputError::NotText)?;
    let mut outputs = Outputs::new();
    let mut numbered_lines = (1..).zip(lines(text));
    let mut previous_line = "";
    while let Some((number, line)) = numbered_lines.next() {
        if is_base64_continuation(previous_line, line) {
            return Err(OutputError::WrappedValue(number));
        }
        previous_line = line;
        if let Some((name, value)) = split_after_name(line, "=") {
            outputs.insert(name.into(), value.into());
        } else if let Some((name, delimiter)) = split_after_name(line, "<<").filter(|(_, rest)| !rest.trim().is_empty())
        {
            let value = read_until_delimiter(numbered_lines.by_ref().map(|(_, line)| line), delimiter.trim());
            outputs.insert(name.into(), value.ok_or(OutputError::UnterminatedValue(number))?);
        } else if !line.trim().is_empty() {
            return Err(OutputError::BadLine(number));
        }
    }
    if encoded_size(&outputs) > MAX_OUTPUT_BYTES { Err(OutputError::TooLarge) } else { Ok(outputs) }
}

/// Splits `line` at `separator`, if what precedes that is a valid output name.
fn split_after_name<'a>(line: &'a str, separator: &str) -> Option<(&'a str, &'a str)> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    line.split_once(separator).filter(|(name, _)| is_name(name))
}

fn read_until_delimiter<'a>(lines: impl Iterator<Item = &'a str>, delimiter: &str) -> Option<String> {
    let mut value_lines = Vec::new();
    for line in lines {
        if line.trim_end() == delimiter {
            return Some(value_lines.join("\n"));
        }
        value_lines.push(line);
    }
    None
}

/// Whether `line` is the padded last line of base64 text whose previous line ends `previous_line`. Such a line also
/// parses as `name=` or `name==`, which would truncate the value without an error.
fn is_base64_continuation(previous_line: &str, line: &str) -> bool {
    /// The narrowest common line width: Ruby wraps at 60 characters, OpenSSL at 64 and coreutils at 76.
    const MIN_WRAP_WIDTH: usize = 60;
    let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/-_".contains(c);
    let encoded = line.trim_end_matches('=');
    let padding_length = line.len() - encoded.len();
    if !(1..=2).contains(&padding_length) || !line.len().is_multiple_of(4) || !encoded.chars().all(is_base64) {
        return false;
    }
    let previous = previous_line.rsplit(|c| !is_base64(c)).next().unwrap_or_default();
    // A digest followed by an empty value is not base64.
    let is_hexadecimal =
        previous.chars().all(|c| c.is_ascii_hexdigit()) && previous.contains(|c: char| c.is_ascii_digit());
    let is_full_line = previous.len().is_multiple_of(4) && previous.len() >= line.len();
    is_full_line && (padding_length == 2 || (previous.len() >= MIN_WRAP_WIDTH && !is_hexadecimal))
}

/// How many bytes the outputs take in a verdict or a status.
pub fn encoded_size(outputs: &Outputs) -> usize {
    serde_json::to_vec(outputs).map_or(usize::MAX, |json| json.len())
}

/// Reads the last line as a fraction or a percentage. Anything else, such as a half-written file, is no news.
pub fn parse_progress(text: &str) -> Option<f64> {
    let line = lines(text).map(str::trim).rfind(|line| !line.is_empty())?;
    let fraction = match line.strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().ok()? / 100.0,
        None => line.parse().ok()?,
    };
    (0.0..=1.0).contains(&fraction).then_some(fraction)
}

fn lines(text: &str) -> std::str::Lines<'_> {
    text.trim_start_matches('\u{feff}').lines()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn outputs_read_the_same_however_they_were_saved() {
        let expected = Outputs::from([("rows".into(), "42".into()), ("url".into(), "a=b $(c)".into())]);
        for text in ["rows=42\nurl=a=b $(c)\n", "\u{feff}rows=1\r\n\r\nurl=a=b $(c)\r\nrows=42"] {
            assert_eq!(parse_outputs(text.as_bytes()).as_ref(), Ok(&expected), "{text:?}");
        }
    }

    #[test]
    fn bad_outputs_name_their_cause() {
        assert_eq!(parse_outputs(b"a=1\n\nrows 42\n"), Err(OutputError::BadLine(3)));
        assert_eq!(parse_outputs(b"rows = 42"), Err(OutputError::BadLine(1)));
        assert_eq!(parse_outputs(b"a=\xff"), Err(OutputError::NotText));
        assert_eq!(parse_outputs(b"a=b\0"), Err(OutputError::NotText));
        assert_eq!(parse_outputs(format!("a={}", "x".repeat(2000)).as_bytes()), Err(OutputError::TooLarge));
    }

    #[test]
    fn multi_line_value_keeps_its_lines_whatever_they_hold() {
        let expected = Outputs::from([("json".into(), "{\n  a=1\n\n}".into()), ("shift".into(), "1<<2".into())]);
        for text in
            ["json<<END\n{\n  a=1\n\n}\nEND\nshift=1<<2", "json<< END\r\n{\r\n  a=1\r\n\r\n}\r\nEND \r\nshift=1<<2"]
        {
            assert_eq!(parse_outputs(text.as_bytes()).as_ref(), Ok(&expected), "{text:?}");
        }
        assert_eq!(parse_outputs(b"a=1\nb<<END\ntextEND\n"), Err(OutputError::UnterminatedValue(2)));
        assert_eq!(parse_outputs(b"b<<\n\n"), Err(OutputError::BadLine(1)));
    }

    #[test]
    fn wrapped_base64_is_refused_and_an_empty_value_is_not() {
        for (width, last_line) in [(76, "eHh4eA=="), (64, "eHh4eHg="), (60, "eA=="), (20, "eA==")] {
            let text = format!("payload={}\n{last_line}\n", "eHh4".repeat(width / 4));
            assert_eq!(parse_outputs(text.as_bytes()), Err(OutputError::WrappedValue(2)), "{text:?}");
        }
        for previous in ["0123456789abcdef".repeat(4), "finished".into(), String::new()] {
            assert_eq!(parse_outputs(format!("a={previous}\nwarning=\n").as_bytes()).unwrap()["warning"], "");
        }
    }

    #[test]
    fn progress_is_the_last_fraction_or_percentage() {
        assert_eq!(parse_progress("0.1\n.25\r\n\n"), Some(0.25));
        assert_eq!(parse_progress("40 %"), Some(0.4));
        for text in ["", "half", "NaN", "-0.1", "42"] {
            assert_eq!(parse_progress(text), None, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_is_accepted_is_within_limits(text in "([a-c=%.0-9\r\n\u{feff}\0]|\\PC){0,40}") {
            if let Ok(outputs) = parse_outputs(text.as_bytes()) {
                prop_assert!(outputs.iter().all(|(name, value)| !name.contains('=') && !value.contains('\0')));
                prop_assert!(text.contains("<<") || outputs.values().all(|value| !value.contains('\n')));
            }
            prop_assert!(parse_progress(&text).is_none_or(|fraction| (0.0..=1.0).contains(&fraction)));
        }
    }
}
